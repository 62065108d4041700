package e2b

import (
	"maps"
	"net/http"
	"time"

	"github.com/kilnvm/kiln/api"
)

// The timeouts, in seconds, of a request that gives none.
const (
	usualTimeout = 300
	oldTimeout   = 15 // on the routes from before /v2
)

func (s *Server) sandboxRoutes() {
	s.handle("POST /sandboxes", http.StatusCreated, s.create(oldTimeout))
	s.handle("POST /v2/sandboxes", http.StatusCreated, s.create(usualTimeout))
	s.handle("GET /sandboxes", http.StatusOK, s.list("running"))
	s.handle("GET /v2/sandboxes", http.StatusOK, s.list("running,paused"))
	s.handle("GET /sandboxes/{id}", http.StatusOK, s.describe)
	s.handle("DELETE /sandboxes/{id}", http.StatusNoContent, func(c *call) (any, error) { return nil, c.v1.DeleteSandbox(c.ctx, c.id()) })
	s.handle("POST /sandboxes/{id}/connect", http.StatusOK, s.connect)
	s.handle("POST /v2/sandboxes/{id}/connect", http.StatusOK, s.connect)
	s.handle("POST /sandboxes/{id}/resume", http.StatusCreated, s.connect)
	s.handle("POST /sandboxes/{id}/timeout", http.StatusNoContent, setTimeout)
	s.handle("POST /sandboxes/{id}/pause", http.StatusNoContent, pause)
	s.handle("POST /sandboxes/{id}/fork", http.StatusCreated, s.fork)
	s.handle("PUT /sandboxes/{id}/network", http.StatusNoContent, updateNetwork)
	s.handle("PUT /sandboxes/{id}/paused-retention", http.StatusNoContent, func(*call) (any, error) { return nil, errRetention })
	s.handle("GET /sandboxes/{id}/metrics", http.StatusOK, metrics)
	s.handle("GET /sandboxes/{id}/logs", http.StatusOK, logs)
}

func (c *call) id() string { return c.PathValue("id") }

// handOver gives what an SDK needs to use a sandbox. The token of its ports comes even if
// they are public, since the interpreter's never is.
func (s *Server) handOver(c *call, sandbox api.Sandbox) (object, error) {
	grant, err := c.v1.Ingress(c.ctx, sandbox.ID, api.IngressRequest{})
	if err != nil {
		return nil, err
	}
	shown := s.summary(sandbox)
	maps.Copy(shown, object{"envdAccessToken": grant.AgentToken, "trafficAccessToken": grant.Token})
	return shown, nil
}

// stateOf shows as paused whatever does not run: the SDKs know only two states.
func stateOf(sandbox api.Sandbox) string {
	if sandbox.State == api.StateRunning {
		return "running"
	}
	return "paused"
}

// never stands for the end of a sandbox that /v1 made with no timeout.
var never = time.Date(2200, 1, 1, 0, 0, 0, 0, time.UTC)

func (s *Server) summary(sandbox api.Sandbox) object {
	shown := object{
		"sandboxID": sandbox.ID, "templateID": sandbox.Template, "alias": sandbox.Template, "clientID": sandbox.Node,
		"envdVersion": envdVersion, "domain": s.Domain, "state": stateOf(sandbox), "metadata": orEmpty(sandbox.Labels),
		"cpuCount": sandbox.CPUs, "memoryMB": sandbox.MemoryBytes >> 20, "diskSizeMB": sandbox.DiskBytes >> 20, "volumeMounts": []any{},
		"startedAt": sandbox.CreatedAt, "endAt": never, "expiresAt": nil, "pausedRetentionSeconds": int64(s.Retention.Seconds()),
	}
	switch {
	case sandbox.ExpiresAt.IsZero():
	case sandbox.State == api.StateRunning:
		shown["endAt"] = sandbox.ExpiresAt
	default:
		shown["endAt"], shown["expiresAt"] = sandbox.ExpiresAt.Add(-s.Retention), sandbox.ExpiresAt
	}
	return shown
}

