package templates

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/node/internal/fleet/kv"
	"github.com/kilnvm/kiln/node/internal/fleet/worklock"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A Fleet is how a catalog shares its builds. Every node knows all builds and bakes, the
// store has every bake, and a node fetches those that it needs.
type Fleet struct {
	// Records has each build under its id.
	Records *kv.Map
	Locks   worklock.Locks
}

// sync does nothing outside a fleet.
func (f *Fleet) sync(ctx context.Context) error {
	if f == nil {
		return nil
	}
	return f.Records.Sync(ctx)
}

// once does work, unless done says that it has been done or another node gets there first.
func (f *Fleet) once(ctx context.Context, name string, done func() bool, work func(context.Context) error) error {
	unlessDone := func(ctx context.Context) error {
		if err := f.sync(ctx); err != nil || done() {
			return err
		}
		return work(ctx)
	}
	if f == nil {
		return unlessDone(ctx)
	}
	return f.Locks.Do(ctx, name, done, unlessDone)
}

// followFleet makes the index follow the shared map.
func (c *Catalog) followFleet() error {
	for _, t := range c.index.builds {
		if t.Keeper == "" {
			if shared, err := kv.Get[state.Build](c.Fleet.Records, t.BuildID); shared == nil {
				return errors.Join(fmt.Errorf("the template %s has not been added to the fleet's", t.Name), err)
			}
		}
	}
	if err := c.Fleet.Records.Follow(c.follow, slices.Collect(maps.Keys(c.index.builds))...); err != nil {
		c.Log.Error("cannot follow the fleet's templates; trying again", "error", err)
	}
	return nil
}

func (c *Catalog) follow(changed []string) (err error) {
	c.changing.Lock()
	defer c.changing.Unlock()
	changes := map[state.Subject]change{}
	for _, id := range changed {
		had := c.index.builds[id]
		switch t, err := kv.Get[state.Build](c.Fleet.Records, id); {
		case err != nil:
			return err
		case reflect.DeepEqual(t, had):
		case t == nil:
			ch := changes[subjectOf(had)]
			changes[subjectOf(had)] = change{save: ch.save, drop: append(ch.drop, had)}
		default:
			ch := changes[subjectOf(t)]
			changes[subjectOf(t)] = change{save: append(ch.save, t), drop: ch.drop}
		}
	}
	for _, ch := range changes {
		err = errors.Join(err, c.commit(ch))
	}
	return err
}

func (c *Catalog) editInFleet(plan func() (change, error)) error {
	var last change
	err := c.Fleet.Records.Change(func() (_ kv.Changes, err error) {
		c.changing.Lock()
		defer c.changing.Unlock()
		ch, err := plan()
		if err != nil || ch.isEmpty() {
			return nil, err
		}
		last = ch
		if err := c.admitChange(ch); err != nil {
			return nil, err
		}
		changes := kv.Changes{}
		for _, t := range ch.save {
			changes[t.BuildID] = t
		}
		for _, t := range ch.drop {
			changes[t.BuildID] = nil
		}
		return changes, c.scheduleRemovals(ch)
	})
	if !last.isEmpty() {
		c.changing.Lock()
		defer c.changing.Unlock()
		c.updateQuota(last.subject())
	}
	return err
}

