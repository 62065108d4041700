package httpapi

import (
	"context"

	"github.com/danielgtaylor/huma/v2"

	"github.com/kilnvm/kiln/api"
)

func (s *Server) nodeRoutes() {
	register(s, route{pattern: "GET /v1/node", id: "get-node", scope: api.ScopeReadOnly, summary: "Describe the node and its capacity"},
		func(ctx context.Context, _ *nothing) (*body[api.Node], error) { return answer(s.describe(ctx), nil) })
	register(s, route{pattern: "GET /v1/events", id: "read-events", scope: api.ScopeReadOnly, summary: "Read life-cycle events from a cursor", response: linesOf[api.Event](s)}, s.events)
	s.mux.Handle(s.add(route{pattern: "GET /metrics", id: "metrics", scope: api.ScopeOperator}), s.Metrics)
	register(s, route{pattern: "GET /healthz", id: "health", open: true, summary: "Whether the node runs"},
		func(context.Context, *nothing) (*nothing, error) { return nil, nil })
	register(s, route{pattern: "GET /readyz", id: "readiness", open: true, summary: "Whether the node takes requests"},
		func(context.Context, *nothing) (*nothing, error) {
			if s.Stopping.Err() != nil {
				return nil, api.Errorf(api.CodeNoCapacity, "the node is stopping")
			}
			return nil, s.Ready()
		})
}

// describe shows a tenant nothing that depends on what others do.
func (s *Server) describe(ctx context.Context) api.Node {
	n := s.Describe()
	if !caller(ctx).Operator {
		n = api.Node{ID: n.ID, Version: n.Version, Platform: n.Platform, Acceleration: n.Acceleration, Sandboxes: s.Directory.Count(tenant(ctx)), Asleep: s.Directory.Asleep(tenant(ctx))}
	}
	if s.Fleet != nil {
		n.State, n.Labels = api.NodeState(s.Fleet.State()), s.Fleet.Labels()
	}
	n.Ports, n.Tenant, n.Scope = s.Ports, tenant(ctx), caller(ctx).Scope()
	n.Principal = caller(ctx).Principal
	return n
}

type readEvents struct {
	Cursor string `query:"cursor" doc:"From an event or a listing of sandboxes. Without one, the stream starts now."`
	Follow bool   `query:"follow" doc:"Wait for more events."`
}

func (s *Server) events(ctx context.Context, in *readEvents) (*huma.StreamResponse, error) {
	if f := s.fleetFor(ctx); f != nil {
		opening, cancel := s.untilStopping(ctx)
		defer cancel()
		events, err := f.Events(opening, tenant(ctx), in.Cursor)
		return stream(ctx, s, func(ctx context.Context, send func(api.Event) bool) error {
			return events.Send(ctx, in.Follow, send)
		}), err
	}
	page, err := s.DB.Events(tenant(ctx), in.Cursor)
	return stream(ctx, s, func(ctx context.Context, send func(api.Event) bool) (err error) {
		for err == nil {
			for _, event := range page.Events {
				if !send(event) {
					return nil
				}
			}
			if page.Changed != nil {
				if !in.Follow {
					return nil
				}
				select {
				case <-page.Changed:
				case <-ctx.Done():
				}
			}
			if err = ctx.Err(); err == nil {
				page, err = s.DB.Events(tenant(ctx), page.Cursor)
			}
		}
		return err
	}), err
}
