package templates

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
)

// failureKept is how long a bake's failure waits for a create to hear of it.
const failureKept = 10 * time.Minute

// bakery holds the bakes that creates have asked for. One goes on if its creates leave,
// so a caller with a short timeout gets there in the end.
type bakery struct {
	mu     sync.Mutex
	jobs   map[jobKey]*job // under way, or failed and not yet heard of
	closed bool
	work   sync.WaitGroup
}

type jobKey struct {
	build, tenant string
	size          api.Size
	fetch         string // the id of a bake that is only to be fetched
}

type job struct {
	cancel context.CancelFunc
	done   chan struct{}
	err    error // nil means to look at the index again
}

func (j *job) ended() bool {
	select {
	case <-j.done:
		return true
	default:
		return false
	}
}

func (y *bakery) cancel(which func(jobKey) bool) {
	y.mu.Lock()
	defer y.mu.Unlock()
	for key, j := range y.jobs {
		if which(key) {
			j.cancel()
		}
	}
}

func (y *bakery) forget(key jobKey, j *job) {
	y.mu.Lock()
	defer y.mu.Unlock()
	if y.jobs[key] == j {
		delete(y.jobs, key)
	}
}

// Close ends the bakes that are under way, and waits until nothing is left of them.
func (c *Catalog) Close() {
	c.baking.mu.Lock()
	c.baking.closed = true
	c.baking.mu.Unlock()
	c.baking.cancel(func(jobKey) bool { return true })
	c.baking.work.Wait()
}

