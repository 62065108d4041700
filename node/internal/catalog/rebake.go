package catalog

import (
	"context"
	"fmt"

	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/state"
)

// outdated reports that the template's memory was made for another platform, and
// that its recipe can make it anew.
func (c *Catalog) outdated(t *state.Template) bool {
	return !t.FromCheckpoint && vmm.Platform(t.Platform).Mismatch(c.Host.Driver.Platform()) != ""
}

// Refresh bakes every outdated template again, so that creates need not wait.
func (c *Catalog) Refresh(ctx context.Context) {
	all, err := c.DB.Templates()
	if err != nil {
		c.Log.Error("cannot list the templates", "error", err)
	}
	for _, t := range all {
		if !c.outdated(t) || isPrivateBake(t.Name) {
			continue
		}
		if err := c.rebake(ctx, t.Tenant, t.Name); err != nil && ctx.Err() == nil {
			c.Log.Error("cannot bake a template again", "template", t.Name, "error", err)
		}
	}
}

// rebake boots the template's base disk on today's VMM, kernel and guest agent.
func (c *Catalog) rebake(ctx context.Context, tenant, name string) error {
	unlock, err := c.rebaking.Lock(ctx, tenant+"/"+name)
	if err != nil {
		return err
	}
	defer unlock()
	t, s, release, err := c.open(ctx, tenant, name, false)
	if err != nil {
		return err
	}
	defer release()
	if !c.outdated(t) {
		return nil
	}
	old, needs := t.BuildID, s.Platform.Mismatch(c.Host.Driver.Platform())
	c.Log.Info("baking a template again", "template", name, "made_for", needs)
	b, err := c.begin(t)
	if err != nil {
		return err
	}
	defer b.Close()
	if err := b.bakeOn(ctx, s); err != nil {
		return fmt.Errorf("template %s was made for %s, and baking it again failed: %w", name, needs, err)
	}
	return c.publish(t, old)
}
