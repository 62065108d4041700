package httpapi

import (
	"context"

	"github.com/kilnvm/kiln/api"
)

// InSecret is the parameter of the routes of one secret.
type InSecret struct {
	Name string `path:"name"`
}

func (s *Server) secretRoutes() {
	const path = "/v1/secrets/{name}"
	register(s, route{pattern: "GET /v1/secrets", id: "list-secrets", scope: api.ScopeReadOnly, summary: "List secrets"},
		func(ctx context.Context, _ *nothing) (*body[api.SecretList], error) {
			list, err := s.Secrets.List(ctx, tenant(ctx))
			return answer(api.SecretList{Secrets: list}, err)
		})
	register(s, route{pattern: "GET " + path, id: "get-secret", scope: api.ScopeReadOnly, summary: "Describe a secret"},
		func(ctx context.Context, in *InSecret) (*body[api.Secret], error) {
			return answer(s.Secrets.Get(ctx, tenant(ctx), in.Name))
		})
	register(s, route{pattern: "PUT " + path, id: "set-secret", scope: api.ScopeTenant, summary: "Make or replace a secret"},
		func(ctx context.Context, in *struct {
			InSecret
			Body api.SecretRequest
		}) (*body[api.Secret], error) {
			return answer(s.Secrets.Set(ctx, tenant(ctx), in.Name, in.Body))
		})
	register(s, route{pattern: "DELETE " + path, id: "delete-secret", scope: api.ScopeTenant, summary: "Revoke a secret"},
		func(ctx context.Context, in *InSecret) (*nothing, error) {
			return nil, s.Secrets.Delete(ctx, tenant(ctx), in.Name)
		})
}
