package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/template"
	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/size"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/kernel"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/rootfs"
)

// The bounds of a template's size.
const (
	minMemory, maxMemory = 128 << 20, 1 << 40
	minDisk, maxDisk     = 64 << 20, 4 << 40
	maxCPUs              = 32
)

// CheckSize says what is wrong with a size, if anything.
func CheckSize(s api.Size) error {
	switch {
	case s.CPUs < 1 || s.CPUs > maxCPUs:
		return fmt.Errorf("a sandbox has 1 to %d CPUs, not %d", maxCPUs, s.CPUs)
	case s.MemoryBytes < minMemory || s.MemoryBytes > maxMemory:
		return fmt.Errorf("a sandbox has %s to %s of memory, not %s", size.Format(minMemory), size.Format(maxMemory), size.Format(s.MemoryBytes))
	case s.DiskBytes < minDisk || s.DiskBytes > maxDisk:
		return fmt.Errorf("a sandbox has %s to %s of disk, not %s", size.Format(minDisk), size.Format(maxDisk), size.Format(s.DiskBytes))
	}
	return nil
}

// A Build is a request that has been checked and given room. Close ends it.
type Build struct {
	catalog     *Catalog
	template    *state.Template
	credentials *api.Credentials
	anonymous   bool
	dir         string
	upload      string   // the archive's path, if one was received
	shipped     *Shipped // if set, it stands for the image
}

// Begin checks a request. Only an operator's pull may use the node's own
// registry credentials.
func (c *Catalog) Begin(tenant string, operator bool, request api.BuildRequest) (*Build, error) {
	name, tags, err := parseNames(request.Name)
	if err != nil {
		return nil, err
	}
	t := &state.Template{Tenant: tenant, ReadyTimeoutSeconds: request.ReadyTimeoutSeconds, Template: api.Template{
		Name: name, Tags: tags, Image: request.Image, Start: request.Start, Ready: request.Ready, Secrets: request.Secrets, Published: request.Publish,
		Size: api.Size{
			CPUs:        cmp.Or(request.CPUs, c.DefaultSize.CPUs),
			MemoryBytes: cmp.Or(request.MemoryBytes, c.DefaultSize.MemoryBytes),
			DiskBytes:   cmp.Or(request.DiskBytes, c.DefaultSize.DiskBytes),
		},
	}}
	if err := errors.Join(CheckSize(t.Size), recipe(t).Check()); err != nil {
		return nil, api.Errorf(api.CodeInvalidRequest, "%v", err)
	}
	t.Size = roundSize(t.Size)
	b, err := c.begin(t)
	if err == nil {
		b.credentials, b.anonymous = request.Credentials, !operator
	}
	return b, err
}

func (c *Catalog) begin(t *state.Template) (*Build, error) {
	if err := c.admit(t); err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp(c.WorkDir, "build-")
	if err != nil {
		c.release(t)
		return nil, err
	}
	return &Build{catalog: c, template: t, dir: dir}, nil
}

// Close removes the build's files and gives back its room.
func (b *Build) Close() {
	if err := os.RemoveAll(b.dir); err != nil {
		b.catalog.Log.Error("cannot remove a build's folder", "error", err)
	}
	b.catalog.release(b.template)
}

// Receive saves an OCI archive to build from.
func (b *Build) Receive(archive io.Reader) error {
	b.upload = filepath.Join(b.dir, "image.tar")
	f, err := os.Create(b.upload)
	if err != nil {
		return err
	}
	defer f.Close()
	for {
		if _, err := io.CopyN(f, archive, 32<<20); err == io.EOF { //nolint:errorlint // only a bare EOF is the archive's own end
			return f.Close()
		} else if err != nil {
			return fmt.Errorf("receive the image: %w", err)
		}
		if err := b.catalog.Gate.AdmitWrite(); err != nil {
			return err
		}
	}
}

