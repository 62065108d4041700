package templates

import (
	"context"
	"os"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/dockerfile"
	"github.com/kilnvm/kiln/kernel"
	"github.com/kilnvm/kiln/node/internal/network/egress"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates/scratch"
	"github.com/kilnvm/kiln/node/internal/tenancy"
	"github.com/kilnvm/kiln/rootfs"
)

// BuilderConfig is what a builder works with, beside its catalog.
type BuilderConfig struct {
	Egress *egress.Service
	// Scratch bounds uploads.
	Scratch *scratch.Space

	// WorkDir gets a folder for each build under way.
	WorkDir string
	// DefaultSize fills in what a build leaves out.
	DefaultSize api.Size
	// DefaultMaximum is for a template that states none, and is itself smaller.
	DefaultMaximum api.Maximum
	// Guest is the path of kiln-guest.
	Guest string
	// Kernel returns the guest kernel, fetching it if need be.
	Kernel func(ctx context.Context, progress func(string)) (*kernel.Kernel, error)
	// Images is how images are pulled and converted.
	Images rootfs.Options
	// StartTimeout bounds a boot.
	StartTimeout time.Duration
	// Timeout bounds a build that a request has asked for.
	Timeout time.Duration
	// StepSize is the least that a Dockerfile's steps get unasked.
	StepSize api.Size
	// Steps is the cache of Dockerfile builds.
	Steps *dockerfile.Cache
}

// A Builder makes a catalog's builds and bakes, and pushes and pulls them. It is safe for
// concurrent use.
type Builder struct {
	BuilderConfig
	BootFiles *BootFiles
	catalog   *Catalog

	// A Dockerfile's context is unpacked in a turn at reading, to learn whether there is anything
	// to do. An order that has room works in a turn at working.
	reading, working *turns
	disk             diskWatch
	// admitting is held while room is taken, so that a tenant's builds see each other's.
	admitting sync.Mutex

	mu   sync.Mutex
	jobs map[string]*buildJob // those that may be joined, by what goes into them
	held map[string]api.Size  // the room of each tenant's builds
}

const (
	maxReading = 4
	// minWorking is for a small host. On a larger one, a tenant has a turn for each CPU.
	minWorking = 2
)

func newBuilder(c *Catalog, config BuilderConfig) *Builder {
	return &Builder{
		BuilderConfig: config, BootFiles: &BootFiles{config: &config}, catalog: c, jobs: map[string]*buildJob{}, held: map[string]api.Size{},
		reading: newTurns(maxReading), working: newTurns(max(minWorking, int(c.Gate.Capacity().CPU.Total))),
	}
}

// forget removes what a tenant's builds have left.
func (r *Builder) forget(tenant string) error {
	r.reading.forget(tenant)
	r.working.forget(tenant)
	return r.Steps.Purge(tenant)
}

// newBuild returns a build of t that has a folder, and no room yet.
func (r *Builder) newBuild(t *state.Build) (*build, error) {
	dir, err := os.MkdirTemp(r.WorkDir, "build-")
	if err != nil {
		return nil, err
	}
	return &build{Builder: r, template: t, dir: dir, room: tenancy.Reservation{Tenant: t.Tenant, Size: t.Size, Builds: 1}}, nil
}

// begin returns a build of t that has room, for which it waits as long as patience.
func (r *Builder) begin(ctx context.Context, t *state.Build, patience time.Duration) (*build, error) {
	b, err := r.newBuild(t)
	if err != nil {
		return nil, err
	}
	if err := b.admit(ctx, patience); err != nil {
		b.close()
		return nil, err
	}
	return b, nil
}