// scheduleRemovals makes it this node's job to rid the store of the bakes that ch loses, since
// the nodes that put them there may be gone.
func (c *Catalog) scheduleRemovals(ch change) error {
	for _, t := range c.index.replaced(ch) {
		for _, b := range t.Bakes {
			if !slices.ContainsFunc(ch.save, func(next *state.Build) bool { return slices.Contains(next.Bakes, b) }) {
				if err := c.DB.PutStoredBake(state.StoredBake{Tenant: b.Tenant, ID: b.ID}); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// storeAndAdd calls add with a finished bake, whose id is baked.BuildID. like, if set, is a bake
// with the same base disk. In a fleet it first stores the bake, less what that one and others have.
// If it does not get to add, it removes the snapshot.
func (c *Catalog) storeAndAdd(ctx context.Context, baked *state.Build, like string, add func(*state.Build) error) error {
	id := baked.BuildID
	c.addSums(ctx, baked, like)
	if c.Fleet != nil {
		defer c.untidy.Store(true)
		unlock, err := c.storing.Lock(ctx, id)
		if err == nil {
			defer unlock()
			err = c.DB.PutStoredBake(state.StoredBake{Tenant: baked.Tenant, ID: id})
		}
		if err == nil {
			_, err = c.Snapshots.Upload(ctx, baked.Tenant, id, append([]string{like}, c.alike(baked, func(id string) bool { return id != like })...)...)
		}
		if err != nil {
			c.Snapshots.Remove(id)
			return fmt.Errorf("store the template for the fleet: %w", err)
		}
	}
	// This takes the disk out of the page cache, so it follows the upload.
	if like == "" && !baked.FromCheckpoint {
		c.shareBlocks(ctx, baked)
	}
	if ctx.Err() != nil { // whoever has cancelled must find the tags where they were
		c.Snapshots.Remove(id)
		return context.Cause(ctx)
	}
	return add(baked)
}

func (c *Catalog) bakeLockName(buildID, tenant string, size api.Size) string {
	p := c.Host.Driver.Platform()
	p.Version = "" // snapshots go by the format
	return fmt.Sprintf("bake-%s-%.8x", buildID, sha256.Sum256(fmt.Append(nil, tenant, size, p)))
}

// markStored lets the node evict its copies of a build's bakes, if they are a fleet's.
func (c *Catalog) markStored(t *state.Build) {
	for _, b := range t.Bakes {
		if c.Fleet != nil {
			c.Snapshots.MarkStored(b.Tenant, b.ID)
		}
	}
}

// needsFetch reports that a bake is the fleet's, and has to be fetched.
func (c *Catalog) needsFetch(bakeID string) bool {
	if c.Fleet == nil {
		return false
	}
	_, here := c.Snapshots.LastUsed(bakeID)
	return !here
}

func (c *Catalog) fetchBake(ctx context.Context, ch choice) error {
	c.Snapshots.Evict()
	if err := c.Gate.AdmitWrite(); err != nil {
		return err
	}
	_, release, err := c.Snapshots.Open(ctx, c.wantOf(ch, true))
	if err == nil {
		release()
		c.Log.Info("template fetched", "template", ch.build.Name, "build", ch.build.BuildID, "bake", ch.bake.ID)
	} else {
		c.Fleet.Records.CatchUp(ctx)
	}
	switch lost := errors.Is(err, snapshot.ErrDamaged) || errors.Is(err, chunkstore.ErrDamaged); {
	case !c.hasBake(ch.bake.Tenant, ch.bake.ID): // it was deleted meanwhile
		c.Snapshots.Remove(ch.bake.ID)
		return nil
	case lost && ch.bake != ch.build.Bake():
		c.Log.Warn("dropping a damaged bake", "template", ch.build.Name, "error", err)
		return c.dropBakes(ch.build.BuildID, func(b state.Bake) bool { return b == ch.bake })
	case lost:
		return damaged(ch.build, err)
	}
	return err
}

// Find is Get, but in a fleet it looks in the store before it gives up.
func (c *Catalog) Find(ctx context.Context, tenant, ref string) (*state.Build, error) {
	t, err := c.Get(tenant, ref)
	if c.Fleet == nil || api.CodeOf(err) != api.CodeTemplateNotFound {
		return t, err
	}
	c.Fleet.Records.CatchUp(ctx)
	return c.Get(tenant, ref)
}

// Prefetch brings here all that a create of want needs, so that one can do without the store.
func (c *Catalog) Prefetch(ctx context.Context, want Want) (*state.Build, error) {
	t, _, release, err := c.Open(ctx, want)
	if err != nil {
		return nil, err
	}
	release()
	_, err = c.Secrets.Prepare(ctx, want.Tenant, t.Secrets)
	return t, err
}

// MeterBuildsOf has this node meter the builds of one that is gone.
func (c *Catalog) MeterBuildsOf(node string) error {
	return c.Fleet.Records.Change(func() (kv.Changes, error) {
		changes := kv.Changes{}
		for _, t := range c.all() {
			if t.Keeper == node {
				t = edited(t)
				t.Keeper, changes[t.BuildID] = c.DB.NodeID, t
			}
		}
		return changes, nil
	})
}
