package e2b

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/google/uuid"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/fleet"
)

// An SDK builds in four steps: it announces the build, uploads the files of each COPY,
// sends the steps, and polls. All go to one node, chosen by the template's name.
func (s *Server) buildRoutes() {
	s.handle("POST /v3/templates", http.StatusAccepted, s.createBuild)
	s.handle("GET /templates/{id}/files/{hash}", http.StatusCreated, s.asBuilder(s.offerUpload))
	s.handle("PUT /templates/{id}/files/{hash}", http.StatusOK, func(c *call) (any, error) {
		return s.onTemplateNode(c, c.id(), func() (any, error) { return nil, s.receive(c) })
	})
	s.handle("POST /v2/templates/{id}/builds/{build}", http.StatusAccepted, s.asBuilder(s.startBuild))
	s.handle("GET /templates/{id}/builds/{build}/status", http.StatusOK, s.asBuilder(s.buildStatus))
}

// onTemplateNode calls here on the template's node, and has any other pass the request on.
func (s *Server) onTemplateNode(c *call, template string, here func() (any, error)) (value any, err error) {
	if s.fleet == nil || fleet.Forwarded(c.ctx) {
		return here()
	}
	status := c.status
	c.status = 0
	failure := s.forwarder.ToNode(c.w, c.Request, s.fleet.Home(template), func() error {
		c.status = status
		value, err = here()
		return nil
	})
	return value, cmp.Or(failure, err)
}

// builder returns the tenant of a caller who may build.
func (c *call) builder() (string, error) {
	n, err := c.v1.Node(c.ctx)
	if err != nil {
		return "", err
	}
	if n.Scope == api.ScopeReadOnly {
		return "", api.Errorf(api.CodeForbidden, "this needs a key with the scope %s, and this key's is %s", api.ScopeTenant, n.Scope)
	}
	return n.Tenant, nil
}

func (s *Server) asBuilder(do func(c *call, tenant string) (any, error)) func(*call) (any, error) {
	return func(c *call) (any, error) {
		tenant, err := c.builder()
		if err != nil {
			return nil, err
		}
		return s.onTemplateNode(c, c.id(), func() (any, error) { return do(c, tenant) })
	}
}

func (s *Server) createBuild(c *call) (any, error) {
	tenant, err := c.builder()
	if err != nil {
		return nil, err
	}
	asked, err := decode[struct {
		Name, Alias, TeamID     string
		Tags                    []string
		CPUCount                int
		MemoryMB, MinFreeDiskMB int64
	}](c)
	if err != nil {
		return nil, err
	}
	name, tag := splitRef(toRef(cmp.Or(asked.Name, asked.Alias)))
	if name == "" {
		return nil, invalid("a template needs a name")
	}
	if tag != "" || len(asked.Tags) == 0 {
		asked.Tags = slices.Insert(asked.Tags, 0, cmp.Or(tag, defaultTag))
	}
	tags, err := toTags(name, asked.Tags)
	if err != nil {
		return nil, err
	}
	id := uuid.NewString()
	request := api.BuildRequest{Name: name + ":" + id, Tags: tags}
	if request.Size, err = toSize(asked.CPUCount, asked.MemoryMB); err != nil {
		return nil, err
	}
	if asked.MinFreeDiskMB > s.DefaultDisk>>20 {
		request.DiskBytes = min(asked.MinFreeDiskMB, 1<<30) << 20
	}
	return s.onTemplateNode(c, name, func() (any, error) {
		shown := object{"templateID": name, "buildID": id, "public": false, "names": []string{name}, "aliases": []string{name}, "tags": shownTags(tags)}
		return shown, s.builds.add(id, &build{tenant: tenant, request: request})
	})
}

func (s *Server) startBuild(c *call, tenant string) (any, error) {
	asked, err := decode[recipe](c)
	if err != nil {
		return nil, err
	}
	b := s.builds.find(tenant, c.PathValue("build"))
	if b == nil {
		return nil, errNoBuild
	}
	request := b.request
	script, err := asked.translate(c, &request)
	if err != nil {
		return nil, err
	}
	files, err := s.uploads.open(tenant, script.hashes)
	if err != nil {
		return nil, err
	}
	return nil, s.builds.run(b, script, func() error {
		archive, w := io.Pipe()
		defer archive.Close()
		go func() { w.CloseWithError(writeContext(w, files)) }()
		built, err := c.v1.BuildTemplate(s.Stopping, request, archive, b.log)
		if err == nil {
			s.dropOldIDs(s.Stopping, c.v1, request.Name, built.BuildID)
		}
		return err
	})
}

// dropOldIDs leaves a build one id, and none if it has no other tag. Or else the ids would
// keep every build from being collected.
func (s *Server) dropOldIDs(ctx context.Context, v1 *api.Client, ref, newest string) {
	name, id := splitRef(ref)
	builds, err := v1.ListBuilds(ctx, name)
	for _, b := range builds {
		for _, tag := range b.Tags {
			if tag != id && uuidPattern.MatchString(tag) && (b.BuildID == newest || len(shownTags(b.Tags)) == 0) {
				err = cmp.Or(err, v1.UntagTemplate(ctx, name, tag))
			}
		}
	}
	if err != nil {
		s.Log.Warn("cannot untag a template's earlier builds", "template", name, "error", err)
	}
}

var errNoBuild = api.Errorf(api.CodeTemplateNotFound, "there is no such build, or the node that had it has restarted or left; build again")

func (s *Server) buildStatus(c *call, tenant string) (any, error) {
	offset, err := c.number("logsOffset", 0)
	if err != nil {
		return nil, err
	}
	id := c.PathValue("build")
	b := s.builds.find(tenant, id)
	if b == nil {
		if _, err := c.v1.GetTemplate(c.ctx, strings.ToLower(c.id())+":"+id); api.CodeOf(err) == api.CodeTemplateNotFound {
			return nil, errNoBuild
		} else if err != nil {
			return nil, err
		}
		b = &build{status: statusReady}
	}
	shown := b.show(offset)
	shown["templateID"], shown["buildID"] = c.id(), id
	return shown, nil
}
