package templates

import (
	"maps"
	"slices"
	"time"
)

// Warm lists the ids of the builds that can start here with no fetch or bake, the last
// used first.
func (c *Catalog) Warm() []string {
	used := map[string]time.Time{}
	for _, t := range c.all() {
		for _, b := range t.Bakes {
			if at, here := c.Snapshots.LastUsed(b.ID); here && !c.outdated(t, b) && at.After(used[t.BuildID]) {
				used[t.BuildID] = at
			}
		}
	}
	return slices.SortedFunc(maps.Keys(used), func(a, b string) int { return used[b].Compare(used[a]) })
}
