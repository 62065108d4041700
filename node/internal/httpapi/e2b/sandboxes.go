package e2b

import (
	"encoding/json"
	"maps"
	"math"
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
	s.handle("GET /sandboxes", http.StatusOK, s.list("running", math.MaxInt))
	s.handle("GET /v2/sandboxes", http.StatusOK, s.list("running,paused", maxPage))
	s.handle("GET /sandboxes/{id}", http.StatusOK, s.describe)
	s.handle("DELETE /sandboxes/{id}", http.StatusNoContent, func(c *call) (any, error) { return nil, c.v1.DeleteSandbox(c.ctx, c.id()) })
	s.handle("POST /sandboxes/{id}/connect", http.StatusOK, s.connect(true))
	s.handle("POST /v2/sandboxes/{id}/connect", http.StatusOK, s.connect(false))
	s.handle("POST /sandboxes/{id}/resume", http.StatusCreated, s.connect(true))
	s.handle("POST /sandboxes/{id}/timeout", http.StatusNoContent, withBody(setTimeout))
	s.handle("POST /sandboxes/{id}/pause", http.StatusNoContent, withBody(pause))
	s.handle("POST /sandboxes/{id}/fork", http.StatusCreated, withBody(s.fork))
	s.handle("PUT /sandboxes/{id}/network", http.StatusNoContent, withBody(updateNetwork))
	s.handle("PUT /sandboxes/{id}/paused-retention", http.StatusNoContent, withBody(setRetention))
	s.handle("GET /sandboxes/{id}/metrics", http.StatusOK, metrics)
	s.handle("GET /sandboxes/{id}/logs", http.StatusOK, logs)
}

func (c *call) id() string { return c.PathValue("id") }

// connectionInfo gives what an SDK needs to use a sandbox. The token of its ports comes even if
// they are public, since the interpreter's never is.
func (s *Server) connectionInfo(c *call, sandbox api.Sandbox) (object, error) {
	grant, err := c.v1.Ingress(c.ctx, sandbox.ID, api.IngressRequest{})
	if err != nil {
		return nil, err
	}
	shown := s.summary(sandbox)
	maps.Copy(shown, object{"envdAccessToken": grant.AgentToken, "trafficAccessToken": grant.Token})
	return shown, nil
}

// stateOf is one of the two states that the SDKs know, or empty for a failed sandbox, which
// is neither at work nor saved. One whose node is out of touch may well still run.
func stateOf(sandbox api.Sandbox) string {
	switch sandbox.State {
	case api.StatePaused:
		return "paused"
	case api.StateFailed:
		return ""
	default:
		return "running"
	}
}

// never stands for the end of a sandbox that /v1 made with no timeout.
var never = time.Date(2200, 1, 1, 0, 0, 0, 0, time.UTC)

func (s *Server) summary(sandbox api.Sandbox) object {
	mounts := []object{}
	for _, m := range sandbox.Volumes {
		mounts = append(mounts, object{"name": m.Volume, "path": m.Path})
	}
	shown := object{
		"sandboxID": sandbox.ID, "templateID": sandbox.Template, "alias": sandbox.Template, "clientID": sandbox.Node,
		"envdVersion": envdVersion, "domain": s.Domain, "state": stateOf(sandbox), "metadata": orEmpty(sandbox.Labels),
		"cpuCount": sandbox.CPUs, "memoryMB": sandbox.MemoryBytes >> 20, "diskSizeMB": sandbox.DiskBytes >> 20, "volumeMounts": mounts,
		"maxCpuCount": max(sandbox.MaxCPUs, sandbox.CPUs), "maxMemoryMB": max(sandbox.MaxMemoryBytes, sandbox.MemoryBytes) >> 20,
		"startedAt": sandbox.CreatedAt, "endAt": never, "expiresAt": nil, "pausedRetentionSeconds": nil,
	}
	if sandbox.EffectiveRetentionSeconds > 0 {
		shown["pausedRetentionSeconds"] = sandbox.EffectiveRetentionSeconds
	}
	if sandbox.State == api.StatePaused {
		shown["endAt"] = sandbox.PausedAt
	}
	switch {
	case sandbox.ExpiresAt.IsZero():
	case sandbox.State == api.StateRunning:
		shown["endAt"] = sandbox.ExpiresAt
	default:
		shown["expiresAt"] = sandbox.ExpiresAt
	}
	return shown
}

