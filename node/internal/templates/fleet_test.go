package templates

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/fleet/kv/kvtest"
	"github.com/kilnvm/kiln/node/internal/fleet/worklock"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
)

type driverOf struct {
	vmm.Driver
	vmm string
}

func (d driverOf) Platform() vmm.Platform { return vmm.Platform{VMM: d.vmm} }

// join starts s anew as a node of f, on a platform.
func (s *shelf) join(f *kvtest.Fleet, platform string) (remarks []string) {
	keys, err := keyring.New(nil)
	s.check(err)
	keys.JoinFleet(f.Key)
	config := s.Config
	cache := s.Snapshots.Config
	cache.Chunks, config.Host = chunkstore.New(f, keys), &microvm.Host{Driver: driverOf{vmm: platform}}
	config.Snapshots, err = snapshots.New(cache)
	s.check(err)
	records, _ := f.Open(s.t, s.DB, time.Hour)
	remarks, err = Contribute(s.t.Context(), s.DB, config.Snapshots, records)
	s.check(errors.Join(err, records.Sync(s.t.Context())))
	config.Fleet = &Fleet{Records: records, Locks: worklock.Locks{Store: f, Lapse: time.Minute}}
	s.open(config)
	s.t.Cleanup(s.Close)
	return remarks
}

func newMember(t *testing.T, f *kvtest.Fleet, platform string) *shelf {
	s := newShelf(t)
	s.join(f, platform)
	return s
}

// whole is baked, with all the files of a snapshot. Each holds the bake's id.
func (s *shelf) whole(tenant string) *state.Build {
	t := s.baked(tenant, ownSize)
	t.Platform = api.Platform(s.Host.Driver.Platform())
	for _, name := range append([]string{vmm.MemoryFile, vmm.StateFile}, vmm.SharedFiles...) {
		s.check(os.WriteFile(filepath.Join(s.Snapshots.Path(t.BuildID), name), []byte(t.BuildID), 0o600))
	}
	_, err := snapshot.Seal(s.Snapshots.Path(t.BuildID), snapshot.Manifest{})
	s.check(err)
	return t
}

func (s *shelf) deliverBuild(tenant, ref string, edits ...func(*state.Build)) (id string, err error) {
	t := s.whole(tenant)
	t.Name, t.Tags, err = parseNames(ref)
	s.check(err)
	for _, edit := range edits {
		edit(t)
	}
	return t.BuildID, s.storeAndAdd(s.t.Context(), t, "", s.publish)
}

func (s *shelf) mustDeliver(tenant, ref string, edits ...func(*state.Build)) string {
	id, err := s.deliverBuild(tenant, ref, edits...)
	s.check(err)
	return id
}

// memory returns what a sandbox would start with: the id of a bake.
func (s *shelf) memory(tenant, ref string) string {
	s.t.Helper()
	_, opened, release, err := s.Open(s.t.Context(), Want{Tenant: tenant, Template: ref})
	s.check(err)
	defer release()
	content, err := os.ReadFile(filepath.Join(opened.Dir, vmm.MemoryFile))
	s.check(err)
	return string(content)
}

func (s *shelf) stores(tenant, id string) bool {
	has, err := s.Snapshots.IsUploaded(s.t.Context(), tenant, id)
	s.check(err)
	return has
}

func (s *shelf) meteredBytes() (bytes int64) {
	usage, err := s.DB.LocalUsage()
	s.check(err)
	for _, span := range usage.Open {
		bytes += span.StoredBytes
	}
	return bytes
}

func TestABuildIsKnownToAllAndFetchedWhenNeeded(t *testing.T) {
	f := kvtest.New(t)
	a, b := newMember(t, f, ""), newMember(t, f, "")
	id, base := a.mustDeliver("acme", "app"), a.mustDeliver(publisher, "base", published)
	b.want("the build", b.resolve("acme", "app"), id)
	b.want("what another tenant finds", b.resolve(publisher, "app"), "")
	b.want("warm before a create", b.Warm(), []string{})

	f.Down.Store(true)
	_, _, _, err := b.Open(t.Context(), Want{Tenant: "acme", Template: "app"})
	b.want("a fetch without the store", api.CodeOf(err), api.CodeStoreUnavailable)
	_, err = b.deliverBuild("acme", "other")
	b.want("a build without the store", errors.Is(err, store.ErrUnavailable), true)
	b.want("what the failures left", b.folders(), []string{})
	f.Down.Store(false)
	b.want("the memory", b.memory("acme", "app"), id)
	b.want("warm", b.Warm(), []string{id})
	b.want("the published memory", b.memory("acme", "base"), base)
	f.Down.Store(true)
	b.want("the memory, without the store", b.memory("acme", "app"), id)
	f.Down.Store(false)

	charged := a.meteredBytes()
	b.want("metered on a node that did not build", []any{charged > 0, b.meteredBytes()}, []any{true, 0})
	b.check(b.MeterBuildsOf(a.DB.NodeID))
	b.want("metered after inheriting", []int64{a.meteredBytes(), b.meteredBytes()}, []int64{0, charged})

	// Whichever node deletes a build clears the store of it.
	b.check(b.Delete("acme", "app"))
	err = b.Tidy(t.Context())
	b.check(err)
	a.want("left after a deletion", []any{a.resolve("acme", "app"), a.folders(), b.folders()}, []any{"", []string{base}, []string{base}})
	a.want("stored", []bool{a.stores("acme", id), a.stores(publisher, base)}, []bool{false, true})
}

