package httpapi

import (
	"context"

	"github.com/danielgtaylor/huma/v2"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/observe/activity"
)

const buildLogsPath = "/v1/build-logs/"

type readBuildLog struct {
	ID     string `path:"log" doc:"From /v1/activity."`
	Follow bool   `query:"follow" doc:"Go on until the build ends."`
}

func (s *Server) activityRoutes() {
	asker := func(ctx context.Context) activity.Tenant {
		return activity.Tenant{Name: tenant(ctx), Since: s.Tenants.Record(tenant(ctx)).CreatedAt}
	}
	register(s, route{pattern: "GET /v1/activity", id: "get-activity", scope: api.ScopeReadOnly, summary: "List the latest starts and builds"},
		func(ctx context.Context, _ *nothing) (*body[api.Activity], error) {
			if f := s.fleetFor(ctx); f != nil {
				return answer(f.Activity(ctx, asker(ctx)), nil)
			}
			return answer(s.Recent.Of(asker(ctx)), nil)
		})
	register(s, route{pattern: "GET " + buildLogsPath + "{log}", id: "read-build-log", scope: api.ScopeTenant, summary: "Read the log of a build that anyone of the tenant began", response: linesOf[api.BuildEvent](s)},
		func(ctx context.Context, in *readBuildLog) (*huma.StreamResponse, error) {
			build, err := s.Recent.Builds.Find(asker(ctx), in.ID)
			return stream(ctx, s, func(ctx context.Context, send func(api.BuildEvent) bool) error {
				return build.Send(ctx, in.Follow, send)
			}), err
		})
}
