package templates

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/node/internal/state"
)

// tidyEvery is how soon after a change KeepTidy calls Tidy.
const tidyEvery = 5 * time.Second

// KeepTidy calls Tidy from time to time, whenever held returns nil, until ctx ends.
func (c *Catalog) KeepTidy(ctx context.Context, held func() error) {
	for retry.Sleep(ctx, tidyEvery) == nil {
		if held() != nil {
			continue
		}
		if err := c.Tidy(ctx); err != nil && ctx.Err() == nil {
			c.Log.Warn("cannot tidy the templates; trying again", "error", err)
		}
	}
}

// Tidy drops the unused builds that there is no room for, and deletes from the store
// the bakes that are gone. While nothing changes, it reads nothing.
func (c *Catalog) Tidy(ctx context.Context) (err error) {
	if !c.untidy.Swap(false) && !c.Gate.DiskIsLow() {
		return nil
	}
	if c.Gate.DiskIsLow() {
		c.Builder.Steps.Clear()
	}
	if err = c.reportUse(); err == nil {
		err = c.collect()
	}
	if err == nil {
		err = c.tidyStore(ctx)
	}
	if err != nil {
		c.untidy.Store(true)
	}
	return err
}

// isUnused reports that a build may be collected. One from a checkpoint never is, since
// nothing could make it again.
func isUnused(t *state.Build) bool { return len(t.Tags) == 0 && !t.FromCheckpoint }

// unused returns each tenant's unused builds.
func (c *Catalog) unused() map[string][]*state.Build {
	builds := map[string][]*state.Build{}
	for _, t := range c.all() {
		if isUnused(t) {
			builds[t.Tenant] = append(builds[t.Tenant], t)
		}
	}
	return builds
}

// collect drops a tenant's unused builds, the least lately used first, until the rest are
// within UnusedSize. A low disk drops none, since another tenant may have filled it.
func (c *Catalog) collect() error {
	for _, builds := range c.unused() {
		var total int64
		used := map[*state.Build]time.Time{}
		for _, t := range builds {
			total, used[t] = total+bytesOf(t), cmp.Or(c.lastUsed(t, t.Bakes...), t.CreatedAt)
		}
		slices.SortFunc(builds, func(a, b *state.Build) int { return used[a].Compare(used[b]) })
		for _, t := range builds {
			if total <= c.UnusedSize {
				break
			}
			// Another node may have tagged or used it meanwhile.
			if err := c.dropIf(t.BuildID, func(now *state.Build) bool { return isUnused(now) && !reported(now).After(reported(t)) }); err != nil {
				return err
			}
			total -= bytesOf(t)
		}
	}
	return nil
}

// dropIf removes a build, if it still exists and is still as doomed wants it.
func (c *Catalog) dropIf(buildID string, doomed func(*state.Build) bool) error {
	return c.edit(func() (change, error) {
		t := c.index.builds[buildID]
		if t == nil || !doomed(t) {
			return change{}, nil
		}
		c.Log.Info("removing a build", "template", t.Name, "tenant", t.Tenant, "build", buildID)
		return change{drop: []*state.Build{t}}, nil
	})
}

func bytesOf(t *state.Build) (bytes int64) {
	for _, b := range t.Bakes {
		bytes += b.Bytes
	}
	return bytes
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
			err = c.dropIf(t.BuildID, func(*state.Build) bool { return true })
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
	if err := c.Builder.forget(tenant); err != nil {
		return err
	}
	stored, err := c.DB.StoredBakes()
	for _, build := range stored {
		if build.Tenant == tenant && err == nil {
			err = c.DB.DeleteStoredBake(*build)
		}
	}
	return err
}
