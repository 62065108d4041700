// Package templates holds the node's templates.
//
// A build is a base disk and a recipe, and never changes. Tags give builds names. A
// bake is a snapshot of a build: for one size, on one platform, and, if commands ran in
// it, for one tenant. A build comes with one bake, and gets others as creates need them.
//
// A Catalog keeps and finds them. Its Builder makes them.
package templates

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/secret"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// Config is what a catalog works with.
type Config struct {
	DB        *state.DB
	Host      *microvm.Host
	Snapshots *snapshots.Cache
	Gate      *admission.Gate
	Queue     *admission.Queue
	Tenants   *tenancy.Registry
	Secrets   *secret.Service
	Log       *slog.Logger

	// UnusedSize bounds the bytes of each tenant's unused builds.
	UnusedSize int64
	// MaxSizes is how many sizes of a build, beside its own, are kept for each tenant.
	MaxSizes int
	// Fleet is nil outside a fleet.
	Fleet *Fleet
	// Building is for the builder.
	// HoldNewFormats, if set, says why nothing may be stored that an earlier release would misread.
	HoldNewFormats func() error
	Building       BuilderConfig
}

// Catalog is safe for concurrent use.
type Catalog struct {
	Config
	Builder *Builder

	// changing is held from reading the index to committing a change of it. Its holder
	// may read the index without mu, so a create never waits for a flush.
	changing sync.Mutex
	mu       sync.RWMutex
	index    index

	baking  *bakery
	storing keylock.Set // by bake id
	untidy  atomic.Bool // something has changed since Tidy last succeeded
}

// New returns a catalog of the builds in config.DB, and charges them to their tenants.
func New(config Config) (*Catalog, error) {
	c := &Catalog{Config: config, index: newIndex()}
	c.Builder, c.baking = newBuilder(c, config.Building), &bakery{catalog: c, jobs: map[jobKey]*job{}}
	builds, err := c.DB.Builds()
	if err != nil {
		return nil, err
	}
	for _, t := range builds {
		c.index.add(t)
		c.markStored(t)
	}
	c.untidy.Store(true)
	if err := c.recount(); err != nil || c.Fleet == nil {
		return c, err
	}
	return c, c.followFleet()
}

// Adopt makes a build of a copy of s, a checkpoint of the sandbox. name may have a tag.
func (c *Catalog) Adopt(ctx context.Context, name string, sandbox *state.Sandbox, s *snapshot.Snapshot) (*api.Template, error) {
	name, tags, err := parseNames(name)
	if err != nil {
		return nil, err
	}
	if !s.HasMemory() {
		return nil, api.Errorf(api.CodeNoMemory, "a template needs a checkpoint with memory; resume the sandbox and take another")
	}
	if len(sandbox.Mounts) > 0 {
		return nil, api.Errorf(api.CodeInvalidRequest, "the checkpoint has volumes mounted, which no template can; create a sandbox from the checkpoint itself, or make the template of a sandbox with none")
	}
	id, err := c.Snapshots.Copy(s)
	if err != nil {
		return nil, err
	}
	t := &state.Build{
		Template: api.Template{
			Name: name, Tags: tags, BuildID: id, Start: sandbox.Start, Size: SizeOf(s), Kernel: sandbox.Kernel, Secrets: sandbox.Secrets,
			Platform: api.Platform(s.Platform), CreatedAt: time.Now().UTC(), FromCheckpoint: true, Sandbox: sandbox.ID,
			SandboxEgress: cmp.Or(sandbox.Egress, &api.EgressPolicy{Mode: api.EgressOpen}),
		},
		Tenant: sandbox.Tenant,
		Env:    sandbox.Identity.Env, User: sandbox.Identity.User, Workdir: sandbox.Identity.Workdir,
	}
	return &t.Template, c.storeAndAdd(ctx, t, "", c.publish)
}

// CheckEgress refuses a create that would leave t's secrets under another policy than
// their sandbox had, without saying so. Release 1 did not record that policy.
func CheckEgress(t *state.Build, asked *api.EgressPolicy) error {
	if asked != nil || !t.FromCheckpoint || t.SandboxEgress != nil || len(t.Secrets) == 0 {
		return nil
	}
	return api.Errorf(api.CodeInvalidRequest, "the template %s has the secrets of the sandbox that it was made from, but no record of that sandbox's egress policy; "+
		"state one (--allow or --egress open, or in an E2B SDK allowOut), and make a template of the new sandbox to keep it", t.Name)
}
