package catalog

import (
	"context"
	"slices"
	"time"

	"github.com/kilnvm/kiln/node/internal/state"
)

// Tidy drops the unused builds that there is no room for, and deletes from the store
// the bakes that are gone. It reports whether the store lost any. While nothing
// changes, it reads nothing.
func (c *Catalog) Tidy(ctx context.Context) (deleted bool, err error) {
	if !c.untidy.Swap(false) && !c.Gate.DiskIsLow() {
		return false, nil
	}
	if c.Gate.DiskIsLow() {
		c.Steps.Clear()
		c.evict()
	}
	if err = c.collect(); err == nil {
		deleted, err = c.tidyStore(ctx)
	}
	if err != nil {
		c.untidy.Store(true)
	}
	return deleted, err
}

// collect drops builds that have no tag, the least lately used first, until the rest are
// within UnusedSize and the disk is not low.
func (c *Catalog) collect() error {
	var (
		unused []*state.Template
		total  int64
		used   = map[*state.Template]time.Time{}
	)
	for _, t := range c.all() {
		if len(t.Tags) == 0 {
			unused, total, used[t] = append(unused, t), total+bytesOf(t), c.lastUsed(t.Bakes...)
			if used[t].IsZero() { // it has been used only on other nodes
				used[t] = t.CreatedAt
			}
		}
	}
	slices.SortFunc(unused, func(a, b *state.Template) int { return used[a].Compare(used[b]) })
	for _, t := range unused {
		// One node's low disk is no reason for a fleet to lose a build.
		if total <= c.UnusedSize && (c.Fleet != nil || !c.Gate.DiskIsLow()) {
			break
		}
		if err := c.dropIf(t.BuildID, func(now *state.Template) bool { return len(now.Tags) == 0 }); err != nil {
			return err
		}
		total -= bytesOf(t)
	}
	return nil
}

// dropIf removes a build, if it still exists and is still as doomed wants it.
func (c *Catalog) dropIf(buildID string, doomed func(*state.Template) bool) error {
	return c.edit(func() (change, error) {
		t := c.index.builds[buildID]
		if t == nil || !doomed(t) {
			return change{}, nil
		}
		c.Log.Info("removing a build", "template", t.Name, "tenant", t.Tenant, "build", buildID)
		return change{drop: []*state.Template{t}}, nil
	})
}

func bytesOf(t *state.Template) (bytes int64) {
	for _, b := range t.Bakes {
		bytes += b.Bytes
	}
	return bytes
}

func (c *Catalog) lastUsed(bakes ...state.Bake) (last time.Time) {
	for _, b := range bakes {
		if used, _ := c.Library.LastUsed(b.ID); used.After(last) {
			last = used
		}
	}
	return last
}

// Purge deletes a tenant's builds, cached steps and bakes of published builds, and leaves
// what the store has of them to the caller.
func (c *Catalog) Purge(ctx context.Context, tenant string) error {
	c.baking.cancel(func(key jobKey) bool { return key.tenant == tenant })
	if err := c.Fleet.sync(ctx); err != nil {
		return err
	}
	theirs := func(b state.Bake) bool { return b.Tenant == tenant }
	for _, t := range c.all() {
		var err error
		if t.Tenant == tenant {
			err = c.dropIf(t.BuildID, func(*state.Template) bool { return true })
		} else if slices.ContainsFunc(t.Bakes, theirs) {
			err = c.dropBakes(t.BuildID, theirs)
		}
		if err != nil {
			return err
		}
	}
	return c.Forget(ctx, tenant)
}

// Forget is the part of Purge that changes nothing for other nodes.
func (c *Catalog) Forget(_ context.Context, tenant string) error {
	c.baking.cancel(func(key jobKey) bool { return key.tenant == tenant })
	if err := c.Steps.Purge(tenant); err != nil {
		return err
	}
	stored, err := c.DB.StoredBuilds()
	for _, build := range stored {
		if build.Tenant == tenant && err == nil {
			err = c.DB.DeleteStoredBuild(*build)
		}
	}
	return err
}
