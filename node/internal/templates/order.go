package templates

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/dockerfile"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/node/internal/state"
)

// An Order is one caller's request for a build, which has been checked. It holds no room.
type Order struct {
	build *build
	name  string
	tags  []string
	// patience is how long it may yet wait for room.
	patience time.Duration
}

// Order checks a request. Only an operator's pull may use the node's own registry
// credentials. Either Run or Cancel must follow.
func (r *Builder) Order(tenant string, operator bool, request api.BuildRequest) (*Order, error) {
	name, tags, err := parseNames(request.Name, request.Tags...)
	if err != nil {
		return nil, err
	}
	if request.Compose != nil {
		if request, err = withComposeRecipe(request); err != nil {
			return nil, err
		}
	}
	if err := cmp.Or(checkInit(request.Init), checkSharedBake(request), state.CheckLabels(request.Labels)); err != nil {
		return nil, err
	}
	t := &state.Build{Tenant: tenant, ReadyTimeoutSeconds: request.ReadyTimeoutSeconds, Template: api.Template{
		Name: name, Tags: tags, Image: request.Image, Start: request.Start, Ready: request.Ready, Secrets: request.Secrets, Published: request.Publish,
		Init: request.Init != "", SharedBake: request.SharedBake, Size: request.Over(r.DefaultSize), Maximum: request.Maximum,
	}}
	if err := errors.Join(CheckSize(t.Size), CheckMaximum(t.Maximum, t.Size), recipe(t).Check()); err != nil {
		return nil, api.Errorf(api.CodeInvalidRequest, "%v", err)
	}
	if request.TimeoutSeconds < 0 || request.TimeoutSeconds > int64(r.Timeout/time.Second) {
		return nil, api.Errorf(api.CodeInvalidRequest, "a build on this node may take up to %v (builds.timeout)", r.Timeout)
	}
	if t.Size, t.Egress = roundSize(t.Size), request.Egress; t.Egress != nil {
		if err := r.Egress.Validate(t.Egress); err != nil {
			return nil, err
		}
	}
	var stepSize api.Size
	if request.Dockerfile != nil {
		file := *request.Dockerfile
		file.NoCache = file.NoCache || request.NoCache
		request.Dockerfile, request.NoCache = &file, file.NoCache
		if _, err := dockerfile.Check(file); err != nil {
			return nil, err
		}
	}
	if request.Dockerfile != nil || request.Compose != nil {
		if stepSize, err = r.stepSizeFor(request, t.Size); err != nil {
			return nil, err
		}
	}
	if err := r.catalog.Tenants.CheckActive(tenant); err != nil {
		return nil, err
	}
	b, err := r.newBuild(t)
	if err != nil {
		return nil, err
	}
	// The VM for the steps has stopped before the template's boots.
	b.request, b.operator, b.stepSize, b.room.Size = request, operator, stepSize, t.AtLeast(stepSize)
	return &Order{build: b, name: name, tags: tags, patience: time.Duration(request.WaitForRoomSeconds) * time.Second}, nil
}

func checkInit(asked string) error {
	if asked != "" && asked != api.InitAlways && asked != api.InitAuto {
		return api.Errorf(api.CodeInvalidRequest, "init is %s or %s, not %.20q", api.InitAlways, api.InitAuto, asked)
	}
	return nil
}

// Cancel ends an order that will not be run.
func (o *Order) Cancel() { o.build.close() }

// Receive saves an OCI archive to build from, or a Dockerfile's context. It waits for room on
// the disk only before it begins.
func (o *Order) Receive(ctx context.Context, archive io.Reader) error {
	b := o.build
	for ; o.patience > 0 && b.Scratch.Admit(b.template.Tenant) != nil; o.patience -= time.Second {
		if err := retry.Sleep(ctx, time.Second); err != nil {
			return err
		}
	}
	b.upload.path = filepath.Join(b.dir, "upload.tar")
	f, err := os.Create(b.upload.path)
	if err != nil {
		return err
	}
	sum := sha256.New()
	b.upload.size, err = b.Scratch.Copy(b.template.Tenant, io.MultiWriter(f, sum), archive)
	if err := errors.Join(err, f.Close()); err != nil {
		return fmt.Errorf("receive the archive: %w", err)
	}
	b.upload.digest = fmt.Sprintf("archive %x", sum.Sum(nil))
	return nil
}

// Progress hears how a build is getting on. Its functions may be called concurrently.
type Progress struct {
	Log func(line string)
	// Room learns that the build waits for room, or has got it. One with nothing to do does neither.
	Room func(waiting bool)
}

// Run returns the template, under the order's name and tags. The work is shared with every equal
// order that runs meanwhile, and ends early only when all of them have left.
func (o *Order) Run(ctx context.Context, p Progress) (*api.Template, error) {
	r, until := o.build.Builder, time.Now().Add(o.patience)
	own := r.start(ctx, o.build, until)
	defer r.leave(own)
	t, err := o.follow(ctx, own, until, p)
	if errors.Is(err, errJoined) {
		p.Log("Joining an equal build")
		return o.follow(ctx, own.joined, until, p)
	}
	return t, err
}

func (o *Order) follow(ctx context.Context, j *buildJob, until time.Time, p Progress) (*api.Template, error) {
	var copying sync.WaitGroup
	defer copying.Wait()
	end := make(chan struct{})
	defer close(end)
	copying.Go(func() {
		j.log.Follow(end, func(line string) bool {
			p.Log(line)
			return true
		})
	})
	waited := false
	err := j.await(ctx, until, func(waiting bool) {
		if waiting && !waited {
			p.Log("Waiting for room")
			waited = true
		}
		p.Room(waiting)
	})
	if err != nil {
		return nil, err
	}
	defer o.build.unlist(j) // from now on the catalog has the result
	return j.result.name(ctx, o.name, o.tags)
}
