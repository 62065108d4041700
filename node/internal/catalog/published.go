package catalog

import (
	"context"
	"fmt"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/state"
)

// publisher owns every published template, so no two can have one name.
const publisher = state.DefaultTenant

// find returns the tenant's own template, or else the published one.
func (c *Catalog) find(tenant, name string) (*state.Template, error) {
	t, err := c.DB.Template(tenant, name)
	if err != nil || t != nil {
		return t, err
	}
	if t, err = c.DB.Template(publisher, name); err != nil || t != nil && t.Published {
		return t, err
	}
	return nil, notFound(name)
}

// seenBy leaves out the secrets of another tenant's template.
func seenBy(tenant string, t *state.Template) *state.Template {
	if t.Tenant != tenant {
		t.Secrets = nil
	}
	return t
}

// CheckChange refuses a build or a deletion that would change what all tenants
// see, unless it is an operator's.
func (c *Catalog) CheckChange(tenant string, operator bool, name string, publish bool) error {
	switch {
	case publish && !operator:
		return api.Errorf(api.CodeForbidden, "only an operator can publish a template")
	case publish && tenant != publisher:
		return api.Errorf(api.CodeInvalidRequest, "published templates belong to the tenant %s; do not act as %s to publish one", publisher, tenant)
	case operator:
		return nil
	}
	t, err := c.DB.Template(tenant, name)
	if t != nil && t.Published {
		return isPublished(name)
	}
	return err
}

func isPublished(name string) error {
	return api.Errorf(api.CodeForbidden, "the template %s is published, so only an operator can change it, as the tenant %s", name, publisher)
}

// isPersonal reports that commands ran in the template's bake, or that it has
// secrets. Its memory and disk may then hold its owner's CA and placeholders, and
// whatever was fetched with them, so no other tenant may start from its snapshot.
func isPersonal(t *state.Template) bool {
	return t.Start != "" || t.Ready != "" || len(t.Secrets) > 0
}

// A private bake is a tenant's own snapshot of a published template. It is kept as
// a template named NAME@BUILD, which no request can name.
const bakeSeparator = "@"

func isPrivateBake(name string) bool { return strings.Contains(name, bakeSeparator) }

func privateName(source *state.Template) string { return source.Name + bakeSeparator + source.BuildID }

// openPrivate is Open for a personal template of another tenant's, whose snapshot is s.
func (c *Catalog) openPrivate(ctx context.Context, tenant string, source *state.Template, s *snapshot.Snapshot, memory bool) (*state.Template, *snapshot.Snapshot, func(), error) {
	if err := c.bakePrivate(ctx, tenant, source, s); err != nil {
		return nil, nil, nil, err
	}
	t, s, release, err := c.open(ctx, tenant, privateName(source), memory)
	if api.CodeOf(err) == api.CodeTemplateNotFound {
		return c.Open(ctx, tenant, source.Name, memory) // the source has just been replaced
	}
	if err == nil {
		t.Name = source.Name
	}
	return t, s, release, err
}

func (c *Catalog) bakePrivate(ctx context.Context, tenant string, source *state.Template, s *snapshot.Snapshot) error {
	name := privateName(source)
	unlock, err := c.rebaking.Lock(ctx, tenant+"/"+name)
	if err != nil {
		return err
	}
	defer unlock()
	if t, err := c.DB.Template(tenant, name); err != nil || t != nil && !c.outdated(t) {
		return err
	}
	// Only the image and the recipe pass, field by field, so that nothing else can.
	t := &state.Template{
		Template: api.Template{Name: name, Image: source.Image, ImageDigest: source.ImageDigest, Start: source.Start, Ready: source.Ready, Size: source.Size},
		Tenant:   tenant, Env: source.Env, User: source.User, Workdir: source.Workdir, ReadyTimeoutSeconds: source.ReadyTimeoutSeconds,
	}
	b, err := c.begin(t)
	if err != nil {
		return err
	}
	defer b.Close()
	c.Log.Info("baking a published template for a tenant", "template", source.Name, "tenant", tenant)
	if err := b.bakeOn(ctx, s); err != nil {
		return fmt.Errorf("bake the published template %s for this tenant: %w", source.Name, err)
	}
	return c.publish(t, "")
}

// bakeOn bakes from the base disk of s, which no guest can have written to.
func (b *Build) bakeOn(ctx context.Context, s *snapshot.Snapshot) error {
	log := func(line string) { b.catalog.Log.Debug("baking", "template", b.template.Name, "step", line) }
	if err := vmm.Link(b.dir, s.Dir, vmm.BaseFile); err != nil {
		return err
	}
	if err := b.furnish(ctx, log); err != nil {
		return err
	}
	return b.bake(ctx, log)
}

// dropStaleBakes removes the private bakes of builds that are no longer published.
func (c *Catalog) dropStaleBakes() error {
	all, err := c.DB.Templates()
	current := map[string]bool{}
	for _, t := range all {
		if t.Published {
			current[privateName(t)] = true
		}
	}
	for _, t := range all {
		if isPrivateBake(t.Name) && !current[t.Name] && err == nil {
			err = c.remove(t.Tenant, t.Name)
		}
	}
	return err
}
