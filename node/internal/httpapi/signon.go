package httpapi

import (
	"context"
	"net/http"

	"github.com/kilnvm/kiln/api"
)

// operatorsKey marks a sign-on at an address that takes operators' keys.
type operatorsKey struct{}

func (s *Server) signOnRoutes() {
	register(s, route{pattern: "GET /sign-on", id: "list-sign-on-providers", open: true, summary: "List where people can sign in"},
		func(context.Context, *nothing) (*body[api.SignOnProviderList], error) {
			return answer(api.SignOnProviderList{Providers: s.SignOn.List()}, nil)
		})
	register(s, route{pattern: "POST /sign-on/start", id: "start-sign-on", open: true, summary: "Begin the code flow in a browser"},
		func(ctx context.Context, in *body[api.StartSignOnRequest]) (*body[api.SignOnStart], error) {
			return answer(s.SignOn.Start(ctx, in.Body))
		})
	register(s, route{pattern: "POST /sign-on/key", id: "sign-on", open: true, audited: true, summary: "Trade a provider's token or code for a key that expires", status: http.StatusCreated},
		func(ctx context.Context, in *body[api.SignOnRequest]) (*body[api.Key], error) {
			key, principal, err := s.SignOn.SignOn(ctx, in.Body, ctx.Value(operatorsKey{}).(bool))
			entry := auditEntry(ctx)
			if entry.Principal = principal; err == nil {
				entry.Tenant, entry.Key = key.Tenant, key.ID
			}
			return answer(key, err)
		})
	register(s, route{pattern: "DELETE /sign-on/key", id: "sign-off", open: true, audited: true, summary: "Revoke the key of a sign-on"},
		func(ctx context.Context, in *struct {
			Authorization string `header:"Authorization" doc:"Bearer, and that key."`
		}) (*nothing, error) {
			key, err := s.Tenants.SignOff(ctx, bearerOf(in.Authorization))
			if err == nil {
				auditCaller(auditEntry(ctx), key)
			}
			return nil, err
		})
}
