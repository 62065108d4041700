package templates

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
)

const maxTags = 64 // of one build

var (
	namePattern = regexp.MustCompile(`^[a-z0-9][a-z0-9_-]{0,199}$`)
	tagPattern  = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9._-]{0,127}$`)
)

// splitRef reads NAME or NAME:TAG.
func splitRef(ref string) (name, tag string) {
	name, tag, tagged := strings.Cut(ref, ":")
	if !tagged {
		tag = api.DefaultTag
	}
	return name, tag
}

// parseNames checks what a new build is to be called: NAME or NAME:TAG, and more tags.
func parseNames(ref string, more ...string) (name string, tags []string, err error) {
	name, tag := splitRef(ref)
	if !namePattern.MatchString(name) {
		return "", nil, api.Errorf(api.CodeInvalidRequest, "%.220q cannot name a template; use up to 200 of a-z, 0-9, - and _, starting with a letter or digit", name)
	}
	tags, err = addTags([]string{tag}, more...)
	return name, tags, err
}

// addTags returns the checked union, in order.
func addTags(tags []string, more ...string) ([]string, error) {
	tags = slices.Compact(slices.Sorted(slices.Values(slices.Concat(tags, more))))
	if len(tags) > maxTags {
		return nil, api.Errorf(api.CodeLimitReached, "a build has at most %d tags; remove some with `kiln template untag`", maxTags)
	}
	for _, tag := range tags {
		if !tagPattern.MatchString(tag) {
			return nil, api.Errorf(api.CodeInvalidRequest, "%.140q cannot be a tag; use 1 to 128 letters, digits, _, . and -, starting with neither of the last two", tag)
		}
	}
	return tags, nil
}

// ownTemplates has the verb that bakes each of Kiln's own.
var ownTemplates = map[string]string{
	api.DefaultTemplate: "base", api.InterpreterTemplate: "code-interpreter", api.DesktopTemplate: "desktop", api.DockerTemplate: "docker", "dev": "dev",
}

// find reads a build id, NAME or NAME:TAG. The tenant's own tag wins over a published one.
func (x index) find(tenant, ref string) (*state.Build, error) {
	name, tag := splitRef(ref)
	for _, t := range []*state.Build{x.builds[ref], x.tags[tagKey{tenant, name, tag}], x.tags[tagKey{publisher, name, tag}]} {
		if t != nil && isVisible(t, tenant) {
			return t, nil
		}
	}
	for _, t := range slices.Concat(x.names[state.Subject{Tenant: tenant, Template: name}], x.names[state.Subject{Tenant: publisher, Template: name}]) {
		if isVisible(t, tenant) {
			return nil, api.Errorf(api.CodeTemplateNotFound, "the template %s has no tag %.140q; `kiln template builds %[1]s` lists its builds and their tags", name, tag)
		}
	}
	remedy := "`kiln template ls` lists them, and `kiln template build` makes one"
	if verb := ownTemplates[name]; verb != "" {
		remedy = "bake it with `kiln template " + verb + "`"
	}
	return nil, api.Errorf(api.CodeTemplateNotFound, "there is no template %.200q; %s", ref, remedy)
}

// Get finds a build by its id, NAME or NAME:TAG, among the tenant's own and the published.
func (c *Catalog) Get(tenant, ref string) (*state.Build, error) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	t, err := c.index.find(tenant, ref)
	if err != nil {
		return nil, err
	}
	return c.seenBy(tenant, t), nil
}

// List returns the builds that Get finds by a tag, and with unused the others too. An
// empty name means any.
func (c *Catalog) List(tenant, name string, unused bool) []api.Template {
	c.mu.RLock()
	defer c.mu.RUnlock()
	list := []api.Template{}
	for _, t := range c.index.builds {
		if !isVisible(t, tenant) || name != "" && t.Name != name {
			continue
		}
		if seen := c.seenBy(tenant, t); unused || len(seen.Tags) > 0 {
			list = append(list, seen.Template)
		}
	}
	slices.SortFunc(list, func(a, b api.Template) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), b.CreatedAt.Compare(a.CreatedAt), cmp.Compare(a.BuildID, b.BuildID))
	})
	return list
}

// publish adds a new build, whose BuildID is that of its finished snapshot, and moves its
// tags to it. If it fails, the snapshot is removed and the tags stay where they were.
func (c *Catalog) publish(t *state.Build) error {
	t.Bakes = []state.Bake{c.bakeOf(t, true)}
	if c.Fleet != nil {
		t.Keeper = c.DB.NodeID
	}
	if err := c.edit(func() (change, error) { return c.tagged(edited(t)), nil }); err != nil {
		c.Snapshots.Remove(t.BuildID)
		return err
	}
	t.Sizes, t.Maximum = []api.Size{t.Size}, state.MaximumOf(t.Size, t.Bake().Hardware)
	return nil
}

// tagged is the change that saves t, and takes its tags from the other builds of its name.
// The caller holds c.changing.
func (c *Catalog) tagged(t *state.Build) change {
	taken := func(tag string) bool { return slices.Contains(t.Tags, tag) }
	save := []*state.Build{t}
	for _, other := range c.index.names[subjectOf(t)] {
		if other.BuildID != t.BuildID && slices.ContainsFunc(other.Tags, taken) {
			save = append(save, c.untagged(other, taken))
		}
	}
	return change{save: save, bounded: true}
}

// untagged returns t without some tags. Up to now it was in use, which the collector is told.
func (c *Catalog) untagged(t *state.Build, lost func(string) bool) *state.Build {
	c.Snapshots.Touch(t.Bake().ID)
	next := edited(t)
	next.Tags = slices.DeleteFunc(next.Tags, lost)
	if c.Fleet != nil {
		noteUse(next, t.Bake(), time.Now())
	}
	return next
}

// findOwn is find for a change. The caller holds c.changing.
func (c *Catalog) findOwn(tenant, ref string) (*state.Build, error) {
	t, err := c.index.find(tenant, ref)
	if err == nil && t.Tenant != tenant {
		return nil, isPublished(t.Name)
	}
	return t, err
}

// Tag gives one of the tenant's builds more tags.
func (c *Catalog) Tag(tenant, ref string, tags ...string) (view api.Template, err error) {
	err = c.edit(func() (change, error) {
		t, err := c.findOwn(tenant, ref)
		if err != nil {
			return change{}, err
		}
		next := edited(t)
		next.Tags, err = addTags(t.Tags, tags...)
		if view = c.seenBy(tenant, next).Template; err != nil || slices.Equal(next.Tags, t.Tags) {
			return change{}, err
		}
		return c.tagged(next), nil
	})
	return view, err
}

// Delete removes all builds of a NAME, one build by its id, or the tag in NAME:TAG.
// Sandboxes hold their own links to the files.
func (c *Catalog) Delete(tenant, ref string) error {
	return c.edit(func() (change, error) {
		if builds := c.index.names[state.Subject{Tenant: tenant, Template: ref}]; len(builds) > 0 {
			return change{drop: slices.Clone(builds)}, nil
		}
		t, err := c.findOwn(tenant, ref)
		if err != nil {
			return change{}, err
		}
		if t.BuildID == ref {
			return change{drop: []*state.Build{t}}, nil
		}
		_, tag := splitRef(ref)
		return change{save: []*state.Build{c.untagged(t, func(has string) bool { return has == tag })}}, nil
	})
}
