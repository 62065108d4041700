package httpapi

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/admission"
)

const sandboxPath = "/v1/sandboxes/{id}"

// InSandbox is the parameter of every route under sandboxPath. It and its kin are
// exported because huma reads no unexported field.
type InSandbox struct {
	ID string `path:"id"`
}

func (in InSandbox) sandboxID() string { return in.ID }

// Keyed is the parameter of a request that can be made safe to repeat.
type Keyed struct {
	Key string `header:"Idempotency-Key" maxLength:"255" doc:"A repeat with the same key and body gives the first result, as long as that exists."`
}

// Patient is the parameter of a request that can wait for room. It is no part of the body, so
// a repeat may change it, and a node of release 1 to which the request is forwarded ignores it.
type Patient struct {
	WaitForRoomSeconds int64 `query:"wait_for_room_seconds" minimum:"0" maximum:"3600" doc:"How long to wait in turn if the node, or the tenant's quota, is full. The default is to refuse at once."`
}

func (p Patient) patiently(ctx context.Context) context.Context {
	if p.WaitForRoomSeconds == 0 {
		return ctx
	}
	return admission.WithWait(ctx, admission.For(time.Duration(p.WaitForRoomSeconds)*time.Second))
}

// toStart is a request that may start a sandbox's VM.
type toStart[T any] struct {
	InSandbox
	Patient
	Body *T
}

// toSandbox is a request with a body that may be left out.
type toSandbox[T any] struct {
	InSandbox
	Body *T
}

func (s *Server) sandboxRoutes() {
	register(s, route{pattern: "POST /v1/sandboxes", id: "create-sandbox", scope: api.ScopeTenant, summary: "Create a sandbox", status: http.StatusCreated}, s.createSandbox)
	register(s, route{pattern: "GET /v1/sandboxes", id: "list-sandboxes", scope: api.ScopeReadOnly, summary: "List sandboxes"}, s.listSandboxes)
	register(s, route{pattern: "GET " + sandboxPath, id: "get-sandbox", scope: api.ScopeReadOnly, summary: "Describe a sandbox"},
		func(ctx context.Context, in *InSandbox) (*body[api.Sandbox], error) {
			return answer(s.Directory.Get(ctx, tenant(ctx), in.ID))
		})
	register(s, route{pattern: "DELETE " + sandboxPath, id: "delete-sandbox", scope: api.ScopeTenant, summary: "Delete a sandbox and its checkpoints"},
		func(ctx context.Context, in *InSandbox) (*nothing, error) {
			return nil, s.Sandboxes.Delete(ctx, tenant(ctx), in.ID)
		})
	register(s, route{pattern: "GET " + sandboxPath + "/console", id: "read-console", scope: api.ScopeReadOnly, summary: "Read the end of the console", response: bytesOf("text/plain")},
		func(ctx context.Context, in *InSandbox) (*huma.StreamResponse, error) {
			text, err := s.Directory.Console(ctx, tenant(ctx), in.ID)
			return raw(func(w http.ResponseWriter) {
				w.Header().Set("Content-Type", "text/plain; charset=utf-8")
				_, _ = io.WriteString(w, text)
			}), err
		})
	register(s, route{pattern: "DELETE " + sandboxPath + "/cache", id: "drop-cache", scope: api.ScopeOperator, summary: "Take a paused sandbox's files out of the host's memory"},
		func(ctx context.Context, in *InSandbox) (*nothing, error) {
			return nil, s.Sandboxes.DropCache(ctx, tenant(ctx), in.ID)
		})

	register(s, route{pattern: "PATCH " + sandboxPath, id: "update-sandbox", scope: api.ScopeTenant, summary: "Change size, labels and life cycle"},
		func(ctx context.Context, in *toSandbox[api.UpdateRequest]) (*body[api.Sandbox], error) {
			update := s.Sandboxes.Update
			if f := s.fleetFor(ctx); f != nil {
				update = f.Update
			}
			return answer(update(ctx, tenant(ctx), in.ID, orZero(in.Body)))
		})
	register(s, route{pattern: "POST " + sandboxPath + "/pause", id: "pause-sandbox", scope: api.ScopeTenant, summary: "Pause a sandbox"},
		func(ctx context.Context, in *toSandbox[api.PauseRequest]) (*timedSandbox, error) {
			paused, err := s.Sandboxes.Pause(ctx, tenant(ctx), in.ID, orZero(in.Body))
			return &timedSandbox{paused.Phases, paused}, err
		})
	register(s, route{pattern: "POST " + sandboxPath + "/resume", id: "resume-sandbox", scope: api.ScopeTenant, summary: "Resume a sandbox"},
		func(ctx context.Context, in *toStart[api.ResumeRequest]) (*timedSandbox, error) {
			resume := s.Sandboxes.Resume
			if f := s.fleetFor(ctx); f != nil {
				resume = f.Resume
			}
			resumed, err := resume(in.patiently(ctx), tenant(ctx), in.ID, orZero(in.Body))
			return &timedSandbox{resumed.Phases, resumed}, err
		})
	register(s, route{pattern: "POST " + sandboxPath + "/rollback", id: "roll-back-sandbox", scope: api.ScopeTenant, summary: "Go back to a checkpoint"},
		func(ctx context.Context, in *toStart[api.RollbackRequest]) (*body[api.Sandbox], error) {
			return answer(s.Sandboxes.Rollback(in.patiently(ctx), tenant(ctx), in.ID, orZero(in.Body)))
		})

	register(s, route{pattern: "POST " + sandboxPath + "/fork", id: "fork-sandbox", scope: api.ScopeTenant, summary: "Make copies of a sandbox", status: http.StatusCreated},
		func(ctx context.Context, in *struct {
			InSandbox
			Keyed
			Patient
			Body *api.ForkRequest
		}) (*body[api.ForkResult], error) {
			request := orZero(in.Body)
			request.IdempotencyKey = in.Key
			children, err := s.Sandboxes.Fork(in.patiently(ctx), tenant(ctx), in.ID, request)
			return answer(api.ForkResult{Sandboxes: children}, err)
		})
}

