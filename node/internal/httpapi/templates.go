package httpapi

import (
	"context"

	"github.com/kilnvm/kiln/api"
)

type inTemplate struct {
	Name string `path:"name"`
}

func (s *Server) templateRoutes() {
	s.buildRoutes()
	register(s, route{pattern: "GET /v1/templates", id: "list-templates", summary: "List templates"},
		func(ctx context.Context, _ *nothing) (*body[api.TemplateList], error) {
			list, err := s.Catalog.List(tenant(ctx))
			return answer(api.TemplateList{Templates: list}, err)
		})
	register(s, route{pattern: "GET /v1/templates/{name}", id: "get-template", summary: "Describe a template"},
		func(ctx context.Context, in *inTemplate) (*body[api.Template], error) {
			t, err := s.Catalog.Get(tenant(ctx), in.Name)
			if err != nil {
				return nil, err
			}
			return answer(t.Template, nil)
		})
	register(s, route{pattern: "DELETE /v1/templates/{name}", id: "delete-template", summary: "Delete a template; its sandboxes go on"},
		func(ctx context.Context, in *inTemplate) (*nothing, error) {
			if err := s.Catalog.CheckChange(tenant(ctx), caller(ctx).Operator, in.Name, false); err != nil {
				return nil, err
			}
			return nil, s.Catalog.Delete(tenant(ctx), in.Name)
		})
}
