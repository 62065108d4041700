package e2b

import (
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/api"
)

func (s *Server) templateRoutes() {
	s.handle("GET /templates", http.StatusOK, func(c *call) (any, error) {
		all, err := allTemplates(c)
		shown := []object{}
		for _, builds := range all {
			shown = append(shown, showTemplate(builds))
		}
		return shown, err
	})
	s.handle("GET /v2/templates", http.StatusOK, func(c *call) (any, error) {
		all, err := allTemplates(c)
		if err != nil {
			return nil, err
		}
		return page(c, maxPage, all, false, func(builds []api.Template) string { return builds[0].Name }, showTemplate)
	})
	describe := withBuilds(func(_ *call, builds []api.Template) (any, error) { return showTemplate(builds), nil })
	s.handle("GET /templates/{id}", http.StatusOK, describe)
	s.handle("GET /v2/templates/{id}", http.StatusOK, describe)
	// One pattern, since /templates/aliases/tags fits two.
	s.handle("GET /templates/{id}/{part}", http.StatusOK, func(c *call) (any, error) {
		switch part := c.PathValue("part"); {
		case c.id() == "aliases":
			c.SetPathValue("id", part)
			return describe(c)
		case part == "tags":
			return withBuilds(listTags)(c)
		case part == "builds":
			return withBuilds(listBuilds)(c)
		}
		return nil, unsupported("this part of a template", "docs/e2b.md lists what it does")
	})
	s.handle("DELETE /templates/{id}", http.StatusNoContent, deleteTemplate)
	s.handle("PATCH /v2/templates/{id}", http.StatusOK, func(*call) (any, error) {
		return nil, unsupported("publishing by a tenant", "an operator builds the template with `kiln template build --publish`")
	})
	s.handle("POST /templates/tags", http.StatusCreated, withBody(assignTags))
	s.handle("DELETE /templates/tags", http.StatusNoContent, withBody(removeTags))
	s.handle("POST /sandboxes/{id}/snapshots", http.StatusCreated, withBody(createSnapshot))
	s.handle("GET /snapshots", http.StatusOK, listSnapshots)
}

// allTemplates returns the builds of each name, newest first. Snapshots are not among them.
func allTemplates(c *call) (all [][]api.Template, _ error) {
	builds, err := c.v1.ListTemplates(c.ctx)
	for _, b := range builds {
		if b.FromCheckpoint {
			continue
		}
		if len(all) == 0 || all[len(all)-1][0].Name != b.Name {
			all = append(all, nil)
		}
		all[len(all)-1] = append(all[len(all)-1], b)
	}
	return all, err
}

// withBuilds finds a template's builds that have a tag, newest first.
func withBuilds(do func(*call, []api.Template) (any, error)) func(*call) (any, error) {
	return func(c *call) (any, error) {
		name, tag := splitRef(toRef(c.id()))
		builds, err := c.v1.ListBuilds(c.ctx, name)
		if err != nil {
			return nil, err
		}
		builds = slices.DeleteFunc(builds, func(b api.Template) bool {
			return b.Name != name || len(b.Tags) == 0 || tag != "" && !slices.Contains(b.Tags, tag)
		})
		if len(builds) == 0 {
			return nil, api.Errorf(api.CodeTemplateNotFound, "there is no template %.200q", c.id())
		}
		return do(c, builds)
	}
}

func showBuild(b api.Template) object {
	return object{
		"buildID": buildUUID(b), "status": "ready", "tags": shownTags(b.Tags), "envdVersion": envdVersion,
		"createdAt": b.CreatedAt, "updatedAt": b.CreatedAt, "finishedAt": b.CreatedAt,
		"cpuCount": b.CPUs, "memoryMB": b.MemoryBytes >> 20, "diskSizeMB": b.DiskBytes >> 20, "maxCpuCount": b.MaxCPUs, "maxMemoryMB": b.MaxMemoryBytes >> 20,
	}
}

