package catalog

import (
	"context"
	"slices"

	"github.com/kilnvm/kiln/node/internal/state"
)

// Store puts a build's snapshot in the store, for the uploads of its sandboxes to
// build on. It does nothing if the build is no longer any template's: those uploads
// are then whole by themselves.
func (c *Catalog) Store(ctx context.Context, tenant, buildID string) error {
	unlock, err := c.storing.Lock(ctx, buildID)
	if err != nil {
		return err
	}
	defer unlock()
	defer c.Library.Hold(buildID)()
	if current, err := c.isCurrent(buildID); err != nil || !current {
		return err
	}
	if has, err := c.Archive.Has(ctx, tenant, buildID); err != nil || has {
		return err
	}
	if err := c.DB.PutStoredBuild(state.StoredBuild{Tenant: tenant, ID: buildID}); err != nil {
		return err
	}
	return c.Library.Upload(ctx, tenant, buildID)
}

// Tidy deletes from the store the builds that are no longer any template's, and
// reports whether there were any.
func (c *Catalog) Tidy(ctx context.Context) (deleted bool, err error) {
	if err := c.dropStaleBakes(); err != nil {
		return false, err
	}
	builds, err := c.DB.StoredBuilds()
	if err != nil {
		return false, err
	}
	for _, build := range builds {
		current, err := c.isCurrent(build.ID)
		if err == nil && !current {
			deleted, err = true, c.unstore(ctx, *build)
		}
		if err != nil {
			return deleted, err
		}
	}
	return deleted, nil
}

func (c *Catalog) unstore(ctx context.Context, build state.StoredBuild) error {
	unlock, err := c.storing.Lock(ctx, build.ID)
	if err != nil {
		return err
	}
	defer unlock()
	if err := c.Archive.Delete(ctx, build.Tenant, build.ID); err != nil {
		return err
	}
	return c.DB.DeleteStoredBuild(build)
}

func (c *Catalog) isCurrent(buildID string) (bool, error) {
	all, err := c.DB.Templates()
	return slices.ContainsFunc(all, func(t *state.Template) bool { return t.BuildID == buildID }), err
}
