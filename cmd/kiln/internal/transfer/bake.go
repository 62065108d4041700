package transfer

import (
	"context"
	"fmt"
	"io"
	"sync"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/dockerfile"
	"github.com/kilnvm/kiln/rootfs"
)

// Bake has the node bake a template, and gives it what only this machine has: a
// local image, or the credentials for a registry.
func Bake(ctx context.Context, c *api.Client, r api.BuildRequest, progress func(string)) (*api.Template, error) {
	if r.Image == "" {
		return c.BuildTemplate(ctx, r, nil, progress)
	}
	if !rootfs.IsLocal(r.Image) {
		login, err := rootfs.LookupCredentials(ctx, r.Image)
		if err != nil {
			return nil, err
		}
		r.Credentials = (*api.Credentials)(login)
		return c.BuildTemplate(ctx, r, nil, progress)
	}
	var speaking sync.Mutex
	say := func(line string) {
		speaking.Lock()
		defer speaking.Unlock()
		progress(line)
	}
	return buildFrom(ctx, c, r, say, func(w io.Writer) error { return rootfs.Export(ctx, r.Image, w, rootfs.Options{Progress: say}) })
}

// Build has the node build a Dockerfile, which r.Dockerfile lacks only the text of. It
// sends the context, and this machine's credentials for the registries that the file names.
func Build(ctx context.Context, c *api.Client, r api.BuildRequest, from Context, stdin io.Reader, progress func(string)) (*api.Template, error) {
	file, text, err := from.dockerfile(stdin)
	if err != nil {
		return nil, err
	}
	if r.Dockerfile.Text = text; file != "-" {
		r.Dockerfile.Name = file
	}
	r.Logins = map[string]*api.Credentials{}
	if err := addLogins(ctx, r.Logins, *r.Dockerfile, progress); err != nil {
		return nil, err
	}
	ignored, err := from.ignored(file)
	if err != nil {
		return nil, err
	}
	return buildFrom(ctx, c, r, progress, func(w io.Writer) error { return from.pack(w, ignored) })
}

// addLogins checks a Dockerfile, and finds the credentials for the registries that it names.
func addLogins(ctx context.Context, logins map[string]*api.Credentials, file api.Dockerfile, progress func(string)) error {
	unplaced := file
	unplaced.Platform = "" // the node's need not be this machine's
	images, err := dockerfile.Check(unplaced)
	if err != nil {
		return err
	}
	for _, image := range images {
		host := rootfs.RegistryOf(image)
		if host == "" || logins[host] != nil {
			continue
		}
		// The image may be public, a template, or in a stage that is not built.
		if login, err := rootfs.LookupCredentials(ctx, image); err != nil {
			progress(fmt.Sprintf("Going on without credentials: %v", err))
		} else if login != nil {
			logins[host] = (*api.Credentials)(login)
		}
	}
	return nil
}

// buildFrom sends the archive that produce writes, as it is written.
func buildFrom(ctx context.Context, c *api.Client, r api.BuildRequest, progress func(string), produce func(io.Writer) error) (built *api.Template, err error) {
	err = pipe(produce, func(archive io.Reader) (err error) {
		built, err = c.BuildTemplate(ctx, r, archive, progress)
		return err
	})
	return built, err
}