// prepare has a missing bake made or fetched, once for all who ask. Nil means to choose again.
func (c *Catalog) prepare(ctx context.Context, ch choice, noWait bool) error {
	key := jobKey{ch.build.BuildID, ch.bake.Tenant, ch.bake.Size, ch.bake.ID}
	j, err := c.jobFor(key, ch)
	if j == nil {
		return err
	}
	if noWait && !j.ended() {
		preparing := api.Errorf(api.CodeTemplatePreparing, "the template %s is being baked for this size, platform or tenant, or fetched; ask again shortly, or let the create wait", ch.build.Name)
		preparing.RetryAfterSeconds = 1
		return preparing
	}
	select {
	case <-j.done:
		c.baking.forget(key, j)
		return j.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// jobFor joins a job or starts one. It returns none if that is no longer needed.
func (c *Catalog) jobFor(key jobKey, wanted choice) (*job, error) {
	y := &c.baking
	y.mu.Lock()
	defer y.mu.Unlock()
	if y.closed {
		return nil, api.Errorf(api.CodeInterrupted, "the node is stopping")
	}
	if j := y.jobs[key]; j != nil {
		return j, nil
	}
	if key.fetch != "" {
		return c.startJob(key, "fetch the template "+wanted.build.Name, func(ctx context.Context) error { return c.fetchBake(ctx, wanted) }), nil
	}
	want := Want{Tenant: key.tenant, Template: key.build, Size: key.size}
	c.mu.RLock()
	ch, err := c.choose(want)
	c.mu.RUnlock()
	if err != nil || ch.bake.ID != "" {
		return nil, nil //nolint:nilerr // the caller's next choice finds the same
	}
	// More at once than are kept would only push each other out.
	if others := y.otherSizes(key, ch.build.Size); key.size != ch.build.Size && others >= c.MaxSizes {
		return nil, api.Errorf(api.CodeLimitReached, "%d sizes of the template %s are being baked, which is as many as the node keeps; try again when they are done", others, ch.build.Name)
	}
	t := ch.view(key.tenant)
	t.Tenant = key.tenant
	what := fmt.Sprintf("bake the template %s for this size, platform or tenant", t.Name)
	if c.Fleet != nil {
		baked := func() bool {
			_, ok := c.Peek(want)
			return ok
		}
		return c.startJob(key, what, func(ctx context.Context) error { return c.bakeOnce(ctx, t, baked) }), nil
	}
	b, err := c.begin(t)
	if err != nil {
		return nil, err
	}
	return c.startJob(key, what, func(ctx context.Context) error { return c.bakeAgain(ctx, b) }), nil
}

// startJob is called with the bakery's lock held.
func (c *Catalog) startJob(key jobKey, what string, work func(context.Context) error) *job {
	y := &c.baking
	ctx, cancel := context.WithCancel(context.Background())
	j := &job{cancel: cancel, done: make(chan struct{})}
	y.jobs[key] = j
	y.work.Go(func() {
		defer close(j.done)
		defer cancel()
		err := work(ctx)
		if err == nil || ctx.Err() != nil {
			y.forget(key, j)
			return
		}
		c.Log.Warn("cannot "+what, "tenant", key.tenant, "error", err)
		j.err = problem.From(fmt.Errorf("%s: %w", what, err), api.CodeBuildFailed)
		time.AfterFunc(failureKept, func() { y.forget(key, j) })
	})
	return j
}

// otherSizes counts the running jobs of key's build and tenant, but for the size own.
func (y *bakery) otherSizes(key jobKey, own api.Size) (count int) {
	for other, j := range y.jobs {
		if other.build == key.build && other.tenant == key.tenant && other.size != own && other.fetch == "" && !j.ended() {
			count++
		}
	}
	return count
}

// bakeAgain runs the recipe of b's build for b's tenant and size, on today's VMM, kernel
// and guest agent. It closes b, since the room that b took may be just what a create needs.
func (c *Catalog) bakeAgain(ctx context.Context, b *Build) error {
	defer b.Close()
	t, buildID := b.template, b.template.BuildID
	return b.withLimits(ctx, func(ctx context.Context) error {
		first, s, release, err := c.openBase(ctx, t.Tenant, buildID)
		if err != nil {
			return err
		}
		defer release()
		c.Log.Info("baking a template again", "template", t.Name, "build", buildID, "tenant", t.Tenant, "cpus", t.CPUs, "memory_bytes", t.MemoryBytes, "disk_bytes", t.DiskBytes)
		if err := b.bakeOn(ctx, s); err != nil {
			return err
		}
		if err = c.storeAndAdd(ctx, t, first.Bake().ID, func(t *state.Build) error { return c.addBake(buildID, t) }); err != nil {
			c.Snapshots.Remove(t.BuildID)
		}
		return err
	})
}

// bakeOn bakes from the base disk of s, which no guest can have written to.
func (b *Build) bakeOn(ctx context.Context, s *snapshot.Snapshot) error {
	log := func(line string) { b.catalog.Log.Debug("baking", "template", b.template.Name, "step", line) }
	if err := vmm.Link(b.dir, s.Dir, vmm.BaseFile); err != nil {
		return err
	}
	if err := b.writeBootFiles(ctx, log); err != nil {
		return err
	}
	return b.bake(ctx, log)
}

// bakeOf describes the snapshot that Build.bake has left in baked.
func (c *Catalog) bakeOf(baked *state.Build, first bool) state.Bake {
	shared, agent := vmm.SharedFiles, agentRevision
	if baked.FromCheckpoint {
		agent = 0
	}
	if first {
		shared = []string{vmm.KernelFile, vmm.InitramfsFile}
	}
	return state.Bake{
		ID: baked.BuildID, Tenant: baked.Tenant, Size: baked.Size, Kernel: baked.Kernel, Platform: baked.Platform,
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
		t = edited(t)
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

// Refresh drops the bakes that were made for another platform, and makes anew the first
// of each build that has a tag, so that most creates need not wait. In a fleet it drops
// none, and readies only the builds that this node has had. Then it renews old agents.
func (c *Catalog) Refresh(ctx context.Context) {
	defer c.renewAgents(ctx)
	for _, t := range c.all() {
		var err error
		if c.Fleet == nil {
			err = c.dropBakes(t.BuildID, func(b state.Bake) bool { return c.outdated(t, b) })
		}
		stale := slices.ContainsFunc(t.Bakes, func(b state.Bake) bool { return c.outdated(t, b) && !c.needsFetch(b.ID) })
		switch {
		case err != nil || len(t.Tags) == 0:
		case c.Fleet == nil && c.outdated(t, t.Bake()):
			err = c.prepare(ctx, choice{t, state.Bake{Tenant: t.Tenant, Size: t.Size}}, false)
		case c.Fleet != nil && stale:
			_, err = c.Prefetch(ctx, Want{Tenant: t.Tenant, Template: t.BuildID})
		}
		if ctx.Err() != nil {
			return
		}
		if err != nil {
			c.Log.Error("cannot bake a template again", "template", t.Name, "error", err)
		}
	}
}
