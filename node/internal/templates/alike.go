package templates

import (
	"cmp"
	"context"
	"math/bits"
	"path/filepath"
	"slices"

	"github.com/kilnvm/kiln/internal/blocksum"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/state"
)

const (
	maxAlike = 3
	// minOverlap passes over disks that have no more in common than any two file systems.
	minOverlap = 2
)

// alike returns bakes whose base disks have the most blocks in common with t's, the best first. They
// are all of t.Tenant and of different builds, which may include t. keep says which will do. The
// caller must not hold c.mu.
func (c *Catalog) alike(t *state.Build, keep func(bakeID string) bool) (ids []string) {
	type candidate struct {
		*state.Build
		overlap uint64
	}
	var candidates []candidate
	for _, other := range c.all() {
		if other.Tenant != t.Tenant {
			continue
		}
		if overlap := sketch(t.Sketch).overlap(other.Sketch); bits.OnesCount64(overlap) >= minOverlap {
			candidates = append(candidates, candidate{other, overlap})
		}
	}
	// Each is chosen for what it adds to those before it. A small layer does not show in a sketch,
	// and the newest build is the likeliest to have it.
	var covered uint64
	better := func(a, b candidate) int {
		return cmp.Or(cmp.Compare(bits.OnesCount64(b.overlap&^covered), bits.OnesCount64(a.overlap&^covered)),
			cmp.Compare(bits.OnesCount64(b.overlap), bits.OnesCount64(a.overlap)), b.CreatedAt.Compare(a.CreatedAt), cmp.Compare(a.BuildID, b.BuildID))
	}
	for slices.SortFunc(candidates, better); len(candidates) > 0 && len(ids) < maxAlike; {
		best := candidates[0]
		candidates = candidates[1:]
		if best.overlap&^covered == 0 && bits.OnesCount64(best.overlap) < sketchSize/2 {
			break
		}
		if i := slices.IndexFunc(best.Bakes, func(b state.Bake) bool { return b.Tenant == t.Tenant && keep(b.ID) }); i >= 0 {
			ids, covered = append(ids, best.Bakes[i].ID), covered|best.overlap
			slices.SortFunc(candidates, better)
		}
	}
	return ids
}

// baseOf is where a bake's base disk is, if it is here.
func (c *Catalog) baseOf(bakeID string) string {
	return filepath.Join(c.Snapshots.Path(bakeID), vmm.BaseFile)
}

// addSums gives a finished bake its checksums, and its build a sketch if that has none. A failure
// does not stop the build, which then only shares less.
func (c *Catalog) addSums(ctx context.Context, baked *state.Build, like string) {
	err := c.Snapshots.Sum(ctx, baked.BuildID, like)
	if err == nil && baked.Sketch == nil {
		var sums []uint32
		sums, err = blocksum.Read(c.baseOf(baked.BuildID))
		baked.Sketch = sketchOf(sums)
	}
	if err != nil && ctx.Err() == nil {
		c.Log.Warn("cannot make a template's checksums", "template", baked.Name, "error", err)
	}
}
