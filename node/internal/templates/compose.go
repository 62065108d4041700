package templates

import (
	"context"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/compose"
	"github.com/kilnvm/kiln/imagebuild/dockerfile"
)

// withComposeRecipe checks a request for a Compose project, and gives it the commands of one.
func withComposeRecipe(request api.BuildRequest) (api.BuildRequest, error) {
	if request.Dockerfile != nil || request.Start != "" || request.Ready != "" || request.Autostart {
		return request, api.Errorf(api.CodeInvalidRequest, "a Compose project has its own images and commands; give a service a command or a healthcheck instead")
	}
	request.Start, request.Ready, request.Init = compose.Start, compose.Ready, api.InitAlways
	return request, compose.Check(*request.Compose)
}

func (b *build) buildCompose(ctx context.Context, options dockerfile.Options) (*dockerfile.Image, error) {
	// Or else the name would be looked for in a registry.
	if _, err := b.catalog.Get(b.template.Tenant, api.DockerTemplate); err != nil {
		return nil, err
	}
	if b.template.Name == api.DockerTemplate {
		return nil, api.Errorf(api.CodeInvalidRequest, "a Compose project is built on the template %s, so give it another name", api.DockerTemplate)
	}
	if err := b.joinEqual(b.upload.digest); err != nil {
		return nil, err
	}
	return compose.Build(ctx, *b.request.Compose, b.request.NoCache, options)
}
