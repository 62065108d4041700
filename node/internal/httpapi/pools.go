package httpapi

import (
	"context"

	"github.com/kilnvm/kiln/api"
)

func (s *Server) poolRoutes() {
	register(s, route{pattern: "GET /v1/pools", id: "list-pools", scope: api.ScopeOperator, summary: "List warm pools"},
		func(context.Context, *nothing) (*body[api.PoolList], error) {
			return answer(api.PoolList{Pools: s.Pools.List()}, nil)
		})
	register(s, route{pattern: "PUT /v1/pools", id: "set-pool", scope: api.ScopeOperator, summary: "Make, change or remove a warm pool"},
		func(ctx context.Context, in *body[api.PoolRequest]) (*nothing, error) {
			return nil, s.Pools.Put(tenant(ctx), in.Body)
		})
}
