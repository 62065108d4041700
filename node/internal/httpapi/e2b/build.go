package e2b

import (
	"cmp"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/fleet"
	"github.com/kilnvm/kiln/node/internal/observe/activity"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/tenancy/auth"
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
		Name, Alias, TeamID                  string
		Tags                                 []string
		CPUCount, MaxCPUCount                int
		MemoryMB, MaxMemoryMB, MinFreeDiskMB int64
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
	request := api.BuildRequest{Name: name + ":" + tags[0], Tags: tags}
	if request.Size, err = toSize(asked.CPUCount, asked.MemoryMB); err != nil {
		return nil, err
	}
	most, err := toSize(asked.MaxCPUCount, asked.MaxMemoryMB)
	if err != nil {
		return nil, err
	}
	request.Maximum = api.Maximum{MaxCPUs: most.CPUs, MaxMemoryBytes: most.MemoryBytes}
	if asked.MinFreeDiskMB > s.DefaultDisk>>20 {
		request.DiskBytes = min(asked.MinFreeDiskMB, 1<<30) << 20
	}
	return s.onTemplateNode(c, name, func() (any, error) {
		b, err := s.Builds.Begin(tenant, name)
		if err != nil {
			return nil, buildLimit(err)
		}
		b.SetWaiting(true)
		if err := b.Keep(id, order{ID: id, Tenant: tenant, Request: request}); err != nil {
			b.End(api.BuildEvent{Error: problem.From(err, api.CodeInternal)})
			return nil, err
		}
		return object{"templateID": name, "buildID": id, "public": false, "names": []string{name}, "aliases": []string{name}, "tags": shownTags(tags)}, nil
	})
}

func (s *Server) tenant(name string) activity.Tenant {
	return activity.Tenant{Name: name, Since: s.TenantMade(name)}
}

var errNoBuild = api.Errorf(api.CodeTemplateNotFound, "there is no such build, or the node that had it has left; build again")

// findBuild returns nil unless the tracker has the build that a request names.
func (s *Server) findBuild(c *call, tenant string) *activity.Build {
	if id := c.PathValue("build"); uuidPattern.MatchString(id) {
		b, _ := s.Builds.Find(s.tenant(tenant), id)
		return b
	}
	return nil
}

func (s *Server) startBuild(c *call, tenant string) (any, error) {
	asked, err := decode[recipe](c)
	if err != nil {
		return nil, err
	}
	b := s.findBuild(c, tenant)
	if b == nil {
		return nil, errNoBuild
	}
	return nil, s.unlessStarted(c.ctx, b, func(o order) error {
		script, err := asked.translate(c, &o.Request)
		if err != nil {
			return err
		}
		if r := o.Request; len(r.Dockerfile.Text)+len(r.Start)+len(r.Ready) > smallOrder {
			if err := s.AdmitWrite(); err != nil {
				return buildLimit(err)
			}
		}
		logins := o.Request.Logins
		o.Request.Logins, o.HadLogin = nil, logins != nil
		o.KeyHash, o.Uploads, o.Steps = auth.Hash(keyOf(c.Request)), script.hashes, script.steps
		return s.start(b, o, logins, v1Of(c.Request))
	})
}

func (s *Server) buildStatus(c *call, tenant string) (any, error) {
	offset, err := c.number("logsOffset", 0)
	if err != nil {
		return nil, err
	}
	id := c.PathValue("build")
	shown := object{"templateID": c.id(), "buildID": id, "status": "ready", "logs": []string{}, "logEntries": []logEntry{}}
	b := s.findBuild(c, tenant)
	if b == nil {
		if _, err = c.v1.GetTemplate(c.ctx, strings.ToLower(c.id())+":"+id); api.CodeOf(err) == api.CodeTemplateNotFound {
			err = errNoBuild
		}
		return shown, err
	}
	state, last := b.State()
	switch shown["logEntries"] = logPage(b.Log(), int(offset), state.StartedAt); {
	case last.Error != nil:
		var o order
		err = b.Order(&o)
		shown["status"], shown["reason"] = "error", object{"message": last.Error.Detail, "step": stepOf(o.Steps, last.Error), "logEntries": []logEntry{}}
	case state.Waiting:
		shown["status"] = "waiting"
	case state.State == api.BuildRunning:
		shown["status"] = "building"
	}
	return shown, err
}

type logEntry struct {
	Timestamp time.Time `json:"timestamp"`
	Level     string    `json:"level"`
	Message   string    `json:"message"`
}

// logPage stands in for each line that has gone, since an SDK counts the lines that it gets to
// find its next offset.
func logPage(log *activity.Log, offset int, began time.Time) []logEntry {
	missed, lines := log.Read(offset, maxPage)
	entries := slices.Repeat([]logEntry{{began, "debug", "(no longer kept)"}}, min(missed, maxPage))
	for _, line := range lines {
		entries = append(entries, logEntry{line.Time, "info", line.Text})
	}
	return entries[:min(len(entries), maxPage)]
}
