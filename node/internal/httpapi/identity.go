package httpapi

import (
	"context"

	"github.com/kilnvm/kiln/api"
)

func (s *Server) identityRoutes() {
	describe := func(ctx context.Context) (*body[api.Identity], error) {
		return answer(s.Issuer.Describe(ctx, s.Tenants.Record(tenant(ctx))))
	}
	register(s, route{pattern: "GET /v1/identity", id: "get-identity", scope: api.ScopeReadOnly, summary: "Describe the issuer of sandboxes' tokens, and the tenant's subjects"},
		func(ctx context.Context, _ *nothing) (*body[api.Identity], error) { return describe(ctx) })
	register(s, route{pattern: "POST /v1/identity/rotate", id: "rotate-issuer", scope: api.ScopeOperator, summary: "Change the key that signs sandboxes' tokens"},
		func(ctx context.Context, in *struct{ Body *api.RotateIssuerRequest }) (*body[api.Identity], error) {
			revoke := orZero(in.Body).Revoke
			if err := s.logChange(ctx, s.Issuer.Rotate(ctx, revoke), "issuer rotated", "revoke", revoke); err != nil {
				return nil, err
			}
			return describe(ctx)
		})
	document := func(path, id, summary string, get func(context.Context) (any, error)) {
		register(s, route{pattern: "GET " + path, id: id, open: true, summary: summary}, func(ctx context.Context, _ *nothing) (*body[any], error) {
			if err := s.Issuer.Check(); err != nil {
				return nil, api.Errorf(api.CodeNotFound, "%v", err)
			}
			return answer(get(ctx))
		})
	}
	document(api.DiscoveryPath, "get-discovery", "The issuer's OpenID configuration", func(context.Context) (any, error) { return s.Issuer.Discovery(), nil })
	document(api.KeySetPath, "get-key-set", "The issuer's public keys", func(ctx context.Context) (any, error) { return s.Issuer.KeySet(ctx) })
}
