package fleet

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
)

// pageKey orders a fleet's sandboxes, oldest first. A move does not change it, so a page
// starts at a key, whatever nodes there are and wherever the sandboxes have gone.
func pageKey(s api.Sandbox) string { return fmt.Sprintf("%016x%s", s.CreatedAt.UnixNano(), s.ID) }

const pageKeyLength = 16 + 26

// firstFrom returns the first limit sandboxes whose keys are not before from.
func firstFrom(all []api.Sandbox, from string, limit int) []api.Sandbox {
	byKey := map[string]api.Sandbox{}
	for _, s := range all {
		key := pageKey(s)
		if other, twice := byKey[key]; key >= from && (!twice || supersedes(s, other)) {
			byKey[key] = s
		}
	}
	first := []api.Sandbox{}
	for _, key := range slices.Sorted(maps.Keys(byKey))[:min(limit, len(byKey))] {
		first = append(first, byKey[key])
	}
	return first
}

// supersedes chooses between two nodes' views of one sandbox. Until its former node hears
// of a move, that lists the pause which it had.
func supersedes(s, other api.Sandbox) bool {
	return other.State == api.StatePaused && (s.State != api.StatePaused || s.PausedAt.After(other.PausedAt))
}

type listing struct {
	Tenant   string            `json:"tenant"`
	IDPrefix string            `json:"id_prefix,omitempty"`
	State    api.State         `json:"state,omitempty"`
	Template string            `json:"template,omitempty"`
	Labels   map[string]string `json:"labels,omitempty"`
	From     string            `json:"from,omitempty"`
	Limit    int               `json:"limit"`
}

// whole selects what l does, in one page: a node's own order is that of arrival.
func (l listing) whole() api.ListOptions {
	return api.ListOptions{IDPrefix: l.IDPrefix, State: l.State, Template: l.Template, Labels: l.Labels, Limit: math.MaxInt}
}

var listCall = call[listing, *api.SandboxList]{"list", func(f *Fleet, _ context.Context, l listing) (*api.SandboxList, error) {
	list, err := f.DB.List(l.Tenant, l.whole())
	if err == nil {
		list.Sandboxes = firstFrom(list.Sandboxes, l.From, l.Limit)
	}
	return list, err
}}

// List returns a page of a tenant's sandboxes on all nodes, and on those that are down
// as far as the store knows them.
func (f *Fleet) List(ctx context.Context, tenant string, options api.ListOptions) (*api.SandboxList, error) {
	if options.Page != "" && len(options.Page) != pageKeyLength {
		return nil, api.Errorf(api.CodeInvalidRequest, "the page %q is of one node's listing; send the header %s with it, or list from the start", options.Page, api.NodeHeader)
	}
	l := listing{tenant, options.IDPrefix, options.State, options.Template, options.Labels, options.Page, options.Limit + 1}
	at := position{since: time.Now(), nodes: map[string]string{}}
	asking, cancel := promptly(ctx)
	defer cancel()
	var stored []answer[*api.SandboxList]
	var reading sync.WaitGroup
	reading.Go(func() {
		stored = gather(f.Absent(), func(node string) (*api.SandboxList, error) {
			return f.Directory.ListAbsent(asking, tenant, node, l.whole())
		})
	})
	live := gather(f.members(nil), func(node string) (*api.SandboxList, error) { return listCall.on(asking, f, node, l) })
	if reading.Wait(); ctx.Err() != nil {
		return nil, ctx.Err()
	}

	list := &api.SandboxList{}
	listed := map[string]bool{}
	for i, a := range slices.Concat(live, stored) {
		_, answered := at.nodes[a.node]
		switch {
		case answered:
		case a.err != nil:
			list.Unanswered = append(list.Unanswered, a.node)
		case i < len(live):
			at.nodes[a.node] = a.value.Cursor
			for _, s := range a.value.Sandboxes {
				list.Sandboxes, listed[s.ID] = append(list.Sandboxes, s), true
			}
		default:
			list.Sandboxes = append(list.Sandboxes, slices.DeleteFunc(a.value.Sandboxes, func(s api.Sandbox) bool { return listed[s.ID] })...)
		}
	}
	slices.Sort(list.Unanswered)
	list.Unanswered, list.Cursor = slices.Compact(list.Unanswered), at.String()
	if list.Sandboxes = firstFrom(list.Sandboxes, l.From, l.Limit); len(list.Sandboxes) > options.Limit {
		list.Sandboxes, list.NextPage = list.Sandboxes[:options.Limit], pageKey(list.Sandboxes[options.Limit])
	}
	return list, nil
}
