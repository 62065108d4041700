package httpapi

import (
	"cmp"
	"context"

	"github.com/danielgtaylor/huma/v2"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/templates"
)

func (s *Server) clusterRoutes() {
	register(s, route{pattern: "GET /v1/cluster", id: "get-cluster", scope: api.ScopeOperator, summary: "List the fleet's nodes, their capacity and its age"},
		func(context.Context, *nothing) (*body[api.Cluster], error) {
			if s.Fleet != nil {
				return answer(s.Fleet.Describe(), nil)
			}
			n := s.Describe()
			return answer(api.Cluster{Self: n.ID, Nodes: []api.ClusterNode{{
				ID: n.ID, State: api.NodeReady, Version: n.Version, Platform: n.Platform, Capacity: n.Capacity, Sandboxes: n.Sandboxes[api.StateRunning],
			}}}, nil)
		})
	register(s, route{pattern: "POST /v1/cluster/prefetch", id: "prefetch-template", scope: api.ScopeOperator, summary: "Ready a template on nodes"}, s.prefetch)
	inFleet(s, route{pattern: "POST /v1/cluster/remove", id: "remove-node", scope: api.ScopeOperator, summary: "Take a node that is down out of the fleet"},
		func(ctx context.Context, in *body[api.RemoveNodeRequest]) (*nothing, error) {
			return nil, s.Fleet.Remove(ctx, in.Body.Node)
		})
	inFleet(s, route{pattern: "POST /v1/node/cordon", id: "cordon-node", scope: api.ScopeOperator, summary: "Take no new sandboxes"},
		func(context.Context, *nothing) (*nothing, error) { return nil, s.Fleet.Cordon() })
	inFleet(s, route{pattern: "POST /v1/node/uncordon", id: "uncordon-node", scope: api.ScopeOperator, summary: "Take sandboxes again"},
		func(context.Context, *nothing) (*nothing, error) { return nil, s.Fleet.Uncordon() })
	inFleet(s, route{pattern: "POST /v1/node/drain", id: "drain-node", scope: api.ScopeOperator, summary: "Cordon the node and move its sandboxes off", response: linesOf[api.DrainEvent](s)}, s.drain)
}

// inFleet registers a route that only a fleet has.
func inFleet[I, O any](s *Server, r route, handle func(context.Context, *I) (*O, error)) {
	register(s, r, func(ctx context.Context, in *I) (*O, error) {
		if s.Fleet == nil {
			return nil, api.Errorf(api.CodeNotInFleet, "this node is in no fleet; start it with --gossip to make it one's member")
		}
		return handle(ctx, in)
	})
}

// checkAlone refuses a placement that a node outside a fleet does not meet.
func (s *Server) checkAlone(p api.Placement) error {
	if len(p.Labels) > 0 {
		return api.Errorf(api.CodeNodeNotFound, "this node is in no fleet, and so has no labels; leave the node's labels out")
	}
	if p.Node != "" && p.Node != api.ThisNode && p.Node != s.DB.NodeID {
		return api.Errorf(api.CodeNodeNotFound, "this node is %s and is in no fleet, so it knows no node %.64q", s.DB.NodeID, p.Node)
	}
	return nil
}

// pinPlacement keeps the placement of a request that is for this node alone to this node.
func (s *Server) pinPlacement(ctx context.Context, p *api.Placement) error {
	switch {
	case s.Fleet == nil:
		return s.checkAlone(*p)
	case s.fleetFor(ctx) != nil:
	case p.Node == "" || p.Node == api.ThisNode || p.Node == s.DB.NodeID:
		p.Node = api.ThisNode
	default:
		return api.Errorf(api.CodeInvalidRequest, "the header %s names node %s, and the placement names %q; leave one out", api.NodeHeader, s.DB.NodeID, p.Node)
	}
	return nil
}

func (s *Server) prefetch(ctx context.Context, in *body[*api.PrefetchRequest]) (*body[api.PrefetchResult], error) {
	request := orZero(in.Body)
	if err := s.pinPlacement(ctx, &request.Placement); err != nil {
		return nil, err
	}
	if s.Fleet != nil {
		nodes, err := s.Fleet.Prefetch(ctx, tenant(ctx), request)
		return answer(api.PrefetchResult{Nodes: nodes}, err)
	}
	ctx, cancel := s.untilStopping(ctx)
	defer cancel()
	t, _, release, err := s.Catalog.Open(ctx, templates.Want{Tenant: tenant(ctx), Template: cmp.Or(request.Template, api.DefaultTemplate), Size: request.Size})
	if err != nil {
		return nil, err
	}
	release()
	return answer(api.PrefetchResult{Nodes: []api.Prefetched{{Node: s.DB.NodeID, BuildID: t.BuildID}}}, nil)
}

func (s *Server) drain(ctx context.Context, _ *nothing) (*huma.StreamResponse, error) {
	return stream(ctx, s, func(ctx context.Context, send func(api.DrainEvent) bool) error {
		err := s.Fleet.Drain(ctx, func(e api.DrainEvent) { send(e) })
		if err == nil {
			send(api.DrainEvent{Done: true})
		}
		return err
	}), nil
}
