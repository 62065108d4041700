package httpapi

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/fleet"
	"github.com/kilnvm/kiln/node/internal/observe/requestid"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// leastScope has the narrowest scope that may use each route, by its id. A route
// that is not here is for operators alone. Nothing that reaches into a guest is
// read-only: it could wake the sandbox, and read the tokens in its files.
var leastScope = map[api.Scope][]string{
	api.ScopeReadOnly: {
		"get-node", "read-events", "get-activity", "get-usage", "list-tenants", "get-tenant",
		"list-sandboxes", "get-sandbox", "read-console", "list-checkpoints", "list-templates", "get-template",
		"list-secrets", "get-secret", "check-egress", "read-egress-log",
	},
	api.ScopeTenant: {
		"create-sandbox", "update-sandbox", "delete-sandbox", "pause-sandbox", "resume-sandbox", "fork-sandbox",
		"create-checkpoint", "delete-checkpoint", "roll-back-sandbox", "build-template", "delete-template", "tag-template",
		"push-template", "pull-template", "read-build-log",
		"exec", "exec-stream", "start-process", "list-processes", "get-process", "read-output", "write-input", "signal-process", "resize-terminal",
		"read-file", "write-file", "read-archive", "write-archive", "stat-file", "list-files", "remove-file",
		"create-key", "list-keys", "revoke-key", "set-secret", "delete-secret",
		"grant-ingress", "open-tunnel", "get-load",
	},
	api.ScopeOperator: {
		"create-tenant", "update-tenant", "delete-tenant", "rewrap-tenant", "list-pools", "set-pool", "drop-cache", "read-audit",
		"get-host", "read-host-logs", "apply-host-config", "confirm-host-config", "update-host", "roll-back-host", "reboot-host",
		"get-cluster", "prefetch-template", "remove-node", "cordon-node", "uncordon-node", "drain-node",
	},
}

// widening has each scope include those before it.
var widening = []api.Scope{api.ScopeReadOnly, api.ScopeTenant, api.ScopeOperator}

func scopeOf(routeID string) api.Scope {
	for _, scope := range widening {
		if slices.Contains(leastScope[scope], routeID) {
			return scope
		}
	}
	return api.ScopeOperator
}

// ForTenants is the API for a listener that operators do not use: it refuses their keys.
func (s *Server) ForTenants() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { s.serve(w, r, false) })
}

// ServeHTTP asks for a key on every path but a few.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) { s.serve(w, r, true) }

func (s *Server) serve(w http.ResponseWriter, r *http.Request, operators bool) {
	w.Header().Set("X-Content-Type-Options", "nosniff")
	switch r.URL.Path {
	case "/healthz", "/readyz", "/openapi.json":
		s.mux.ServeHTTP(w, r)
		return
	}
	_, pattern := s.mux.Handler(r)
	observer, r := s.observe(w, requestid.Assign(w, r), pattern)
	w = observer
	defer observer.answered(http.StatusInternalServerError) // unless there was an answer
	scheme, secret, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		secret = ""
	}
	ctx := r.Context()
	if fleet.Forwarded(ctx) {
		ctx = tenancy.Counted(ctx)
	}
	call, err := s.Tenants.Enter(ctx, strings.TrimSpace(secret), r.Header.Get(api.TenantHeader))
	if err == nil {
		defer call.Close()
		observer.entry.Tenant, observer.entry.Key = call.Key.Tenant, call.Key.ID()
		err = s.permit(r, pattern, call.Key.Scope(), operators)
	}
	if err != nil {
		writeProblem(w, s.problem(r.Context(), err))
		return
	}
	// `curl -d` calls its body a form.
	if r.Header.Get("Content-Type") == "application/x-www-form-urlencoded" {
		r.Header.Set("Content-Type", "application/json")
	}
	defer cutIfShutOut(call.Context, w)()
	if err := s.dispatch(w, r.WithContext(context.WithValue(call.Context, callerKey{}, call.Key))); err != nil {
		writeProblem(w, s.problem(call.Context, err))
	}
}

// permit decides before anything of the request is parsed or looked up.
func (s *Server) permit(r *http.Request, pattern string, has api.Scope, operators bool) error {
	if has == api.ScopeOperator && !operators {
		return api.Errorf(api.CodeForbidden, "this address takes no operator's key; use the node's operator_listen address")
	}
	needs := cmp.Or(s.scopes[pattern], api.ScopeOperator)
	if slices.Index(widening, has) < slices.Index(widening, needs) {
		return api.Errorf(api.CodeForbidden, "this needs a key with the scope %s, and this key's is %s", needs, has)
	}
	if s.Fleet != nil {
		return nil // dispatch asks the host of the node that serves it
	}
	return s.hostPermits(r)
}

// shutOut returns why the caller has lost its access during the request, or nil.
func shutOut(ctx context.Context) *api.Error {
	cause, _ := errors.AsType[*api.Error](context.Cause(ctx))
	return cause
}

// lastWords is how long a handler has to say why its caller was shut out.
const lastWords = 2 * time.Second

// cutIfShutOut breaks the connection under a handler that its context cannot end,
// because the client neither reads nor finishes writing. The handler defers done.
func cutIfShutOut(ctx context.Context, w http.ResponseWriter) (done func()) {
	returned, cut := make(chan struct{}), make(chan bool, 1)
	stop := context.AfterFunc(ctx, func() {
		select {
		case <-returned:
		case <-time.After(lastWords):
			if shutOut(ctx) != nil {
				connection := http.NewResponseController(w)
				_, _ = connection.SetReadDeadline(time.Now()), connection.SetWriteDeadline(time.Now())
				cut <- true
			}
		}
		close(cut)
	})
	return func() {
		close(returned)
		if !stop() && <-cut {
			panic(http.ErrAbortHandler) // the connection is of no use for another request
		}
	}
}
