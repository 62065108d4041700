package templates

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/template"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/kernel"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// A build is the folder and the room in which a template is made, baked again, pushed or pulled.
type build struct {
	*Builder
	template *state.Build
	dir      string
	room     tenancy.Reservation
	admitted bool // it holds room
	fixed    bool // it is baked on a machine that cannot grow

	// These are set only for an order.
	job      *buildJob
	request  api.BuildRequest
	operator bool
	stepSize api.Size // of the VM for a Dockerfile's steps
	upload   upload
	endWork  func()   // ends its turn at working, once it has one
	shipped  *Shipped // if set, it stands for the image
}

// An upload is an archive that came with an order. Its path is empty if none did.
type upload struct {
	path, digest string
	size         int64
}

// close removes the build's files and gives back its room.
func (b *build) close() {
	b.dropUpload()
	if err := os.RemoveAll(b.dir); err != nil {
		b.catalog.Log.Error("cannot remove a build's folder", "error", err)
	}
	if b.admitted {
		b.release(b.room)
	}
	if b.endWork != nil {
		b.endWork()
	}
}

func (b *build) dropUpload() {
	if b.upload.path != "" {
		_ = os.Remove(b.upload.path) // or else it goes with the folder
		b.Scratch.Release(b.room.Tenant, b.upload.size)
		b.upload = upload{}
	}
}

// withLimits gives work a context that ends when the build has had its time, or the node's
// disk comes under pressure.
func (b *build) withLimits(ctx context.Context, work func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	limit := cmp.Or(time.Duration(b.request.TimeoutSeconds)*time.Second, b.Timeout)
	late := time.AfterFunc(limit, func() { cancel(api.Errorf(api.CodeBuildFailed, "the build has timed out after %v", limit)) })
	defer late.Stop()
	go func() {
		for retry.Sleep(ctx, watchDiskEvery) == nil {
			if err := b.disk.admitWrite(b.catalog.Gate); err != nil {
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

// run makes the base disk of an order and bakes it. log may be called concurrently.
func (b *build) run(ctx context.Context, log func(string)) (same *result, err error) {
	c, t := b.catalog, b.template
	// A build that could not be stored is not worth beginning.
	if err := c.Fleet.sync(ctx); err != nil {
		return nil, err
	}
	if t.Secrets, err = c.Secrets.Bind(ctx, t.Tenant, nil, b.request.Secrets); err != nil {
		return nil, err
	}
	if b.request.Dockerfile != nil || b.request.Compose != nil {
		same, err = b.runDockerfile(ctx, log)
	} else {
		same, err = b.runImage(ctx, log)
	}
	if same != nil || err != nil {
		return same, err
	}
	if err := b.bake(ctx, log); err != nil {
		return nil, err
	}
	if t.Init && c.HoldNewFormats != nil {
		if err := c.HoldNewFormats(); err != nil {
			c.Snapshots.Remove(t.BuildID)
			return nil, api.Errorf(api.CodeBuildFailed, "a template with systemd: %v", err)
		}
	}
	return c.baked(t)
}

// beginWork comes before all of an order's work. It waits for a turn, but not for room.
func (b *build) beginWork(ctx context.Context, log func(string)) (err error) {
	if b.endWork != nil {
		return nil
	}
	if err := b.catalog.Tenants.CheckStorage(b.room.Tenant); err != nil {
		return err
	}
	if err := b.job.admit(ctx, b, 0); err != nil {
		return err
	}
	b.endWork, err = b.working.wait(ctx, b.room.Tenant, func() { log("Waiting for the tenant's other builds") })
	return err
}

// lookUp gives the build its fingerprint, and returns an earlier build that has the same, or nil.
func (b *build) lookUp(ctx context.Context, source string, log func(string)) (same *result, err error) {
	if b.template.Fingerprint, err = b.fingerprint(ctx, source, log); err != nil || b.request.NoCache {
		return nil, err
	}
	if same = b.catalog.findSame(ctx, b.template); same != nil {
		log("Nothing has changed since the build " + same.template.BuildID)
	}
	return same, nil
}

// writeBootFiles writes all of the VM's files but the base disk.
func (b *build) writeBootFiles(ctx context.Context, log func(string)) (err error) {
	t := b.template
	if t.Kernel, err = b.BootFiles.writeWithDisk(ctx, b.dir, t.DiskBytes, kernel.Extras{Systemd: t.Init}, log); err == nil {
		log(fmt.Sprintf("Using the %s kernel %s", t.Kernel.Flavor, t.Kernel.Release))
	}
	return err
}

// bake boots the build's folder and fills in the template's snapshot.
func (b *build) bake(ctx context.Context, log func(string)) error {
	m := &machine{build: b, log: log}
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
