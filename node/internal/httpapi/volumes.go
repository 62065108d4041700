package httpapi

import (
	"context"
	"net/http"

	"github.com/kilnvm/kiln/api"
)

const volumePath = "/v1/volumes/{name}"

// InVolume is the parameter of every route under volumePath.
type InVolume struct {
	Name string `path:"name"`
}

func (s *Server) volumeRoutes() {
	register(s, route{pattern: "POST /v1/volumes", id: "create-volume", scope: api.ScopeTenant, summary: "Create a volume", status: http.StatusCreated},
		func(ctx context.Context, in *body[api.VolumeRequest]) (*body[api.Volume], error) {
			auditVolume(ctx, in.Body.Name)
			return answer(s.Volumes.Create(ctx, tenant(ctx), in.Body))
		})
	register(s, route{pattern: "GET /v1/volumes", id: "list-volumes", scope: api.ScopeReadOnly, summary: "List volumes"},
		func(ctx context.Context, _ *nothing) (*body[api.VolumeList], error) {
			list, err := s.Volumes.List(ctx, tenant(ctx))
			return answer(api.VolumeList{Volumes: list}, err)
		})
	register(s, route{pattern: "GET " + volumePath, id: "get-volume", scope: api.ScopeReadOnly, summary: "Describe a volume"},
		func(ctx context.Context, in *InVolume) (*body[api.Volume], error) {
			return answer(s.Volumes.Get(ctx, tenant(ctx), in.Name))
		})
	register(s, route{pattern: "DELETE " + volumePath, id: "delete-volume", scope: api.ScopeTenant, summary: "Delete a volume that no sandbox has"},
		func(ctx context.Context, in *InVolume) (*nothing, error) {
			return nil, s.Volumes.Delete(ctx, tenant(ctx), in.Name)
		})
	register(s, route{pattern: "POST " + volumePath + "/fork", id: "fork-volume", scope: api.ScopeTenant, summary: "Make a copy of a volume", status: http.StatusCreated},
		func(ctx context.Context, in *struct {
			InVolume
			Body api.ForkVolumeRequest
		}) (*body[api.Volume], error) {
			auditVolume(ctx, in.Body.Name)
			return answer(s.Volumes.Fork(ctx, tenant(ctx), in.Name, in.Body.Name))
		})
	register(s, route{pattern: "POST " + volumePath + "/release", id: "release-volume", scope: api.ScopeTenant, summary: "Take a volume from sandboxes that are lost"},
		func(ctx context.Context, in *InVolume) (*nothing, error) {
			return nil, s.Volumes.Release(ctx, tenant(ctx), in.Name)
		})
	s.volumeFileRoutes()
}
