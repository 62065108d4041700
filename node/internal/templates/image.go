package templates

import (
	"cmp"
	"context"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/rootfs"
)

// runImage writes the files of a build from an image, unless an earlier build is the same: it then
// returns that one. What commands do cannot be told beforehand, so a build with any is never the same.
func (b *build) runImage(ctx context.Context, log func(string)) (same *result, err error) {
	t := b.template
	fetch, err := b.newFetcher(t, b.operator)
	if err != nil {
		return nil, err
	}
	defer fetch.Close()
	options := fetch.images(b.request.Credentials, log)
	source, digest, err := b.findImage(ctx, options)
	if err != nil {
		return nil, err
	}
	if err := b.joinEqual(digest); err != nil {
		return nil, err
	}
	if t.Start == "" && t.Ready == "" && !t.Init && !b.request.Autostart {
		if same, err = b.lookUp(ctx, t.Image+" "+digest, log); same != nil || err != nil {
			return same, err
		}
	}
	if err := b.beginWork(ctx, log); err != nil {
		return nil, err
	}
	group, preparing := errgroup.WithContext(ctx)
	group.Go(func() error { return b.convert(preparing, source, options) })
	group.Go(func() error { return b.writeBootFiles(preparing, log) })
	return nil, group.Wait()
}

// findImage returns the image as package rootfs names it, and a digest that stands for it.
func (b *build) findImage(ctx context.Context, options rootfs.Options) (source, digest string, err error) {
	switch image := b.template.Image; {
	case b.shipped != nil:
		return "", b.shipped.Digest, nil
	case b.upload.path != "":
		return "oci-archive:" + b.upload.path, b.upload.digest, nil
	case image == "":
		return "", "", api.Errorf(api.CodeInvalidRequest, "a template needs an image, a Dockerfile or a checkpoint")
	case rootfs.IsLocal(image):
		return "", "", api.Errorf(api.CodeInvalidRequest, "the node reads no image from its own disk; upload it, as `kiln template build` does")
	}
	found, pinned, err := rootfs.Inspect(ctx, b.template.Image, options)
	if err != nil {
		return "", "", err
	}
	return pinned, found.Digest, nil
}

// convert writes the base disk.
func (b *build) convert(ctx context.Context, source string, options rootfs.Options) error {
	if b.shipped != nil {
		return b.takeShipped()
	}
	defer b.dropUpload()
	base := filepath.Join(b.dir, vmm.BaseFile)
	image, err := rootfs.Build(ctx, source, base, options)
	if err != nil {
		return err
	}
	return b.describe(base, image)
}

func (b *build) takeShipped() error {
	base := filepath.Join(b.dir, vmm.BaseFile)
	if err := clone.Path(base, b.shipped.Disk); err != nil {
		return err
	}
	return b.describe(base, &b.shipped.Image)
}

// describe takes the settings of the image whose disk is base.
func (b *build) describe(base string, image *rootfs.Image) error {
	if err := b.configure(image.Digest, image.ImageConfig); err != nil {
		return err
	}
	b.template.Workdir = cmp.Or(image.Labels[api.WorkdirLabel], b.template.Workdir)
	return os.Chmod(base, 0o644) // a jailed VMM must be able to read it, whatever the umask
}
