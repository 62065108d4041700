package templates

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/template"
	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/retry"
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
	catalog  *Catalog
	template *state.Build
	admitted *state.Build // with the size that was given room
	dir      string

	// These are unset when a build is baked again.
	request   api.BuildRequest
	anonymous bool
	builder   api.Size // of the VM for a Dockerfile's steps
	upload    string   // the archive's path, if one was received
	shipped   *Shipped // if set, it stands for the image
}

// Begin checks a request. Only an operator's pull may use the node's own
// registry credentials.
func (c *Catalog) Begin(tenant string, operator bool, request api.BuildRequest) (*Build, error) {
	name, tags, err := parseNames(request.Name, request.Tags...)
	if err != nil {
		return nil, err
	}
	t := &state.Build{Tenant: tenant, ReadyTimeoutSeconds: request.ReadyTimeoutSeconds, Template: api.Template{
		Name: name, Tags: tags, Image: request.Image, Start: request.Start, Ready: request.Ready, Secrets: request.Secrets, Published: request.Publish,
		Size: withDefaults(request.Size, c.DefaultSize),
	}}
	if err := errors.Join(CheckSize(t.Size), recipe(t).Check()); err != nil {
		return nil, api.Errorf(api.CodeInvalidRequest, "%v", err)
	}
	if request.TimeoutSeconds < 0 || request.TimeoutSeconds > int64(c.BuildTimeout/time.Second) {
		return nil, api.Errorf(api.CodeInvalidRequest, "a build on this node may take up to %v (builds.timeout)", c.BuildTimeout)
	}
	if t.Size, t.Egress = roundSize(t.Size), request.Egress; t.Egress != nil {
		if err := c.Egress.Validate(t.Egress); err != nil {
			return nil, err
		}
	}
	var builder api.Size
	if request.Dockerfile != nil {
		if builder, err = c.checkDockerfile(request, t.Size); err != nil {
			return nil, err
		}
	}
	// The VM for the steps has stopped before the template's boots.
	room := *t
	room.Size = larger(t.Size, builder)
	b, err := c.begin(&room)
	if err != nil && room.Size != t.Size {
		return nil, fmt.Errorf("%w; the VM for RUN is larger than the template, and --build-cpus, --build-memory and --build-disk can make it smaller", err)
	} else if err != nil {
		return nil, err
	}
	b.template, b.request, b.anonymous, b.builder = t, request, !operator, builder
	return b, nil
}

func (c *Catalog) begin(t *state.Build) (*Build, error) {
	if err := c.admit(t); err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp(c.WorkDir, "build-")
	if err != nil {
		c.release(t)
		return nil, err
	}
	return &Build{catalog: c, template: t, admitted: t, dir: dir}, nil
}

// Close removes the build's files and gives back its room.
func (b *Build) Close() {
	if err := os.RemoveAll(b.dir); err != nil {
		b.catalog.Log.Error("cannot remove a build's folder", "error", err)
	}
	b.catalog.release(b.admitted)
}

// Receive saves an OCI archive to build from, or a Dockerfile's context.
func (b *Build) Receive(archive io.Reader) error {
	b.upload = filepath.Join(b.dir, "upload.tar")
	f, err := os.Create(b.upload)
	if err != nil {
		return err
	}
	defer f.Close()
	for {
		if _, err := io.CopyN(f, archive, 32<<20); err == io.EOF { //nolint:errorlint // only a bare EOF is the archive's own end
			return f.Close()
		} else if err != nil {
			return fmt.Errorf("receive the archive: %w", err)
		}
		if err := b.catalog.Gate.AdmitWrite(); err != nil {
			return err
		}
	}
}

// Run makes the base disk, bakes it and publishes the template. log may be called
// concurrently.
func (b *Build) Run(ctx context.Context, log func(string)) (t *api.Template, err error) {
	err = b.withLimits(ctx, func(ctx context.Context) (err error) {
		t, err = b.run(ctx, log)
		return err
	})
	return t, err
}

// withLimits gives work a context that ends when the build has had its time, or the node's
// disk comes under pressure.
func (b *Build) withLimits(ctx context.Context, work func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	limit := cmp.Or(time.Duration(b.request.TimeoutSeconds)*time.Second, b.catalog.BuildTimeout)
	late := time.AfterFunc(limit, func() { cancel(api.Errorf(api.CodeBuildFailed, "the build has timed out after %v", limit)) })
	defer late.Stop()
	go func() {
		for retry.Sleep(ctx, time.Second) == nil {
			if err := b.catalog.Gate.AdmitWrite(); err != nil {
				cancel(err)
			}
		}
	}()
	err := work(ctx)
	if cause := context.Cause(ctx); err != nil && cause != nil && !errors.Is(err, cause) {
		return cause
	}
	return err
}