func showTemplate(builds []api.Template) object {
	current := slices.IndexFunc(builds, func(b api.Template) bool { return slices.Contains(b.Tags, api.DefaultTag) })
	b := builds[max(current, 0)]
	shown := showBuild(b)
	maps.Copy(shown, object{
		"templateID": b.Name, "names": []string{b.Name}, "aliases": []string{b.Name}, "public": b.Published, "isDefault": b.Published,
		"createdAt": builds[len(builds)-1].CreatedAt, "updatedAt": builds[0].CreatedAt, "buildStatus": "ready", "buildCount": len(builds),
		"createdBy": nil, "lastSpawnedAt": nil, "spawnCount": 0, // which the node does not keep
	})
	if current >= 0 {
		shown["defaultBuild"] = showBuild(b)
	}
	return shown
}

func listBuilds(c *call, builds []api.Template) (any, error) {
	wants := func(parameter string, has ...string) bool {
		text := c.URL.Query().Get(parameter)
		return text == "" || slices.ContainsFunc(strings.Split(text, ","), func(word string) bool { return slices.Contains(has, word) })
	}
	builds = slices.DeleteFunc(builds, func(b api.Template) bool { return !wants("statuses", "ready") || !wants("tags", shownTags(b.Tags)...) })
	return page(c, maxPage, builds, true, func(b api.Template) string { return timeKey(b.CreatedAt, b.BuildID) }, showBuild)
}

func listTags(_ *call, builds []api.Template) (any, error) {
	shown := []object{}
	for _, b := range builds {
		for _, tag := range shownTags(b.Tags) {
			shown = append(shown, object{"tag": tag, "buildID": buildUUID(b), "createdAt": b.CreatedAt})
		}
	}
	return shown, nil
}

// deleteTemplate deletes all builds of a name, but only one for a tag other than the default.
func deleteTemplate(c *call) (any, error) {
	ref := toRef(c.id())
	name, tag := splitRef(ref)
	if tag != "" && tag != api.DefaultTag {
		t, err := c.v1.GetTemplate(c.ctx, ref)
		if err != nil {
			return nil, err
		}
		name = t.BuildID
	}
	return nil, c.v1.DeleteTemplate(c.ctx, name)
}

type tagAssignment struct {
	Target string
	Tags   []string
}

func assignTags(c *call, asked tagAssignment) (any, error) {
	t, err := c.v1.GetTemplate(c.ctx, toRef(asked.Target))
	if err != nil {
		return nil, err
	}
	tags, err := toTags(t.Name, asked.Tags)
	if err != nil {
		return nil, err
	}
	for _, tag := range tags {
		if _, err := c.v1.TagTemplate(c.ctx, t.BuildID, tag); err != nil {
			return nil, err
		}
	}
	return object{"buildID": buildUUID(*t), "tags": shownTags(tags)}, nil
}

// toTags reads each as TAG or NAME:TAG.
func toTags(name string, asked []string) (tags []string, _ error) {
	for _, text := range asked {
		tag := toTag(strings.TrimPrefix(text, name+":"))
		if tag == "" || strings.Contains(tag, ":") || uuidPattern.MatchString(tag) {
			return nil, invalid("%.140q cannot be a tag of %s; use letters, digits, _, . and -, and no UUID", text, name)
		}
		tags = append(tags, tag)
	}
	return tags, nil
}

type tagRemoval struct {
	Name string
	Tags []string
}

func removeTags(c *call, asked tagRemoval) (any, error) {
	name, _ := splitRef(toRef(asked.Name))
	tags, err := toTags(name, asked.Tags)
	if err != nil {
		return nil, err
	}
	if slices.Contains(tags, api.DefaultTag) {
		return nil, invalid("the tag %s cannot be removed; give it to another build, or delete the template", defaultTag)
	}
	for _, tag := range tags {
		if err := c.v1.UntagTemplate(c.ctx, name, tag); err != nil {
			return nil, err
		}
	}
	return nil, nil
}