func TestConcurrentBuildsLeaveATagOnOne(t *testing.T) {
	f := kvtest.New(t)
	nodes := []*shelf{newMember(t, f, ""), newMember(t, f, ""), newMember(t, f, "")}
	f.Mute.Store(true)
	f.Stutter.Store(true)
	var builders sync.WaitGroup
	for _, s := range nodes {
		builders.Go(func() {
			for range 3 {
				if _, err := s.deliverBuild("acme", "app"); err != nil {
					t.Error(err)
				}
			}
		})
	}
	builders.Wait()
	for _, s := range nodes {
		s.check(s.Fleet.sync(t.Context()))
		s.want("builds, and those with the tag", []int{len(s.List("acme", "", true)), len(s.List("acme", "", false))}, []int{9, 1})
		s.want("the tag's build", s.resolve("acme", "app"), nodes[0].resolve("acme", "app"))
	}
	unheardOf := nodes[0].mustDeliver("acme", "new")
	kvtest.Eventually(t, "a miss finds the build", func() bool {
		found, _ := nodes[1].Find(t.Context(), "acme", "new")
		return found != nil && found.BuildID == unheardOf
	})
}

func TestEachPlatformHasItsOwnBake(t *testing.T) {
	f := kvtest.New(t)
	old, baker, waiter := newMember(t, f, "old"), newMember(t, f, "new"), newMember(t, f, "new")
	id := old.mustDeliver("acme", "app")
	baked := baker.whole("acme")

	// While one node has the lock, another neither bakes nor takes room to.
	baker.check(baker.Fleet.Locks.Do(t.Context(), baker.bakeLockName(id, "acme", ownSize), func() bool { return false }, func(ctx context.Context) error {
		_, _, _, err := waiter.Open(ctx, Want{Tenant: "acme", Template: "app", NoWait: true})
		waiter.want("a create that does not wait", api.CodeOf(err), api.CodeTemplatePreparing)
		return baker.storeAndAdd(ctx, baked, id, func(t *state.Build) error { return baker.addBake(id, t) })
	}))
	waiter.want("the new platform's memory", waiter.memory("acme", "app"), baked.BuildID)
	for _, s := range []*shelf{old, baker} {
		s.Refresh(t.Context())
	}
	old.want("the old platform's memory", old.memory("acme", "app"), id)
	waiter.want("fetched", waiter.folders(), []string{baked.BuildID})

	// A job that still waited for the lock would find its bake pushed out, and make it again.
	waiter.baking.work.Wait()
	for i := range 2 * maxPlatforms {
		baker.Host.Driver = driverOf{vmm: string(rune('a' + i))}
		baker.check(baker.addBake(id, baker.whole("acme")))
	}
	bakes := old.index.builds[id].Bakes
	old.want("the first bake, and how many others", []any{bakes[0].ID, len(bakes) - 1}, []any{id, maxPlatforms})
}

func TestANodeBringsItsBuilds(t *testing.T) {
	f := kvtest.New(t)
	a, b := newMember(t, f, ""), newShelf(t)
	fleets := a.mustDeliver("acme", "app")
	twin, own := b.mustDeliver("acme", "app"), b.mustDeliver("acme", "own")
	b.mustDeliver("acme", "server", func(t *state.Build) { t.Start = "serve" })
	b.want("remarks", len(b.join(f, "")), 1)
	for _, s := range []*shelf{a, b} {
		s.want("the memories", []string{s.memory("acme", "app"), s.memory("acme", "app:latest-"+b.DB.NodeID), s.memory("acme", "own")}, []string{fleets, twin, own})
		_, usable := s.Peek(Want{Tenant: "acme", Template: "server"})
		s.want("a bake that has read another CA is used", usable, false)
	}
	b.check(b.Purge(t.Context(), "acme"))
	a.want("left of a deleted tenant", slices.Concat(a.folders(), b.folders()), []string{})
}
