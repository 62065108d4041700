// Package volume keeps volumes between the sandboxes that use them.
//
// A volume at rest is a record in the store and a snapshot that never changes, its *content*, so it
// needs no owner. A sandbox that writes one has a copy of that among its own disks. From then on the
// volume moves, forks and is fenced with the sandbox, which hands newer contents back as it goes.
// The record says which sandbox that is, and changes only by conditional write.
package volume

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/size"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/state/ids"
	"github.com/kilnvm/kiln/node/internal/tenancy"
	"github.com/kilnvm/kiln/rootfs"
)

// Config is what the package works with.
type Config struct {
	DB        *state.DB
	Chunks    *chunkstore.Store
	Snapshots *snapshots.Cache
	Tenants   *tenancy.Registry
	// HoldNewFormats says why nothing may be stored that an earlier release would misread.
	HoldNewFormats func() error
	// Happened hears the type of each event.
	Happened func(eventType string)
	Log      *slog.Logger
}

// A Service is safe for concurrent use.
type Service struct {
	Config
	// Vacate must be set before any use. It asks a sandbox that has claimed a volume to let go, which
	// only one that is deleted does, or an idle server. It reports that the claim is void.
	Vacate func(ctx context.Context, tenant, sandbox string, server bool) (void bool, err error)

	records  *records
	copies   *copies
	expected sync.Map // see Expect
}

// Open reads what the node has noted, and asks nothing of the store.
func Open(config Config) (s *Service, err error) {
	s = &Service{Config: config, records: &records{chunks: config.Chunks, node: config.DB.NodeID}}
	s.copies, err = openCopies(config)
	return s, err
}

// The bounds of a volume.
const minSize, maxSize, maxName = 16 << 20, vmm.MaxDrive, 128

var validName = regexp.MustCompile(fmt.Sprintf(`^[A-Za-z0-9_-]{1,%d}$`, maxName))

func notFound(name string) error {
	return api.Errorf(api.CodeVolumeNotFound, "there is no volume %.130q; `kiln volume ls` lists them", name)
}

// admit refuses count more volumes that the tenant may not have.
func (s *Service) admit(ctx context.Context, tenant string, count int) error {
	if err := s.HoldNewFormats(); err != nil {
		return api.Errorf(api.CodeInvalidRequest, "volumes: %v", err)
	}
	if err := cmp.Or(s.Tenants.CheckActive(tenant), s.Tenants.CheckStorage(tenant)); err != nil {
		return err
	}
	limit := s.Tenants.Record(tenant).Quota.Volumes
	if limit == 0 {
		return nil
	}
	all, err := s.records.list(ctx, tenant, "")
	if err == nil && int64(len(all)+count) > limit {
		return api.Errorf(api.CodeQuotaExceeded, "the tenant's quota of volumes is %d, with %d in use and %d more needed; delete some, or ask the operator for more", limit, len(all), count)
	}
	return err
}

func (s *Service) newVolume(tenant, name string) (state.Volume, error) {
	if !validName.MatchString(name) {
		return state.Volume{}, api.Errorf(api.CodeInvalidRequest, "%.130q cannot name a volume; use up to %d letters, digits, dashes and underscores", name, maxName)
	}
	return state.Volume{ID: ids.New(s.DB.NodeID), Tenant: tenant, Name: name, CreatedAt: s.DB.Now().UTC(), Secret: rand.Text()}, nil
}

// Create makes an empty volume.
func (s *Service) Create(ctx context.Context, tenant string, request api.VolumeRequest) (api.Volume, error) {
	v, err := s.newVolume(tenant, request.Name)
	if err != nil {
		return api.Volume{}, err
	}
	v.Shared, v.SizeBytes = request.Shared, cmp.Or(request.SizeBytes, api.DefaultVolumeSize)
	if v.SizeBytes < minSize || v.SizeBytes > maxSize {
		return api.Volume{}, api.Errorf(api.CodeInvalidRequest, "a volume has %s to %s, not %s", size.Format(minSize), size.Format(maxSize), size.Format(v.SizeBytes))
	}
	v.SizeBytes = (v.SizeBytes + 1<<20 - 1) >> 20 << 20
	return s.add(ctx, v, func(id string) (state.Content, error) {
		blank := func(path string) error { return rootfs.Blank(ctx, path, v.SizeBytes) }
		return s.makeContent(ctx, tenant, id, blank, snapshot.Manifest{Taken: v.CreatedAt})
	})
}

// Fork makes a volume of what another has saved. It copies none of that.
func (s *Service) Fork(ctx context.Context, tenant, name, newName string) (view api.Volume, err error) {
	err = store.RetryConflicts(ctx, func() error {
		v, err := s.newVolume(tenant, newName)
		if err != nil {
			return err
		}
		from, err := s.records.find(ctx, tenant, name)
		if err != nil {
			return err
		}
		v.Shared, v.SizeBytes, v.Parent = from.Shared, from.SizeBytes, from.Name
		view, err = s.add(ctx, v, func(id string) (state.Content, error) { return s.copyContent(ctx, from.Volume, id) })
		if now, _ := s.records.find(ctx, tenant, name); err != nil && now != nil && now.Content.ID != from.Content.ID {
			return store.ErrConflict // its writer has saved it again, and deleted that content
		}
		return err
	})
	return view, err
}

