package catalog

import (
	"context"
	"errors"

	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

func claimOf(t *state.Template) tenancy.Claim {
	return tenancy.Claim{Tenant: t.Tenant, Size: t.Size, Builds: 1}
}

// admit promises room for a build, in the tenant's quota and on the node.
func (c *Catalog) admit(t *state.Template) error {
	if err := c.Tenants.Admit(claimOf(t)); err != nil {
		return err
	}
	err := c.Gate.Admit(t.Size, 1)
	if err != nil {
		c.Tenants.Release(claimOf(t))
	}
	return err
}

func (c *Catalog) release(t *state.Template) {
	c.Gate.Release(t.Size, 1)
	c.Tenants.Release(claimOf(t))
}

func subjectOf(t *state.Template) state.Subject {
	return state.Subject{Tenant: t.Tenant, Template: t.Name}
}

// stored is what a template counts for. A tenant does not pay for a private bake,
// which it can neither see nor delete.
func (c *Catalog) stored(t *state.Template) int64 {
	if t == nil || isPrivateBake(t.Name) {
		return 0
	}
	return c.Library.Size(t.BuildID, vmm.KernelFile, vmm.InitramfsFile)
}

// put saves t in place of old, which may be nil. The caller holds c.names.
func (c *Catalog) put(t, old *state.Template, bounded bool) error {
	if bounded {
		if err := c.Tenants.AdmitStored(subjectOf(t), c.stored(t)); err != nil {
			return err
		}
	}
	if err := c.DB.PutTemplate(t); err != nil {
		c.Tenants.CountStored(subjectOf(t), c.stored(old))
		return err
	}
	c.count(subjectOf(t), c.stored(t))
	return nil
}

// remove deletes a tenant's own template, if it exists.
func (c *Catalog) remove(tenant, name string) error {
	c.names.Lock()
	t, err := c.DB.Template(tenant, name)
	if t != nil && err == nil {
		if err = c.DB.DeleteTemplate(t); err == nil {
			c.count(subjectOf(t), 0)
		}
	}
	c.names.Unlock()
	if t != nil && err == nil {
		c.Library.Remove(t.BuildID)
	}
	return err
}

func (c *Catalog) count(subject state.Subject, bytes int64) {
	c.Tenants.CountStored(subject, bytes)
	if err := c.DB.Meter(subject, state.Level{StoredBytes: bytes}); err != nil {
		c.Log.Error("cannot meter a template until the next start", "tenant", subject.Tenant, "template", subject.Template, "error", err)
	}
}

// Recount charges the templates to their tenants, at the node's start. It also
// mends a meter that a crash kept from following its template.
func (c *Catalog) Recount() error {
	templates, err := c.DB.Templates()
	usage, usageErr := c.DB.LocalUsage()
	if err := errors.Join(err, usageErr); err != nil {
		return err
	}
	metered := map[state.Subject]int64{}
	for _, span := range usage.Open {
		if span.Template != "" {
			metered[span.Subject] = span.StoredBytes
		}
	}
	for _, t := range templates {
		if subject, bytes := subjectOf(t), c.stored(t); bytes == metered[subject] {
			c.Tenants.CountStored(subject, bytes)
		} else {
			c.count(subject, bytes)
		}
		delete(metered, subjectOf(t))
	}
	for subject := range metered {
		c.count(subject, 0)
	}
	return nil
}

// Purge deletes a tenant's templates, and leaves what the store has of them to the caller.
func (c *Catalog) Purge(_ context.Context, tenant string) error {
	templates, err := c.DB.Templates()
	for _, t := range templates {
		if t.Tenant == tenant && err == nil {
			err = c.remove(tenant, t.Name)
		}
	}
	if err != nil {
		return err
	}
	builds, err := c.DB.StoredBuilds()
	for _, build := range builds {
		if build.Tenant == tenant && err == nil {
			err = c.DB.DeleteStoredBuild(*build)
		}
	}
	return err
}
