package httpapi

import (
	"cmp"
	"context"

	"github.com/danielgtaylor/huma/v2"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/observe/activity"
	"github.com/kilnvm/kiln/node/internal/problem"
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
			build, err := s.Recent.Find(asker(ctx), in.ID)
			return stream(ctx, s, func(ctx context.Context, send func(api.BuildEvent) bool) error {
				return build.Send(ctx, in.Follow, send)
			}), err
		})
}

// streamBuild answers with the progress of a build or a pull, and keeps that for other readers.
// An error of no known kind gets the code failure.
func (s *Server) streamBuild(ctx context.Context, name string, failure api.Code, run func(context.Context, func(string)) (*api.Template, error)) *huma.StreamResponse {
	return lines(func(send func(any) bool) {
		ctx, cancel := s.untilStopping(ctx)
		defer cancel()
		kept := s.Recent.Begin(tenant(ctx), name)
		t, err := run(ctx, func(line string) {
			line = vmm.Printable(line)
			kept.Log(line)
			send(api.BuildEvent{Log: line})
		})
		last := api.BuildEvent{Template: t}
		if s.Metrics.Built(err == nil); err == nil {
			s.Log.InfoContext(ctx, "template baked", "template", t.Name, "build", t.BuildID, "from", t.Image)
		} else {
			s.Log.WarnContext(ctx, "a build failed", "template", name, "error", err)
			last = api.BuildEvent{Error: cmp.Or(accessLost(ctx), problem.From(err, failure))}
		}
		kept.End(last)
		send(last)
	})
}
