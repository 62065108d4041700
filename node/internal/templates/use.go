package templates

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/kilnvm/kiln/node/internal/state"
)

// A node knows its own use of a bake by the time on its folder. What one node of a fleet
// drops is gone for all, so each adds its use to the records of what could be dropped.

// sizeUseStep is how far the record of a size's use may lag.
const sizeUseStep = time.Minute

func (c *Catalog) usedHere(b state.Bake) time.Time {
	used, _ := c.Snapshots.LastUsed(b.ID)
	return used
}

// lastUsed is the latest use of some of t's bakes on any node, or zero if none is known.
func (c *Catalog) lastUsed(t *state.Build, bakes ...state.Bake) (last time.Time) {
	for _, b := range bakes {
		last = slices.MaxFunc([]time.Time{last, c.usedHere(b), t.Used[b.ID]}, time.Time.Compare)
	}
	return last
}

// reported is a build's latest use as all nodes know it.
func reported(t *state.Build) (last time.Time) {
	for _, used := range t.Used {
		if used.After(last) {
			last = used
		}
	}
	return cmp.Or(last, t.CreatedAt)
}

// hasMaxSizes reports that one more size of a build might push another out.
func (c *Catalog) hasMaxSizes(t *state.Build) bool { return len(t.Bakes) > max(c.MaxSizes, 1) }

// touch notes that a bake is in use.
func (c *Catalog) touch(t *state.Build, b state.Bake) {
	c.Snapshots.Touch(b.ID)
	if c.Fleet != nil && (isUnused(t) || c.hasMaxSizes(t)) {
		c.untidy.Store(true)
	}
}

// noteUse records a use in t, which is edited's copy, and forgets the bakes that are gone.
func noteUse(t *state.Build, b state.Bake, at time.Time) {
	if t.Used == nil {
		t.Used = map[string]time.Time{}
	}
	if at.After(t.Used[b.ID]) {
		t.Used[b.ID] = at.UTC()
	}
	maps.DeleteFunc(t.Used, func(id string, _ time.Time) bool {
		return !slices.ContainsFunc(t.Bakes, func(b state.Bake) bool { return b.ID == id })
	})
}

// reportUse writes to the fleet's shared map only where that could change what goes first.
func (c *Catalog) reportUse() error {
	if c.Fleet == nil {
		return nil
	}
	unused := c.unused()
	for _, t := range c.all() {
		var overtakes bool
		if isUnused(t) {
			was, is := reported(t), c.lastUsed(t, t.Bakes...)
			overtakes = is.After(was) && slices.ContainsFunc(unused[t.Tenant], func(other *state.Build) bool {
				return other != t && !reported(other).Before(was) && reported(other).Before(is)
			})
		}
		lags := func(b state.Bake) bool { return b.Size != t.Size && c.usedHere(b).Sub(t.Used[b.ID]) > sizeUseStep }
		if overtakes || c.hasMaxSizes(t) && slices.ContainsFunc(t.Bakes, lags) {
			if err := c.report(t.BuildID); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *Catalog) report(buildID string) error {
	return c.edit(func() (change, error) {
		t := c.index.builds[buildID]
		if t == nil {
			return change{}, nil
		}
		t = edited(t)
		for _, b := range t.Bakes {
			noteUse(t, b, c.usedHere(b))
		}
		return change{save: []*state.Build{t}}, nil
	})
}

// Warm lists the ids of the builds that can start here with no fetch or bake, the last
// used first.
func (c *Catalog) Warm() []string {
	used := map[string]time.Time{}
	for _, t := range c.all() {
		for _, b := range t.Bakes {
			if at, here := c.Snapshots.LastUsed(b.ID); here && c.Snapshots.IsWhole(b.ID) && !c.outdated(t, b) && at.After(used[t.BuildID]) {
				used[t.BuildID] = at
			}
		}
	}
	return slices.SortedFunc(maps.Keys(used), func(a, b string) int { return used[b].Compare(used[a]) })
}
