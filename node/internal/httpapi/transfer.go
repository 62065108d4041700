package httpapi

import (
	"cmp"
	"context"

	"github.com/danielgtaylor/huma/v2"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/templates"
)

type inPush struct {
	Name string `path:"name" doc:"NAME, NAME:TAG or a build id."`
	Body api.PushRequest
}

type inPull struct {
	Patient
	Body api.PullRequest
}

func (s *Server) transferRoutes() {
	register(s, route{
		pattern: "POST /v1/templates/{name}/push", id: "push-template", scope: api.ScopeTenant, summary: "Send a build to a registry; closing the connection cancels that",
		response: linesOf[api.PushEvent](s),
	}, s.pushTemplate)
	register(s, route{
		pattern: "POST /v1/templates/pull", id: "pull-template", scope: api.ScopeTenant, summary: "Fetch a pushed build; closing the connection cancels that",
		response: linesOf[api.BuildEvent](s),
	}, s.pullTemplate)
}

func (s *Server) pushTemplate(ctx context.Context, in *inPush) (*huma.StreamResponse, error) {
	t, err := s.Catalog.Find(ctx, tenant(ctx), in.Name)
	if err != nil {
		return nil, err
	}
	return lines(func(send func(any) bool) {
		ctx, cancel := s.untilStopping(ctx)
		defer cancel()
		log := func(line string) { send(api.PushEvent{Log: vmm.Printable(line)}) }
		pushed, err := s.Catalog.Builder.Push(ctx, tenant(ctx), caller(ctx).Operator, t.BuildID, in.Body, log)
		if err != nil {
			send(api.PushEvent{Error: cmp.Or(accessLost(ctx), problem.From(err, api.CodeRegistryError))})
			return
		}
		s.Log.InfoContext(ctx, "template pushed", "template", t.Name, "build", t.BuildID, "to", pushed.Reference)
		send(api.PushEvent{Pushed: pushed})
	}), nil
}

func (s *Server) pullTemplate(ctx context.Context, in *inPull) (*huma.StreamResponse, error) {
	if err := s.Catalog.CheckChange(tenant(ctx), caller(ctx).Operator, in.Body.Name, in.Body.Publish); err != nil {
		return nil, err
	}
	if err := s.Tenants.CheckStorage(tenant(ctx)); err != nil {
		return nil, err
	}
	tracked, err := s.track(ctx, cmp.Or(in.Body.Name, in.Body.Reference))
	if err != nil {
		return nil, err
	}
	in.Body.WaitForRoomSeconds = in.WaitForRoomSeconds
	return s.streamBuild(ctx, tracked, api.CodeRegistryError, func(ctx context.Context, p templates.Progress) (*api.Template, error) {
		p.Room(false) // a pull's refusal is a line of its stream
		return s.Catalog.Builder.Pull(ctx, tenant(ctx), caller(ctx).Operator, in.Body, p.Log)
	})
}