// Run converts the image, bakes it and publishes the template. log may be called
// concurrently.
func (b *Build) Run(ctx context.Context, log func(string)) (_ *api.Template, err error) {
	if b.template.Secrets, err = b.catalog.Secrets.Bind(ctx, b.template.Tenant, nil, b.template.Secrets); err != nil {
		return nil, err
	}
	group, preparing := errgroup.WithContext(ctx)
	group.Go(func() error { return b.convert(preparing, log) })
	group.Go(func() error { return b.furnish(preparing, log) })
	if err := group.Wait(); err != nil {
		return nil, err
	}
	if err := b.bake(ctx, log); err != nil {
		return nil, err
	}
	return &b.template.Template, b.catalog.publish(b.template)
}

// convert writes the base disk.
func (b *Build) convert(ctx context.Context, log func(string)) error {
	t, source := b.template, b.template.Image
	switch {
	case b.shipped != nil:
		return b.takeShipped()
	case b.upload != "":
		source = "oci-archive:" + b.upload
		defer os.Remove(b.upload)
	case source == "":
		return api.Errorf(api.CodeInvalidRequest, "a template needs an image or a checkpoint")
	case rootfs.IsLocal(source):
		return api.Errorf(api.CodeInvalidRequest, "the node reads no image from its own disk; upload it, as `kiln template build` does")
	}
	fetch, err := b.catalog.newFetcher(t, !b.anonymous)
	if err != nil {
		return err
	}
	defer fetch.Close()
	base := filepath.Join(b.dir, vmm.BaseFile)
	image, err := rootfs.Build(ctx, source, base, fetch.images(b.credentials, log))
	if err != nil {
		return err
	}
	return b.describe(base, image)
}

// describe takes the settings of the image whose disk is base.
func (b *Build) describe(base string, image *rootfs.Image) error {
	t := b.template
	t.ImageDigest, t.User, t.Workdir, t.Env = image.Digest, image.User, image.WorkingDir, map[string]string{}
	for _, variable := range image.Env {
		if name, value, ok := strings.Cut(variable, "="); ok && name != "" {
			t.Env[name] = value
		}
	}
	return os.Chmod(base, 0o644) // a jailed VMM must be able to read it, whatever the umask
}

// furnish writes all of the machine's files but the base disk.
func (b *Build) furnish(ctx context.Context, log func(string)) error {
	k, err := b.catalog.Kernel(ctx, log)
	if err != nil {
		return fmt.Errorf("find a guest kernel: %w", err)
	}
	b.template.Kernel = api.Kernel{Flavor: k.Flavor, Release: k.Release}
	log(fmt.Sprintf("Using the %s kernel %s", k.Flavor, k.Release))
	if err := clone.Path(filepath.Join(b.dir, vmm.KernelFile), k.Path); err != nil {
		return err
	}
	initramfs, err := os.Create(filepath.Join(b.dir, vmm.InitramfsFile))
	if err != nil {
		return err
	}
	if err := errors.Join(kernel.WriteInitramfs(initramfs, b.catalog.Guest, k), initramfs.Chmod(0o644), initramfs.Close()); err != nil {
		return err
	}
	return rootfs.Blank(ctx, filepath.Join(b.dir, vmm.DiskFile), b.template.DiskBytes)
}

// bake boots the build's folder and fills in the template's snapshot.
func (b *Build) bake(ctx context.Context, log func(string)) error {
	m := &machine{catalog: b.catalog, template: b.template, dir: b.dir}
	err := template.Bake(ctx, m, recipe(b.template), log)
	if err = errors.Join(err, m.stop()); err != nil {
		if m.snapshot != "" {
			b.catalog.Library.Remove(m.snapshot)
		}
		return err
	}
	b.template.BuildID, b.template.Platform, b.template.CreatedAt = m.snapshot, api.Platform(m.vm.Platform), time.Now().UTC()
	return nil
}

func recipe(t *state.Template) template.Recipe {
	return template.Recipe{Start: t.Start, Ready: t.Ready, ReadyTimeout: time.Duration(t.ReadyTimeoutSeconds) * time.Second}
}