// add gives a new volume its content, and then its name.
func (s *Service) add(ctx context.Context, v state.Volume, content func(id string) (state.Content, error)) (api.Volume, error) {
	if err := s.admit(ctx, v.Tenant, 1); err != nil {
		return api.Volume{}, err
	}
	err := s.replaceContent(ctx, &v, func(id string) (err error) {
		if v.Content, err = content(id); err != nil {
			return err
		}
		return s.records.create(ctx, v)
	}, api.EventVolumeCreated)
	return s.view(v, nil), err
}

// Get describes a volume.
func (s *Service) Get(ctx context.Context, tenant, name string) (api.Volume, error) {
	r, err := s.records.find(ctx, tenant, name)
	if err != nil {
		return api.Volume{}, err
	}
	users, err := s.records.users(ctx, r.Volume)
	return s.view(r.Volume, users), err
}

// Find returns a volume's record.
func (s *Service) Find(ctx context.Context, tenant, name string) (state.Volume, error) {
	r, err := s.records.find(ctx, tenant, name)
	if err != nil {
		return state.Volume{}, err
	}
	return r.Volume, nil
}

// Secret returns that of a volume, which never changes.
func (s *Service) Secret(ctx context.Context, v api.Volume) (string, error) {
	if c, has := s.copies.get(v.ID); has {
		return c.Secret, nil
	}
	found, err := s.Find(ctx, v.Tenant, v.Name)
	if err == nil && found.ID != v.ID {
		err = notFound(v.Name)
	}
	return found.Secret, err
}

// List describes a tenant's volumes.
func (s *Service) List(ctx context.Context, tenant string) ([]api.Volume, error) {
	all, err := s.records.list(ctx, tenant, "")
	if err != nil {
		return nil, err
	}
	views := make([]api.Volume, len(all))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(16)
	for i, entry := range all {
		group.Go(func() error {
			r, err := s.records.read(ctx, tenant, entry.key)
			if r.isLive() {
				views[i] = s.view(r.Volume, entry.users)
			}
			return err
		})
	}
	err = group.Wait()
	views = slices.DeleteFunc(views, func(v api.Volume) bool { return v.ID == "" })
	slices.SortFunc(views, func(a, b api.Volume) int { return strings.Compare(a.Name, b.Name) })
	return views, err
}

func (s *Service) view(v state.Volume, users []string) api.Volume {
	view := api.Volume{
		ID: v.ID, Name: v.Name, Tenant: v.Tenant, Shared: v.Shared, SizeBytes: v.SizeBytes, Parent: v.Parent, CreatedAt: v.CreatedAt,
		Writer: v.Writer, Users: users, SavedAt: v.Content.Taken, SavedBytes: v.Content.Bytes,
	}
	if v.Served {
		view.Writer, view.Serving = "", ids.Birth(v.Writer)
	}
	if view.Durability = api.DurabilityLocal; v.Content.Uploaded {
		view.Durability = api.DurabilityStored
	}
	return view
}

// Delete removes a volume that no sandbox has. It claims the volume first, as a writer would.
func (s *Service) Delete(ctx context.Context, tenant, name string) error {
	found, err := s.records.find(ctx, tenant, name)
	if err != nil {
		return err
	}
	// This spares a shared volume that is in use the loss of its server.
	if err := s.clearUsers(ctx, found.Volume); err != nil {
		return err
	}
	deleter := ids.New(s.DB.NodeID)
	defer s.Expect(deleter)()
	v, err := s.claimToWrite(ctx, found.Volume, deleter, false)
	if err != nil {
		return err
	}
	return s.remove(ctx, v, deleter)
}

// remove deletes a volume that a sandbox has for writing.
func (s *Service) remove(ctx context.Context, v state.Volume, writer string) error {
	done, err := s.copies.note(v, "")
	if err != nil {
		return err
	}
	defer done()
	r, err := s.records.change(ctx, v, func(r *record) error {
		if r.Writer != writer {
			return errClaimLost
		}
		r.phase = deleted
		return nil
	})
	if err != nil {
		return err
	}
	// The volume is gone whatever happens now, and the sweep finishes what fails.
	if err := errors.Join(s.forget(ctx, r.Volume, s.event(api.EventVolumeDeleted, v)), ctx.Err()); err != nil {
		s.Log.Warn("cannot yet clear up after a volume", "volume", v.Name, "error", err)
	}
	return nil
}

func (s *Service) event(kind string, v state.Volume) api.Event {
	return api.Event{Time: s.DB.Now().UTC(), Type: kind, Volume: v.Name}
}

func (s *Service) diskOf(content string) string {
	return filepath.Join(s.Snapshots.Path(content), vmm.DiskFile)
}

// patience bounds what is done on behalf of a caller that may have left.
const patience = 30 * time.Second