func (b *Build) run(ctx context.Context, log func(string)) (_ *api.Template, err error) {
	// A build that could not be stored is not worth beginning.
	if err := b.catalog.Fleet.sync(ctx); err != nil {
		return nil, err
	}
	if b.template.Secrets, err = b.catalog.Secrets.Bind(ctx, b.template.Tenant, nil, b.template.Secrets); err != nil {
		return nil, err
	}
	if b.request.Dockerfile != nil {
		if same, err := b.runDockerfile(ctx, log); same != nil || err != nil {
			return same, err
		}
	} else {
		group, preparing := errgroup.WithContext(ctx)
		group.Go(func() error { return b.convert(preparing, log) })
		group.Go(func() error { return b.writeBootFiles(preparing, log) })
		if err := group.Wait(); err != nil {
			return nil, err
		}
	}
	if err := b.bake(ctx, log); err != nil {
		return nil, err
	}
	if ctx.Err() != nil { // whoever has cancelled must find the tags where they were
		b.catalog.Snapshots.Remove(b.template.BuildID)
		return nil, context.Cause(ctx)
	}
	return &b.template.Template, b.catalog.storeAndAdd(ctx, b.template, "", b.catalog.publish)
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
		return api.Errorf(api.CodeInvalidRequest, "a template needs an image, a Dockerfile or a checkpoint")
	case rootfs.IsLocal(source):
		return api.Errorf(api.CodeInvalidRequest, "the node reads no image from its own disk; upload it, as `kiln template build` does")
	}
	fetch, err := b.catalog.newFetcher(t, !b.anonymous)
	if err != nil {
		return err
	}
	defer fetch.Close()
	base := filepath.Join(b.dir, vmm.BaseFile)
	image, err := rootfs.Build(ctx, source, base, fetch.images(b.request.Credentials, log))
	if err != nil {
		return err
	}
	return b.describe(base, image)
}

// describe takes the settings of the image whose disk is base.
func (b *Build) describe(base string, image *rootfs.Image) error {
	if err := b.configure(image.Digest, image.ImageConfig); err != nil {
		return err
	}
	return os.Chmod(base, 0o644) // a jailed VMM must be able to read it, whatever the umask
}

// writeBootFiles writes all of the VM's files but the base disk.
func (b *Build) writeBootFiles(ctx context.Context, log func(string)) error {
	k, err := b.catalog.writeBootFiles(ctx, b.dir, b.template.DiskBytes, log)
	if err != nil {
		return err
	}
	b.template.Kernel = api.Kernel{Flavor: k.Flavor, Release: k.Release}
	log(fmt.Sprintf("Using the %s kernel %s", k.Flavor, k.Release))
	return nil
}

func (c *Catalog) writeBootFiles(ctx context.Context, dir string, diskBytes int64, log func(string)) (*kernel.Kernel, error) {
	k, err := c.Kernel(ctx, log)
	if err != nil {
		return nil, fmt.Errorf("find a guest kernel: %w", err)
	}
	if err := clone.Path(filepath.Join(dir, vmm.KernelFile), k.Path); err != nil {
		return nil, err
	}
	initramfs, err := os.Create(filepath.Join(dir, vmm.InitramfsFile))
	if err != nil {
		return nil, err
	}
	if err := errors.Join(kernel.WriteInitramfs(initramfs, c.Guest, k), initramfs.Chmod(0o644), initramfs.Close()); err != nil {
		return nil, err
	}
	return k, rootfs.Blank(ctx, filepath.Join(dir, vmm.DiskFile), diskBytes)
}

// bake boots the build's folder and fills in the template's snapshot.
func (b *Build) bake(ctx context.Context, log func(string)) error {
	m := &machine{catalog: b.catalog, template: b.template, dir: b.dir}
	err := template.Bake(ctx, m, recipe(b.template), log)
	if err = errors.Join(err, m.stop()); err != nil {
		if m.snapshot != "" {
			b.catalog.Snapshots.Remove(m.snapshot)
		}
		return err
	}
	b.template.BuildID, b.template.Platform, b.template.CreatedAt = m.snapshot, api.Platform(m.vm.Platform), time.Now().UTC()
	return nil
}

func recipe(t *state.Build) template.Recipe {
	return template.Recipe{Start: t.Start, Ready: t.Ready, ReadyTimeout: time.Duration(t.ReadyTimeoutSeconds) * time.Second}
}
