// Package catalog holds the node's templates: it bakes them, finds them, and bakes
// them again when the platform has changed under them.
package catalog

import (
	"context"
	"log/slog"
	"maps"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/archive"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/kernel"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/egress"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/library"
	"github.com/kilnvm/kiln/node/internal/secret"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
	"github.com/kilnvm/kiln/rootfs"
)

// Config is what a catalog works with.
type Config struct {
	DB      *state.DB
	Host    *microvm.Host
	Library *library.Library
	Archive *archive.Archive
	Gate    *admission.Gate
	Tenants *tenancy.Registry
	Egress  *egress.Service
	Secrets *secret.Service
	Log     *slog.Logger

	// WorkDir gets a folder for each build under way.
	WorkDir string
	// DefaultSize fills in what a build leaves out.
	DefaultSize api.Size
	// Guest is the path of kiln-guest.
	Guest string
	// Kernel returns the guest kernel, fetching it if need be.
	Kernel func(ctx context.Context, progress func(string)) (*kernel.Kernel, error)
	// Images is how images are pulled and converted.
	Images rootfs.Options
	// StartTimeout bounds a boot.
	StartTimeout time.Duration
}

// Catalog is safe for concurrent use.
type Catalog struct {
	Config

	// names makes finding a template and holding its snapshot one step, so that a
	// replacement cannot come between them.
	names    sync.RWMutex
	rebaking keylock.Set // by tenant and name
	storing  keylock.Set // by build id
}

// New returns a catalog of the templates in config.DB.
func New(config Config) *Catalog { return &Catalog{Config: config} }

var namePattern = regexp.MustCompile(`^[a-z0-9][a-z0-9_-]{0,62}$`)

func checkName(name string) error {
	if !namePattern.MatchString(name) {
		return api.Errorf(api.CodeInvalidRequest, "%.80q cannot name a template; use up to 63 of a-z, 0-9, - and _, starting with a letter or digit", name)
	}
	return nil
}

// Get finds a tenant's own template, or else a published one.
func (c *Catalog) Get(tenant, name string) (*state.Template, error) {
	if isPrivateBake(name) {
		return nil, notFound(name)
	}
	t, err := c.find(tenant, name)
	if err != nil {
		return nil, err
	}
	return seenBy(tenant, t), nil
}

func notFound(name string) error {
	remedy := "`kiln template ls` lists them, and `kiln template build` makes one"
	if name == api.DefaultTemplate {
		remedy = "bake it with `kiln template base`"
	}
	return api.Errorf(api.CodeTemplateNotFound, "there is no template %.80q; %s", name, remedy)
}

// List returns, by name, the templates that Get finds.
func (c *Catalog) List(tenant string) ([]api.Template, error) {
	all, err := c.DB.Templates()
	byName := map[string]api.Template{}
	for _, t := range all {
		if _, taken := byName[t.Name]; t.Tenant == tenant && !isPrivateBake(t.Name) || t.Published && !taken {
			byName[t.Name] = seenBy(tenant, t).Template
		}
	}
	list := []api.Template{}
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		list = append(list, byName[name])
	}
	return list, err
}

// Delete removes a template. Its sandboxes hold their own links to its files.
func (c *Catalog) Delete(tenant, name string) error {
	t, err := c.Get(tenant, name)
	if err != nil {
		return err
	}
	if t.Tenant != tenant {
		return isPublished(name)
	}
	return c.remove(tenant, name)
}

// publish gives a finished snapshot its name. With onlyOver set, it does so only
// if the name still stands for that build.
func (c *Catalog) publish(t *state.Template, onlyOver string) error {
	c.names.Lock()
	old, err := c.DB.Template(t.Tenant, t.Name)
	if err == nil && (onlyOver == "" || old != nil && old.BuildID == onlyOver) {
		err = c.put(t, old, onlyOver == "")
	} else {
		old = t
	}
	c.names.Unlock()
	if err != nil {
		old = t
	}
	if old != nil {
		c.Library.Remove(old.BuildID)
	}
	return err
}

// Open finds a template and holds its snapshot until release is called. If the
// memory is wanted and was made for another platform, it bakes the template first.
func (c *Catalog) Open(ctx context.Context, tenant, name string, memory bool) (t *state.Template, s *snapshot.Snapshot, release func(), err error) {
	if t, err = c.Get(tenant, name); err == nil && memory && c.outdated(t) {
		err = c.rebake(ctx, t.Tenant, name)
	}
	if err != nil {
		return nil, nil, nil, err
	}
	if t, s, release, err = c.open(ctx, tenant, name, memory); err == nil && t.Tenant != tenant && isPersonal(t) {
		defer release()
		return c.openPrivate(ctx, tenant, t, s, memory)
	}
	return t, s, release, err
}

func (c *Catalog) open(ctx context.Context, tenant, name string, memory bool) (*state.Template, *snapshot.Snapshot, func(), error) {
	c.names.RLock()
	defer c.names.RUnlock()
	t, err := c.find(tenant, name)
	if err != nil {
		return nil, nil, nil, err
	}
	s, release, err := c.Library.Open(ctx, library.Want{Tenant: tenant, ID: t.BuildID, Memory: memory})
	if err != nil {
		return nil, nil, nil, api.Errorf(api.CodeSnapshotDamaged, "template %s: %v; build it again", name, err)
	}
	return t, s, release, nil
}

// Adopt makes a template of a copy of s, a checkpoint of the sandbox.
func (c *Catalog) Adopt(name string, sandbox *state.Sandbox, s *snapshot.Snapshot) (*api.Template, error) {
	if err := checkName(name); err != nil {
		return nil, err
	}
	if !s.HasMemory() {
		return nil, api.Errorf(api.CodeNoMemory, "a template needs a checkpoint with memory; resume the sandbox and take another")
	}
	id, err := c.Library.Copy(s)
	if err != nil {
		return nil, err
	}
	t := &state.Template{
		Template: api.Template{
			Name: name, BuildID: id, Start: sandbox.Start, Size: sandbox.Size, Kernel: sandbox.Kernel, Secrets: sandbox.Secrets,
			Platform: api.Platform(s.Platform), CreatedAt: time.Now().UTC(),
		},
		Tenant: sandbox.Tenant, FromCheckpoint: true,
		Env: sandbox.Identity.Env, User: sandbox.Identity.User, Workdir: sandbox.Identity.Workdir,
	}
	return &t.Template, c.publish(t, "")
}
