package httpapi

import (
	"context"

	"github.com/danielgtaylor/huma/v2"

	"github.com/kilnvm/kiln/api"
)

func (s *Server) egressRoutes() {
	register(s, route{pattern: "GET /v1/egress/check", id: "check-egress", scope: api.ScopeReadOnly, summary: "Ask a policy about a destination, without dialling it"},
		func(ctx context.Context, in *checkEgress) (*body[api.EgressVerdict], error) {
			return answer(s.Directory.CheckEgress(ctx, tenant(ctx), in.Sandbox, in.Destination))
		})
	register(s, route{
		pattern: "GET /v1/egress/log", id: "read-egress-log", scope: api.ScopeReadOnly, summary: "Read this node's egress decisions, oldest first",
		response: linesOf[api.EgressDecision](s),
	}, s.egressLog)
}

type checkEgress struct {
	Destination string `query:"destination" required:"true" maxLength:"300" doc:"[udp://]HOST[:PORT]. The default port is 443."`
	Sandbox     string `query:"sandbox" doc:"Whose policy to ask. Without one, the default policy."`
}

func (s *Server) egressLog(ctx context.Context, in *api.EgressLogOptions) (*huma.StreamResponse, error) {
	options := *in
	if !caller(ctx).Operator {
		if in.Tenant != "" && in.Tenant != tenant(ctx) {
			return nil, api.Errorf(api.CodeForbidden, "only an operator's key reads the log of another tenant")
		}
		options.Tenant = tenant(ctx)
		// The log outlives a tenant, whose name may then be given to another.
		if born := s.Tenants.Record(options.Tenant).CreatedAt; options.Since.Before(born) {
			options.Since = born
		}
	}
	return stream(ctx, s, func(ctx context.Context, send func(api.EgressDecision) bool) error {
		return s.Egress.Decisions.Read(ctx, options, send)
	}), nil
}
