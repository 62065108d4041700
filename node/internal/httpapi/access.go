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
	"github.com/kilnvm/kiln/node/internal/network/inbound"
	"github.com/kilnvm/kiln/node/internal/observe/requestid"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// widening has each scope include those before it.
var widening = []api.Scope{api.ScopeReadOnly, api.ScopeTenant, api.ScopeOperator}

// ForTenants is the API for a listener that operators do not use: it refuses their keys.
func (s *Server) ForTenants() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { s.serve(w, r, false) })
}

// ServeHTTP asks for a key on every route but the open ones.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) { s.serve(w, r, true) }

func (s *Server) serve(w http.ResponseWriter, r *http.Request, operators bool) {
	w.Header().Set("X-Content-Type-Options", "nosniff")
	_, pattern := s.mux.Handler(r)
	route := s.routes[pattern]
	if route.open && !route.audited {
		s.mux.ServeHTTP(w, r)
		return
	}
	observer, r := s.observe(w, requestid.Assign(w, r), route)
	w = observer
	defer observer.end()
	if route.open {
		s.mux.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), operatorsKey{}, operators)))
		return
	}
	ctx := r.Context()
	if fleet.Forwarded(ctx) {
		ctx = tenancy.WithRateCounted(ctx)
	}
	call, err := s.Tenants.Enter(ctx, bearerOf(r.Header.Get("Authorization")), r.Header.Get(api.TenantHeader))
	if err == nil {
		defer call.Close()
		auditCaller(&observer.entry, call.Key)
		err = s.permit(r, route, call.Key.Scope(), operators)
	}
	if err == nil {
		err = inbound.Admit(ctx, partyOf(call.Key))
	}
	if err != nil {
		writeProblem(w, s.problem(r.Context(), err))
		return
	}
	// `curl -d` calls its body a form.
	if r.Header.Get("Content-Type") == "application/x-www-form-urlencoded" {
		r.Header.Set("Content-Type", "application/json")
	}
	defer cutIfAccessLost(call.Context, w)()
	ctx = context.WithValue(call.Context, callerKey{}, call.Key)
	if err := s.dispatch(w, r.WithContext(ctx), route); err != nil {
		writeProblem(w, s.problem(ctx, err))
	}
}

func bearerOf(authorization string) string {
	if scheme, secret, _ := strings.Cut(authorization, " "); strings.EqualFold(scheme, "Bearer") {
		return strings.TrimSpace(secret)
	}
	return ""
}

// partyOf gives operators a share of their own, so that they can act on a tenant that has used its up.
func partyOf(key *state.Key) string {
	if key.Operator {
		return "the operators"
	}
	return key.Tenant
}

// permit decides before anything of the request is parsed or looked up.
func (s *Server) permit(r *http.Request, route route, has api.Scope, operators bool) error {
	if has == api.ScopeOperator && !operators {
		return api.Errorf(api.CodeForbidden, "this address takes no operator's key; use the node's operator_listen address")
	}
	needs := cmp.Or(route.scope, api.ScopeOperator) // for a handler that was put in the mux by hand
	if slices.Index(widening, has) < slices.Index(widening, needs) {
		return api.Errorf(api.CodeForbidden, "this needs a key with the scope %s, and this key's is %s", needs, has)
	}
	if s.Fleet != nil {
		return nil // dispatch asks the host of the node that serves it
	}
	return s.hostPermits(r)
}

// accessLost returns why the caller has lost its access during the request, or nil.
func accessLost(ctx context.Context) *api.Error {
	cause, _ := errors.AsType[*api.Error](context.Cause(ctx))
	return cause
}

// goodbyeTime is how long a handler has to say why its caller was shut out.
const goodbyeTime = 2 * time.Second

// cutIfAccessLost breaks the connection under a handler that its context cannot end,
// because the client neither reads nor finishes writing. The handler defers done.
func cutIfAccessLost(ctx context.Context, w http.ResponseWriter) (done func()) {
	returned, cut := make(chan struct{}), make(chan bool, 1)
	stop := context.AfterFunc(ctx, func() {
		select {
		case <-returned:
		case <-time.After(goodbyeTime):
			if accessLost(ctx) != nil {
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
