package templates

import (
	"context"
	"slices"
	"time"
)

// agentRevision must grow when kiln-guest gets a fix that new sandboxes of old templates
// should have. Revision 1 keeps a file until its upload is whole, 2 follows the
// host's clock, 3 has one working folder and the image's /run, and 4 grows and takes volumes.
const agentRevision = 4

// renewAgents bakes again, one at a time, what this node has of the tagged builds with an
// older guest agent. The old bake serves until the new one is there, and stays if that fails.
func (y *bakery) renewAgents(ctx context.Context) {
	c := y.catalog
	for _, t := range c.all() {
		for _, b := range t.Bakes {
			if ctx.Err() != nil || b.Agent >= agentRevision || t.FromCheckpoint || len(t.Tags) == 0 || c.outdated(t, b) || c.needsFetch(b.ID) {
				continue
			}
			y.awaitRenewal(ctx, choice{build: t, bake: b})
		}
	}
}

// awaitRenewal runs renew as a job, which logs its failure and ends with its build or tenant.
func (y *bakery) awaitRenewal(ctx context.Context, old choice) {
	key := jobKey{build: old.build.BuildID, tenant: old.bake.Tenant, size: old.bake.Size}
	y.mu.Lock()
	if y.closed || y.jobs[key] != nil {
		y.mu.Unlock()
		return
	}
	j := y.start(key, "renew the guest agent of the template "+old.build.Name, time.Time{}, func(ctx context.Context, j *job) error { return y.renew(ctx, j, old) })
	y.mu.Unlock()
	defer context.AfterFunc(ctx, j.cancel)()
	<-j.done
	y.forget(key, j)
}

func (y *bakery) renew(ctx context.Context, j *job, old choice) error {
	c, t := y.catalog, old.view(old.bake.Tenant)
	t.Tenant = old.bake.Tenant
	gone := func() bool {
		c.mu.RLock()
		defer c.mu.RUnlock()
		now := c.index.builds[old.build.BuildID]
		return now == nil || !slices.Contains(now.Bakes, old.bake)
	}
	// An upgrade alone must leave nothing that the release before it cannot restore.
	return c.Builder.bakeOnce(ctx, j, t, old.bake.Hardware.Fixed(), gone)
}