// describe leaves the tokens out, so a key that only reads may call it.
func (s *Server) describe(c *call) (any, error) {
	sandbox, err := c.v1.GetSandbox(c.ctx, c.id())
	if err != nil {
		return nil, err
	}
	switch sandbox.State {
	case api.StateFailed:
		return nil, api.Errorf(api.CodeSandboxFailed, "the sandbox has failed: %s; connect without its memory to boot its disk, or kill it", sandbox.Failure.Reason)
	case api.StateUnavailable:
		return nil, api.Errorf(api.CodeSandboxUnavailable, "the sandbox's node, %s, does not answer, so its state is not known; try again", sandbox.Node)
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

type connectOptions struct {
	Timeout  *int64
	Memory   *bool
	CPUCount int
	MemoryMB int64
}

// connect returns the handler for one generation of the route. On the old ones, the SDKs
// send the usual timeout when their caller names none.
func (s *Server) connect(old bool) func(*call) (any, error) {
	return withBody(func(c *call, asked connectOptions) (any, error) {
		timeout, err := toTimeout(asked.Timeout, usualTimeout)
		if err != nil {
			return nil, err
		}
		request := api.ResumeRequest{Boot: isFalse(asked.Memory), WaitForRoomSeconds: c.waitSeconds}
		if request.Size, err = toSize(asked.CPUCount, asked.MemoryMB); err != nil {
			return nil, err
		}
		sandbox, err := c.v1.GetSandbox(c.ctx, c.id())
		if err != nil {
			return nil, err
		}
		named := asked.Timeout != nil && (!old || timeout != usualTimeout)
		if sandbox.State != api.StateRunning {
			c.status = http.StatusCreated
			sandbox, err = resume(c, sandbox, request, timeout, named)
		} else if !sandbox.ExpiresAt.IsZero() && time.Until(sandbox.ExpiresAt).Seconds() < float64(timeout) {
			sandbox, err = c.v1.UpdateSandbox(c.ctx, c.id(), api.UpdateRequest{TimeoutSeconds: &timeout})
		}
		if err != nil {
			return nil, err
		}
		return s.connectionInfo(c, *sandbox)
	})
}

// resume shortens a sandbox's life only to a timeout that the caller named, and only once
// it runs. A longer timeout is set first, lest the old one pass meanwhile.
func resume(c *call, sandbox *api.Sandbox, request api.ResumeRequest, timeout int64, named bool) (*api.Sandbox, error) {
	update := api.UpdateRequest{TimeoutSeconds: &timeout}
	longer := sandbox.TimeoutSeconds != 0 && timeout > sandbox.TimeoutSeconds
	if longer {
		if _, err := c.v1.UpdateSandbox(c.ctx, c.id(), update); err != nil {
			return nil, err
		}
	}
	resumed, err := c.v1.Resume(c.ctx, c.id(), request)
	if err != nil || !named || resumed.TimeoutSeconds == timeout {
		return resumed, err
	}
	return c.v1.UpdateSandbox(c.ctx, c.id(), update)
}

func setTimeout(c *call, asked struct{ Timeout *int64 }) (any, error) {
	if asked.Timeout == nil {
		return nil, invalid("the request names no timeout; give one in seconds")
	}
	if sandbox, err := c.v1.GetSandbox(c.ctx, c.id()); err != nil {
		return nil, err
	} else if sandbox.State != api.StateRunning {
		return nil, api.Errorf(api.CodeSandboxNotFound, "the sandbox is %s; connect to it with a timeout instead", sandbox.State)
	}
	if *asked.Timeout == 0 {
		*asked.Timeout = 1 // at once, and not never
	}
	_, err := c.v1.UpdateSandbox(c.ctx, c.id(), api.UpdateRequest{TimeoutSeconds: asked.Timeout})
	return nil, err
}

func setRetention(c *call, asked struct{ PausedRetentionSeconds json.RawMessage }) (any, error) {
	retention, err := toRetention(asked.PausedRetentionSeconds)
	if err == nil {
		_, err = c.v1.UpdateSandbox(c.ctx, c.id(), api.UpdateRequest{RetentionSeconds: &retention})
	}
	return nil, err
}

type pauseOptions struct {
	Memory              *bool
	RequireHealthyGuest bool // every pause does
}

func pause(c *call, asked pauseOptions) (any, error) {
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

type forkOptions struct {
	Timeout *int64
	Count   int
}

func (s *Server) fork(c *call, asked forkOptions) (any, error) {
	request := api.ForkRequest{Count: asked.Count, IdempotencyKey: c.Header.Get(api.IdempotencyKeyHeader), WaitForRoomSeconds: c.waitSeconds}
	parent, err := c.v1.GetSandbox(c.ctx, c.id())
	if err != nil {
		return nil, err
	}
	if asked.Timeout != nil || parent.TimeoutSeconds != 0 {
		if request.TimeoutSeconds, err = toTimeout(asked.Timeout, usualTimeout); err != nil {
			return nil, err
		}
	}
	children, err := c.v1.Fork(c.ctx, c.id(), request)
	if err != nil {
		return nil, err
	}
	results := make([]object, len(children))
	for i, child := range children {
		shown, err := s.connectionInfo(c, child)
		if results[i] = (object{"sandbox": shown}); err != nil {
			results[i] = object{"error": object{"code": http.StatusInternalServerError, "message": err.Error()}}
		}
	}
	return results, nil
}
