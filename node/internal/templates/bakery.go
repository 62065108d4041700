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
	"github.com/kilnvm/kiln/node/internal/state"
)

// failureKept is how long a bake's failure waits for a create to hear of it.
const failureKept = 10 * time.Minute

// bakery holds the bakes that creates have asked for. One goes on if its creates leave,
// so a caller with a short timeout gets there in the end.
type bakery struct {
	catalog *Catalog

	mu     sync.Mutex
	jobs   map[jobKey]*job // under way, or failed and not yet heard of; a nil error means to look at the index again
	closed bool
	work   sync.WaitGroup
}

type jobKey struct {
	build, tenant string
	size          api.Size
	fetch         string // the id of a bake that is only to be fetched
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
func (y *bakery) prepare(ctx context.Context, ch choice, until time.Time, noWait bool) error {
	key := jobKey{ch.build.BuildID, ch.bake.Tenant, ch.bake.Size, ch.bake.ID}
	j, err := y.jobFor(key, ch, until)
	if j == nil {
		return err
	}
	ctx, leave := context.WithCancelCause(ctx)
	defer leave(nil)
	heard := func(bool) {}
	if noWait && !j.ended() {
		preparing := api.Errorf(api.CodeTemplatePreparing, "the template %s is being baked for this size, platform or tenant, or fetched; ask again shortly, or let the create wait", ch.build.Name)
		if preparing.RetryAfterSeconds = 1; y.catalog.Fleet != nil {
			return preparing
		}
		// A lone node knows at once whether the bake has room.
		heard = func(bool) { leave(preparing) }
	}
	if err = j.await(ctx, until, heard); ctx.Err() == nil && j.ended() {
		y.forget(key, j)
	}
	return err
}

// jobFor joins a job or starts one. It returns none if that is no longer needed.
func (y *bakery) jobFor(key jobKey, wanted choice, until time.Time) (*job, error) {
	c := y.catalog
	y.mu.Lock()
	defer y.mu.Unlock()
	if y.closed {
		return nil, api.Errorf(api.CodeInterrupted, "the node is stopping")
	}
	if j := y.jobs[key]; j != nil && (j.extend(until) || c.Fleet != nil && !until.After(time.Now())) {
		return j, nil // in a fleet, a create that did not wait has yet to hear of a refusal
	}
	if key.fetch != "" {
		return y.start(key, "fetch the template "+wanted.build.Name, until, func(ctx context.Context, _ *job) error { return c.fetchBake(ctx, wanted) }), nil
	}
	want := Want{Tenant: key.tenant, Template: key.build, Size: wanted.size.Over(key.size), Bays: wanted.bays}
	c.mu.RLock()
	ch, err := c.choose(want)
	c.mu.RUnlock()
	if err != nil || ch.bake.ID != "" || ch.bake.Size != key.size {
		return nil, nil //nolint:nilerr // the caller's next choice finds the same
	}
	// More at once than are kept would only push each other out.
	if others := y.otherSizes(key, ch.build.Size); key.size != ch.build.Size && others >= c.MaxSizes {
		return nil, api.Errorf(api.CodeLimitReached, "%d sizes of the template %s are being baked, which is as many as the node keeps; try again when they are done", others, ch.build.Name)
	}
	t := ch.view(key.tenant)
	t.Tenant, t.Size = key.tenant, key.size
	baked := func() bool {
		_, ok := c.Peek(want)
		return ok
	}
	what := fmt.Sprintf("bake the template %s for this size, platform or tenant", t.Name)
	// A template of release 1 stays one that that can restore, until a create needs more.
	fixed := ch.build.Bake().Hardware.Fixed() && !want.Bays && want.Size == ch.build.Size
	return y.start(key, what, until, func(ctx context.Context, j *job) error { return c.Builder.bakeOnce(ctx, j, t, fixed, baked) }), nil
}

// start is called with the bakery's lock held.
func (y *bakery) start(key jobKey, what string, until time.Time, work func(context.Context, *job) error) *job {
	ctx, cancel := context.WithCancel(context.Background())
	j := newJob(cancel, until)
	y.jobs[key] = j
	y.work.Go(func() {
		defer close(j.done)
		defer cancel()
		err := work(ctx, j)
		if err == nil || ctx.Err() != nil {
			y.forget(key, j)
			return
		}
		y.catalog.Log.Warn("cannot "+what, "tenant", key.tenant, "error", err)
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

// bakeOnce has one node of this platform bake t, which is a build's view with the tenant and size
// that are wanted, unless done. The node takes room for that only if it is the one, and has given
// it back when j ends, since it may be just what a create needs.
func (r *Builder) bakeOnce(ctx context.Context, j *job, t *state.Build, fixed bool, done func() bool) error {
	b, err := r.newBuild(t)
	if err != nil {
		return err
	}
	defer b.close()
	b.fixed = fixed
	return j.withRoom(ctx, b, func() error {
		return r.catalog.Fleet.once(ctx, r.catalog.bakeLockName(t.BuildID, t.Tenant, t.Size), done, func(ctx context.Context) error {
			if err := j.admit(ctx, b, 0); err != nil {
				return err
			}
			return b.bakeAgain(ctx)
		})
	})
}

// bakeAgain runs the recipe of b's template for its tenant and size, on today's VMM, kernel
// and guest agent.
func (b *build) bakeAgain(ctx context.Context) error {
	c := b.catalog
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
func (b *build) bakeOn(ctx context.Context, s *snapshot.Snapshot) error {
	log := func(line string) { b.catalog.Log.Debug("baking", "template", b.template.Name, "step", line) }
	if err := vmm.Link(b.dir, s.Dir, vmm.BaseFile); err != nil {
		return err
	}
	if err := b.writeBootFiles(ctx, log); err != nil {
		return err
	}
	return b.bake(ctx, log)
}

// Refresh drops the bakes that were made for another platform, and makes anew the first
// of each build that has a tag, so that most creates need not wait. In a fleet it drops
// none, and readies only the builds that this node has had. Then it renews old agents.
func (c *Catalog) Refresh(ctx context.Context) {
	defer c.baking.renewAgents(ctx)
	for _, t := range c.all() {
		var err error
		if c.Fleet == nil {
			err = c.dropBakes(t.BuildID, func(b state.Bake) bool { return c.outdated(t, b) })
		}
		stale := slices.ContainsFunc(t.Bakes, func(b state.Bake) bool { return c.outdated(t, b) && !c.needsFetch(b.ID) })
		switch {
		case err != nil || len(t.Tags) == 0:
		case c.Fleet == nil && c.outdated(t, t.Bake()):
			err = c.baking.prepare(ctx, choice{build: t, bake: state.Bake{Tenant: t.Tenant, Size: t.Size}}, time.Time{}, false)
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