// describe leaves the tokens out, so a key that only reads may call it.
func (s *Server) describe(c *call) (any, error) {
	sandbox, err := c.v1.GetSandbox(c.ctx, c.id())
	if err != nil {
		return nil, err
	}
	shown, onTimeout := s.summary(*sandbox), "kill"
	if sandbox.OnTimeout == api.OnTimeoutPause || sandbox.OnTimeout == api.OnTimeoutPauseDisk {
		onTimeout = "pause"
	}
	shown["lifecycle"], shown["network"] = object{"onTimeout": onTimeout, "autoResume": sandbox.AutoResume}, showNetwork(sandbox.Access)
	shown["allowInternetAccess"] = sandbox.Egress == nil || sandbox.Egress.Mode != api.EgressClosed
	if sandbox.DiskOnly {
		shown["pauseMode"] = "filesystem"
	} else if sandbox.State == api.StatePaused {
		shown["pauseMode"] = "full"
	}
	return shown, nil
}

// connect resumes a sandbox if need be, and never shortens its life.
func (s *Server) connect(c *call) (any, error) {
	asked, err := decode[struct {
		Timeout *int64
		Memory  *bool
	}](c)
	if err != nil {
		return nil, err
	}
	timeout, err := toTimeout(asked.Timeout, usualTimeout)
	if err != nil {
		return nil, err
	}
	sandbox, err := c.v1.GetSandbox(c.ctx, c.id())
	if err != nil {
		return nil, err
	}
	running := sandbox.State == api.StateRunning
	if !running || !sandbox.ExpiresAt.IsZero() && time.Until(sandbox.ExpiresAt).Seconds() < float64(timeout) {
		if sandbox, err = c.v1.UpdateSandbox(c.ctx, c.id(), api.UpdateRequest{TimeoutSeconds: &timeout}); err != nil {
			return nil, err
		}
	}
	if sandbox.State != api.StateRunning {
		c.status = http.StatusCreated
		if sandbox, err = c.v1.Resume(c.ctx, c.id(), api.ResumeRequest{Boot: isFalse(asked.Memory)}); err != nil {
			return nil, err
		}
	}
	return s.handOver(c, *sandbox)
}

func setTimeout(c *call) (any, error) {
	asked, err := decode[struct{ Timeout int64 }](c)
	if err != nil {
		return nil, err
	}
	if sandbox, err := c.v1.GetSandbox(c.ctx, c.id()); err != nil {
		return nil, err
	} else if sandbox.State != api.StateRunning {
		return nil, api.Errorf(api.CodeSandboxNotFound, "the sandbox is %s; connect to it with a timeout instead", sandbox.State)
	}
	if asked.Timeout == 0 {
		asked.Timeout = 1 // at once, and not never
	}
	_, err = c.v1.UpdateSandbox(c.ctx, c.id(), api.UpdateRequest{TimeoutSeconds: &asked.Timeout})
	return nil, err
}

func pause(c *call) (any, error) {
	asked, err := decode[struct {
		Memory              *bool
		RequireHealthyGuest bool // every pause does
	}](c)
	if err != nil {
		return nil, err
	}
	before, err := c.v1.GetSandbox(c.ctx, c.id())
	if err != nil {
		return nil, err
	}
	// Even if it is paused, a repeat must wait for the store as the first call did.
	_, err = c.v1.Pause(c.ctx, c.id(), api.PauseRequest{DiskOnly: isFalse(asked.Memory)})
	switch {
	case api.CodeOf(err) == api.CodeSandboxFailed:
		return nil, invalid("%v", err) // the SDKs would take a 409 for a sandbox that is safe
	case err == nil && before.State == api.StatePaused:
		return nil, api.Errorf(api.CodeSandboxPaused, "the sandbox is already paused")
	}
	return nil, err
}

func (s *Server) fork(c *call) (any, error) {
	asked, err := decode[struct {
		Timeout *int64
		Count   int
	}](c)
	if err != nil {
		return nil, err
	}
	request := api.ForkRequest{Count: asked.Count, IdempotencyKey: c.Header.Get(api.IdempotencyKeyHeader)}
	if request.TimeoutSeconds, err = toTimeout(asked.Timeout, usualTimeout); err != nil {
		return nil, err
	}
	children, err := c.v1.Fork(c.ctx, c.id(), request)
	if err != nil {
		return nil, err
	}
	results := make([]object, len(children))
	for i, child := range children {
		shown, err := s.handOver(c, child)
		if results[i] = (object{"sandbox": shown}); err != nil {
			results[i] = object{"error": object{"code": http.StatusInternalServerError, "message": err.Error()}}
		}
	}
	return results, nil
}
