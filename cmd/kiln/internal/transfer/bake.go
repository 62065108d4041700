package transfer

import (
	"context"
	"io"
	"sync"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/rootfs"
)

// Bake has the node bake a template, and gives it what only this machine has: a
// local image, or the credentials for a registry.
func Bake(ctx context.Context, c *api.Client, r api.BuildRequest, progress func(string)) (built *api.Template, err error) {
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
	err = pipe(
		func(w io.Writer) error { return rootfs.Export(ctx, r.Image, w, rootfs.Options{Progress: say}) },
		func(archive io.Reader) (err error) {
			built, err = c.BuildTemplate(ctx, r, archive, say)
			return err
		})
	return built, err
}
