package httpapi

import (
	"cmp"
	"context"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// historyPattern is served by the node that is asked, since the sandbox may be on none.
const historyPattern = "GET " + sandboxPath + "/events"

func (s *Server) historyRoutes() {
	register(s, route{pattern: historyPattern, id: "read-history", scope: api.ScopeReadOnly, summary: "Read a sandbox's events, also after its delete"},
		func(ctx context.Context, in *InSandbox) (*body[api.History], error) {
			return answer(s.history(ctx, in.ID))
		})
}

func (s *Server) history(ctx context.Context, id string) (h api.History, err error) {
	switch f := s.fleetFor(ctx); {
	case !ids.Valid(id):
	case f != nil:
		h = f.History(ctx, tenant(ctx), id)
	default:
		h.Events, err = s.DB.History(tenant(ctx), id, api.MaxHistory)
	}
	for i := range h.Events {
		h.Events[i].Cursor = "" // one node's would not resume a fleet's stream
	}
	if len(h.Events) == 0 {
		h.Events = []api.Event{}
		if err == nil && h.Unanswered == nil {
			_, err = s.Directory.Get(ctx, tenant(ctx), id) // it may have outlived its events
		}
	}
	return h, err
}

// explainDeletion has the refusal of a sandbox that the caller's tenant once had say when and
// why it was deleted. It returns any other as it is.
func (s *Server) explainDeletion(ctx context.Context, id string, p *api.Error) *api.Error {
	key, _ := ctx.Value(callerKey{}).(*state.Key)
	if key == nil || p.Code != api.CodeSandboxNotFound || !ids.Valid(id) {
		return p
	}
	last, _ := s.DB.History(key.Tenant, id, 1) // the refusal stands without it
	deletion := (&api.History{Events: last}).Deletion()
	if deletion == nil && s.Fleet != nil {
		deletion = s.Fleet.Deletion(ctx, key.Tenant, id)
	}
	if deletion == nil {
		return p
	}
	return api.Errorf(api.CodeSandboxNotFound, "the sandbox %s was deleted at %s, because %s; `kiln events %[1]s` shows its history",
		id, deletion.Time.Format(time.RFC3339), cmp.Or(deletion.Reason, "a call asked for it"))
}
