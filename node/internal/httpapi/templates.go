package httpapi

import (
	"context"

	"github.com/kilnvm/kiln/api"
)

type inTemplate struct {
	Name string `path:"name" doc:"NAME, NAME:TAG or a build id."`
}

type inTemplateList struct {
	Name   string `query:"name" doc:"Only the builds of this name."`
	Unused bool   `query:"unused" doc:"Also the builds that have no tag."`
}

type inTemplateTag struct {
	Name string `path:"name" doc:"NAME, NAME:TAG or a build id."`
	Tag  string `path:"tag"`
}

func (s *Server) templateRoutes() {
	s.buildRoutes()
	s.transferRoutes()
	register(s, route{pattern: "GET /v1/templates", id: "list-templates", scope: api.ScopeReadOnly, summary: "List builds of templates"},
		func(ctx context.Context, in *inTemplateList) (*body[api.TemplateList], error) {
			return answer(api.TemplateList{Templates: s.Catalog.List(tenant(ctx), in.Name, in.Unused)}, nil)
		})
	register(s, route{pattern: "GET /v1/templates/{name}", id: "get-template", scope: api.ScopeReadOnly, summary: "Describe a template"},
		func(ctx context.Context, in *inTemplate) (*body[api.Template], error) {
			t, err := s.Catalog.Find(ctx, tenant(ctx), in.Name)
			if err != nil {
				return nil, err
			}
			return answer(t.Template, nil)
		})
	register(s, route{pattern: "PUT /v1/templates/{name}/tags/{tag}", id: "tag-template", scope: api.ScopeTenant, summary: "Give a build a tag, which any other of its name loses"},
		func(ctx context.Context, in *inTemplateTag) (*body[api.Template], error) {
			if err := s.Catalog.CheckChange(tenant(ctx), caller(ctx).Operator, in.Name, false); err != nil {
				return nil, err
			}
			return answer(s.Catalog.Tag(tenant(ctx), in.Name, in.Tag))
		})
	register(s, route{pattern: "DELETE /v1/templates/{name}", id: "delete-template", scope: api.ScopeTenant, summary: "Delete all builds of a NAME, one build by its id, or the tag in NAME:TAG; sandboxes go on"},
		func(ctx context.Context, in *inTemplate) (*nothing, error) {
			if err := s.Catalog.CheckChange(tenant(ctx), caller(ctx).Operator, in.Name, false); err != nil {
				return nil, err
			}
			return nil, s.Catalog.Delete(tenant(ctx), in.Name)
		})
}