type createSandbox struct {
	Keyed
	Patient
	Body *api.CreateRequest
}

type timedSandbox struct {
	Phases string `header:"Server-Timing" doc:"The call's phases in order, in milliseconds. A repeat has none."`
	Body   api.Sandbox
}

func (s *Server) createSandbox(ctx context.Context, in *createSandbox) (*timedSandbox, error) {
	request := orZero(in.Body)
	request.IdempotencyKey = in.Key
	if err := s.pinPlacement(ctx, &request.Placement); err != nil {
		return nil, err
	}
	create := s.Sandboxes.Create
	if s.Fleet != nil {
		create = s.Fleet.Create
	}
	created, err := create(in.patiently(ctx), tenant(ctx), request)
	auditEntry(ctx).Sandbox = created.ID
	if missing, ok := errors.AsType[*api.Error](err); ok && missing.Code == api.CodeSandboxNotFound && request.Checkpoint != nil {
		err = s.explainDeletion(ctx, request.Checkpoint.Sandbox, missing)
	}
	return &timedSandbox{created.Phases, created}, err
}

type listSandboxes struct {
	IDPrefix string   `query:"id_prefix" pattern:"^[a-z0-9]{0,26}$" patternDescription:"the start of an id"`
	State    string   `query:"state" enum:"running,paused,failed,unavailable"`
	Template string   `query:"template"`
	Labels   []string `query:"label,explode" doc:"KEY=VALUE; all must match."`
	Limit    int      `query:"limit" default:"100" minimum:"1" maximum:"1000"`
	Page     string   `query:"page" pattern:"^[0-9a-f]{16}([a-z0-9]{26})?$" patternDescription:"the next_page of a listing"`
}

func (s *Server) listSandboxes(ctx context.Context, in *listSandboxes) (*body[*api.SandboxList], error) {
	options := api.ListOptions{IDPrefix: in.IDPrefix, State: api.State(in.State), Template: in.Template, Limit: in.Limit, Page: in.Page, Labels: map[string]string{}}
	for _, label := range in.Labels {
		key, value, ok := strings.Cut(label, "=")
		if !ok {
			return nil, api.Errorf(api.CodeInvalidRequest, "the label filter %.80q is not KEY=VALUE", label)
		}
		options.Labels[key] = value
	}
	if f := s.fleetFor(ctx); f != nil {
		return answer(f.List(ctx, tenant(ctx), options))
	}
	if len(in.Page) > 16 {
		return nil, api.Errorf(api.CodeInvalidRequest, "the page %q is of a whole fleet's listing; list from the start", in.Page)
	}
	return answer(s.DB.List(tenant(ctx), options))
}

func (s *Server) checkpointRoutes() {
	const path = sandboxPath + "/checkpoints"
	register(s, route{pattern: "POST " + path, id: "create-checkpoint", scope: api.ScopeTenant, summary: "Take a checkpoint", status: http.StatusCreated},
		func(ctx context.Context, in *toSandbox[api.CheckpointRequest]) (*body[api.Checkpoint], error) {
			return answer(s.Sandboxes.Checkpoint(ctx, tenant(ctx), in.ID, orZero(in.Body)))
		})
	register(s, route{pattern: "GET " + path, id: "list-checkpoints", scope: api.ScopeReadOnly, summary: "List checkpoints"},
		func(ctx context.Context, in *InSandbox) (*body[api.CheckpointList], error) {
			list, err := s.Directory.Checkpoints(ctx, tenant(ctx), in.ID)
			return answer(api.CheckpointList{Checkpoints: list}, err)
		})
	register(s, route{pattern: "DELETE " + path + "/{checkpoint}", id: "delete-checkpoint", scope: api.ScopeTenant, summary: "Delete a checkpoint"},
		func(ctx context.Context, in *struct {
			InSandbox
			Checkpoint string `path:"checkpoint"`
		}) (*nothing, error) {
			return nil, s.Sandboxes.DeleteCheckpoint(ctx, tenant(ctx), in.ID, in.Checkpoint)
		})
}
