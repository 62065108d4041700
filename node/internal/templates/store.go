package templates

import (
	"context"
	"slices"

	"github.com/kilnvm/kiln/node/internal/state"
)

// Store puts a bake in the store, for the uploads of its sandboxes to build on. It does
// nothing if the bake is not here: those uploads are then whole by themselves.
func (c *Catalog) Store(ctx context.Context, tenant, bakeID string) error {
	unlock, err := c.storing.Lock(ctx, bakeID)
	if err != nil {
		return err
	}
	defer unlock()
	defer c.Snapshots.Hold(bakeID)()
	if !c.hasBake(tenant, bakeID) || c.needsFetch(bakeID) {
		return nil
	}
	if has, err := c.Snapshots.IsUploaded(ctx, tenant, bakeID); err != nil || has {
		return err
	}
	if err := c.DB.PutStoredBake(state.StoredBake{Tenant: tenant, ID: bakeID}); err != nil {
		return err
	}
	c.untidy.Store(true) // the bake may have gone meanwhile
	bases, err := c.storedAlike(tenant, bakeID)
	if err != nil {
		return err
	}
	_, err = c.Snapshots.Upload(ctx, tenant, bakeID, bases...)
	return err
}

// storedAlike lists the tenant's bakes that the upload of another may build on.
func (c *Catalog) storedAlike(tenant, bakeID string) ([]string, error) {
	c.mu.RLock()
	t := c.index.bakes[bakeID]
	c.mu.RUnlock()
	stored, err := c.DB.StoredBakes()
	if t == nil || err != nil {
		return nil, err
	}
	return c.alike(&state.Build{Tenant: tenant, Sketch: t.Sketch}, func(id string) bool {
		return id != bakeID && (c.Fleet != nil || slices.ContainsFunc(stored, func(b *state.StoredBake) bool { return b.ID == id }))
	}), nil
}

// hasBake reports that a bake exists, and that the tenant may use it.
func (c *Catalog) hasBake(tenant, bakeID string) bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	t := c.index.bakes[bakeID]
	return t != nil && slices.ContainsFunc(t.Bakes, func(b state.Bake) bool { return b.ID == bakeID && mayUse(tenant, t, b) })
}

func (c *Catalog) tidyStore(ctx context.Context) error {
	stored, err := c.DB.StoredBakes()
	for _, bake := range stored {
		if err == nil && !c.hasBake(bake.Tenant, bake.ID) {
			err = c.deleteFromStore(ctx, *bake)
		}
	}
	return err
}

func (c *Catalog) deleteFromStore(ctx context.Context, bake state.StoredBake) error {
	unlock, err := c.storing.Lock(ctx, bake.ID)
	if err != nil {
		return err
	}
	defer unlock()
	// In a fleet a bake is stored before it is added, by a write whose answer may be lost.
	if err := c.Fleet.sync(ctx); err != nil || c.hasBake(bake.Tenant, bake.ID) {
		return err
	}
	if err := c.Snapshots.DeleteUpload(ctx, bake.Tenant, bake.ID); err != nil {
		return err
	}
	return c.DB.DeleteStoredBake(bake)
}
