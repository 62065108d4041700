package catalog

import (
	"context"
	"slices"
)

// agentRevision must grow when kiln-guest gets a fix that new sandboxes of old templates
// should have. Revision 1 keeps a file until its upload is whole.
const agentRevision = 1

// renewAgents bakes again, one at a time, what this node has of the tagged builds with an
// older guest agent. The old bake serves until the new one is there, and stays if that fails.
func (c *Catalog) renewAgents(ctx context.Context) {
	for _, t := range c.all() {
		for _, b := range t.Bakes {
			if ctx.Err() != nil || b.Agent >= agentRevision || t.FromCheckpoint || len(t.Tags) == 0 || c.outdated(t, b) || c.lacks(b.ID) {
				continue
			}
			if err := c.renew(ctx, choice{t, b}); err != nil && ctx.Err() == nil {
				c.Log.Warn("cannot bake a template again, so its sandboxes get an older guest agent; build it again", "template", t.Name, "tenant", b.Tenant, "error", err)
			}
		}
	}
}

func (c *Catalog) renew(ctx context.Context, old choice) error {
	t := old.view(old.bake.Tenant)
	t.Tenant = old.bake.Tenant
	gone := func() bool {
		c.mu.RLock()
		defer c.mu.RUnlock()
		now := c.index.builds[old.build.BuildID]
		return now == nil || !slices.Contains(now.Bakes, old.bake)
	}
	return c.Fleet.once(ctx, c.claimOn(t.BuildID, t.Tenant, t.Size), gone, func(ctx context.Context) error {
		b, err := c.begin(t)
		if err != nil {
			return err
		}
		return c.bakeAgain(ctx, b)
	})
}
