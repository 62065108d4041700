package templates

import (
	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
)

func subjectOf(t *state.Build) state.Subject {
	return state.Subject{Tenant: t.Tenant, Template: t.Name}
}

// quotaBytes is what builds count for. A tenant pays for the first bake of those that
// are never collected. All else is the node's to keep or to drop.
func quotaBytes(builds ...*state.Build) (bytes int64) {
	for _, t := range builds {
		if !isUnused(t) {
			bytes += t.Bake().Bytes
		}
	}
	return bytes
}

// updateQuota has a name count against its tenant's quota as the index now has it.
func (c *Catalog) updateQuota(subject state.Subject) {
	c.Tenants.CountStored(subject, quotaBytes(c.index.names[subject]...))
}

// metered is the part of a name that this node puts in the usage. In a fleet all nodes
// know a build, and just one does.
func (c *Catalog) metered(subject state.Subject) (bytes int64) {
	for _, t := range c.index.names[subject] {
		if t.Keeper == "" || t.Keeper == c.DB.NodeID {
			bytes += quotaBytes(t)
		}
	}
	return bytes
}

// meter brings up to date a name's meter, which stands at was.
func (c *Catalog) meter(subject state.Subject, was int64) {
	bytes := c.metered(subject)
	if bytes == was {
		return
	}
	if err := c.DB.Meter(subject, state.Level{StoredBytes: bytes}); err != nil {
		c.Log.Error("cannot meter a template until the next start", "tenant", subject.Tenant, "template", subject.Template, "error", err)
	}
}

// countTime puts a VM of the build's in the usage, from now until end is called.
func (b *build) countTime(size api.Size) (end func()) {
	c := b.catalog
	span := state.Span{
		Subject: subjectOf(b.template), Labels: b.request.Labels, Start: c.DB.Now().UTC(), Level: state.Level{CPUs: size.CPUs, MemoryBytes: size.MemoryBytes},
	}
	return func() {
		if err := c.DB.EndSpan(span); err != nil {
			c.Log.Error("cannot count a build's time", "tenant", span.Tenant, "template", span.Template, "error", err)
		}
	}
}

// recount charges the templates to their tenants. It also mends a meter that a crash
// kept from following its template.
func (c *Catalog) recount() error {
	usage, err := c.DB.LocalUsage()
	if err != nil {
		return err
	}
	metered := map[state.Subject]int64{}
	for _, span := range usage.Open {
		if span.Template != "" {
			metered[span.Subject] = span.StoredBytes
		}
	}
	for subject := range c.index.names {
		c.updateQuota(subject)
		c.meter(subject, metered[subject])
		delete(metered, subject)
	}
	for subject, was := range metered {
		c.meter(subject, was)
	}
	return nil
}
