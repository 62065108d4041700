package templates

import (
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
)

// publisher owns every published build, so no two can have one name and tag.
const publisher = state.DefaultTenant

func isVisible(t *state.Build, tenant string) bool { return t.Tenant == tenant || t.Published }

// bakesPerTenant reports that commands run in the build's bakes, or that it has secrets.
// A bake's memory and disk may then hold its tenant's CA and placeholders, and whatever
// was fetched with them, so no other tenant may start from it, unless the operator knows better.
func bakesPerTenant(t *state.Build) bool {
	return (t.Start != "" || t.Ready != "" || t.Init) && !t.SharedBake || len(t.Secrets) > 0
}

func checkSharedBake(r api.BuildRequest) error {
	if r.SharedBake && (!r.Publish || len(r.Secrets) > 0) {
		return api.Errorf(api.CodeInvalidRequest, "only a template that is published, and has no secrets, can share its bake")
	}
	return nil
}

// mayUse reports whether a tenant's sandboxes may start from one of t's bakes.
func mayUse(tenant string, t *state.Build, b state.Bake) bool {
	return b.Tenant == tenant || b.Tenant == t.Tenant && !bakesPerTenant(t)
}

// seenBy returns a copy of t with only the bakes that a tenant may use. Of another's
// build it leaves out the secrets, and the tags that the tenant's own hide. The caller
// holds c.mu or c.changing.
func (c *Catalog) seenBy(tenant string, t *state.Build) *state.Build {
	seen := *t
	seen.Bakes, seen.Sizes = nil, nil
	for _, b := range t.Bakes {
		if !mayUse(tenant, t, b) {
			continue
		}
		seen.Bakes = append(seen.Bakes, b)
		if !c.outdated(t, b) && !slices.Contains(seen.Sizes, b.Size) {
			seen.Sizes = append(seen.Sizes, b.Size)
		}
	}
	if seen.Maximum = state.MaximumOf(t.Size, t.Bake().Hardware); t.Tenant != tenant {
		seen.Secrets = nil
		seen.Tags = slices.DeleteFunc(slices.Clone(t.Tags), func(tag string) bool { return c.index.tags[tagKey{tenant, t.Name, tag}] != nil })
	}
	return &seen
}

// CheckChange refuses a build, a tag or a deletion that would change what all tenants
// see, unless it is an operator's.
func (c *Catalog) CheckChange(tenant string, operator bool, ref string, publish bool) error {
	switch {
	case publish && !operator:
		return api.Errorf(api.CodeForbidden, "only an operator can publish a template")
	case publish && tenant != publisher:
		return api.Errorf(api.CodeInvalidRequest, "published templates belong to the tenant %s; do not act as %s to publish one", publisher, tenant)
	case operator:
		return nil
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	name, _ := splitRef(ref)
	builds := c.index.names[state.Subject{Tenant: tenant, Template: name}]
	if t := c.index.builds[ref]; t != nil && t.Tenant == tenant {
		builds = slices.Concat(builds, c.index.names[subjectOf(t)])
	}
	for _, t := range builds {
		if t.Published {
			return isPublished(t.Name)
		}
	}
	return nil
}

func isPublished(name string) error {
	return api.Errorf(api.CodeForbidden, "the template %s is published, so only an operator can change it, as the tenant %s", name, publisher)
}
