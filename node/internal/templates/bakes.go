package templates

import (
	"slices"

	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
)

// bakeOf describes the snapshot that build.bake has left in baked.
func (c *Catalog) bakeOf(baked *state.Build, first bool) state.Bake {
	shared, agent := vmm.SharedFiles, agentRevision
	if baked.FromCheckpoint {
		agent = 0
	}
	if first {
		shared = []string{vmm.KernelFile, vmm.InitramfsFile}
	}
	var hardware vmm.Hardware
	if s, err := snapshot.Open(c.Snapshots.Path(baked.BuildID)); err == nil {
		hardware = s.Shape.Hardware
	}
	return state.Bake{
		Hardware: hardware, ID: baked.BuildID, Tenant: baked.Tenant, Size: baked.Size, Kernel: baked.Kernel, Platform: baked.Platform,
		Bytes: snapshots.Size(c.Snapshots.Path(baked.BuildID), shared...), Agent: agent,
	}
}

// addBake gives a build a bake, in place of an outdated one or of the tenant's least
// lately used size.
func (c *Catalog) addBake(buildID string, baked *state.Build) error {
	return c.edit(func() (change, error) {
		t, err := c.index.find(baked.Tenant, buildID)
		if err != nil {
			return change{}, err
		}
		if t = edited(t); t.Sketch == nil {
			t.Sketch = baked.Sketch
		}
		i := c.replacedBake(t, baked)
		if i < 0 {
			i, t.Bakes = len(t.Bakes), append(t.Bakes, state.Bake{})
		}
		added := c.bakeOf(baked, i == 0)
		t.Bakes[i] = added
		t.Kernel, t.Platform = t.Bake().Kernel, t.Bake().Platform

		if added.Size != t.Size {
			others := slices.DeleteFunc(slices.Clone(t.Bakes), func(b state.Bake) bool {
				return b.Tenant != added.Tenant || b.Size == t.Size || b == added || c.Fleet != nil && c.outdated(t, b)
			})
			slices.SortStableFunc(others, func(a, b state.Bake) int { return c.lastUsed(t, b).Compare(c.lastUsed(t, a)) })
			beyond := others[min(len(others), c.MaxSizes-1):]
			t.Bakes = slices.DeleteFunc(t.Bakes, func(b state.Bake) bool { return slices.Contains(beyond, b) })
		}
		return change{save: []*state.Build{t}}, nil
	})
}

// maxPlatforms is for how many platforms a fleet keeps a size of a build, beside its first bake.
const maxPlatforms = 8

// replacedBake returns the index of the bake that baked replaces, or -1. A fleet keeps those
// of other platforms, for its other nodes.
func (c *Catalog) replacedBake(t, baked *state.Build) int {
	alike := func(b state.Bake) bool { return b.Tenant == baked.Tenant && b.Size == baked.Size }
	if c.Fleet == nil {
		return slices.IndexFunc(t.Bakes, alike)
	}
	var others []int
	for i, b := range t.Bakes {
		switch {
		case !alike(b):
		case b.Foreign || !c.outdated(t, b):
			return i
		case i > 0:
			others = append(others, i)
		}
	}
	if len(others) >= maxPlatforms {
		t.Bakes = slices.Delete(t.Bakes, others[0], others[0]+1)
	}
	return -1
}

// dropBakes removes some of a build's bakes, but never its first.
func (c *Catalog) dropBakes(buildID string, which func(state.Bake) bool) error {
	return c.edit(func() (change, error) {
		t := c.index.builds[buildID]
		if t == nil || !slices.ContainsFunc(t.Bakes[1:], which) {
			return change{}, nil
		}
		next := edited(t)
		next.Bakes = slices.DeleteFunc(next.Bakes, func(b state.Bake) bool { return b != t.Bake() && which(b) })
		return change{save: []*state.Build{next}}, nil
	})
}
