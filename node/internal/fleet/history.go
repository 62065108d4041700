package fleet

import (
	"context"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/fleet/rpc"
)

type historyRequest struct {
	sandboxRef
	Limit int `json:"limit"`
}

var historyCall = call[historyRequest, []api.Event]{"history", func(f *Fleet, _ context.Context, r historyRequest) ([]api.Event, error) {
	events, err := f.DB.History(r.Tenant, r.ID, r.Limit)
	for i := range events {
		events[i].Node = f.self
	}
	return events, err
}}

// History returns a sandbox's events from every node, since it may have been on any.
func (f *Fleet) History(ctx context.Context, tenant, id string) api.History {
	ctx, cancel := promptly(ctx)
	defer cancel()
	return f.historyOn(ctx, f.members(nil), historyRequest{sandboxRef{tenant, id}, api.MaxHistory})
}

// deletionPatience is how long a refusal waits, twice at most, for words that it can do without.
const deletionPatience = time.Second

// Deletion returns the event of a sandbox's delete, or nil if no node tells of one promptly.
// Most sandboxes end where they were last seen, so that node is asked before all the others.
// id must be valid.
func (f *Fleet) Deletion(ctx context.Context, tenant, id string) *api.Event {
	ask := func(nodes []string) *api.Event {
		ctx, cancel := context.WithTimeoutCause(ctx, deletionPatience, rpc.ErrSilent)
		defer cancel()
		last := f.historyOn(ctx, nodes, historyRequest{sandboxRef{tenant, id}, 1})
		return last.Deletion()
	}
	if deletion := ask([]string{f.hints.get(id)}); deletion != nil {
		return deletion
	}
	return ask(f.members(isAlive))
}

func (f *Fleet) historyOn(ctx context.Context, nodes []string, r historyRequest) (h api.History) {
	for _, a := range gather(nodes, func(node string) ([]api.Event, error) { return historyCall.on(ctx, f, node, r) }) {
		if h.Events = mergeByTime(h.Events, a.value); a.err != nil {
			h.Unanswered = append(h.Unanswered, a.node)
		}
	}
	h.Events = h.Events[max(len(h.Events)-api.MaxHistory, 0):]
	return h
}

// mergeByTime keeps the order within each list, even if its node's clock was set back.
func mergeByTime(a, b []api.Event) (merged []api.Event) {
	for len(a) > 0 && len(b) > 0 {
		if b[0].Time.Before(a[0].Time) {
			a, b = b, a
		}
		merged, a = append(merged, a[0]), a[1:]
	}
	return slices.Concat(merged, a, b)
}
