// Package e2b serves the control plane that the E2B SDKs expect. It translates each
// request into calls to /v1, made in this process with the caller's own key, so scopes,
// quotas and a fleet's routing are those of /v1. The SDKs' calls to a guest go through
// package ingress.
package e2b

import (
	"context"
	"encoding/json"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/fleet"
	"github.com/kilnvm/kiln/node/internal/httpapi/e2b/uploads"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/observe/activity"
	"github.com/kilnvm/kiln/node/internal/observe/requestid"
	"github.com/kilnvm/kiln/node/internal/observe/tracing"
	"github.com/kilnvm/kiln/node/internal/problem"
)

// envdVersion unlocks every feature that the SDKs make depend on it.
const envdVersion = "0.6.13"

// Config is what /v1 does not tell.
type Config struct {
	// Domain follows PORT-ID in a port's address.
	Domain string
	// DefaultDisk is the size of a template that asks for none.
	DefaultDisk int64
	// WaitForRoom is how long a create, a resume or a fork waits for room.
	WaitForRoom time.Duration
	// Builds tracks builds, and Uploads has their files.
	Builds  *activity.Builds
	Uploads *uploads.Store
	// AdmitWrite fails when the disk is low.
	AdmitWrite func() error
	// VolumeSecret returns what the tokens of a volume are made with.
	VolumeSecret func(context.Context, api.Volume) (string, error)
	// TenantMade says when a tenant was made.
	TenantMade func(tenant string) time.Time
	// Stopping ends when the node begins to stop. The next node goes on with its builds.
	Stopping context.Context
	Log      *slog.Logger
}

// Server also runs the builds, which outlast their requests.
type Server struct {
	Config
	mux *http.ServeMux

	starting, tagging keylock.Set // by build, and by template
	running           sync.WaitGroup
	closing           sync.Mutex
	closed            bool // no more may be added to running

	fleet     *fleet.Fleet // nil outside one
	forwarder *fleet.Forwarder
}

// New registers every route. Run must follow.
func New(config Config) *Server {
	s := &Server{Config: config, mux: http.NewServeMux()}
	s.sandboxRoutes()
	s.secretRoutes()
	s.volumeRoutes()
	s.webhookRoutes()
	s.templateRoutes()
	s.buildRoutes()
	s.mux.HandleFunc("GET /health", func(http.ResponseWriter, *http.Request) {})
	s.mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		// A 404 would make the SDKs say that the sandbox or the template is gone.
		writeError(w, unsupported(r.Method+" "+strconv.Quote(r.URL.Path[:min(len(r.URL.Path), 200)]), "docs/e2b.md lists what it does"))
	})
	return s
}

// Join has each template's builds run on one node of a fleet. v1 is this node's API.
func (s *Server) Join(f *fleet.Fleet, v1 http.Handler) {
	s.fleet, s.forwarder = f, f.Forwarder("e2b", s.Beside(v1))
}

type v1Key struct{}

func v1Of(r *http.Request) http.Handler { return r.Context().Value(v1Key{}).(http.Handler) }

// Beside serves the SDKs' routes by way of v1, and passes all others to it.
func (s *Server) Beside(v1 http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !isForE2B(r) {
			v1.ServeHTTP(w, r)
			return
		}
		w.Header().Set("X-Content-Type-Options", "nosniff")
		r = requestid.Assign(w, r)
		s.mux.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), v1Key{}, v1)))
	})
}

// isForE2B goes by the path, or else by the header for the key, which /v1 does not read: it
// would call a good key missing on a route that only E2B has.
func isForE2B(r *http.Request) bool {
	switch first, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/"); first {
	case "sandboxes", "snapshots", "secrets", "templates", "default-templates", "volumes", "volumecontent", "teams", "events", "health", "v2", "v3", "unstable":
		return true
	case "v1":
		return false
	}
	return r.Header.Get("X-API-Key") != "" && r.Header.Get("Authorization") == ""
}

// A call is one request of an SDK's.
type call struct {
	*http.Request
	ctx context.Context
	w   http.ResponseWriter
	v1  *api.Client
	// waitSeconds is how long it waits for room.
	waitSeconds int64
	// status is that of success, and 0 once it has been answered.
	status int
}

// handle registers a route whose answer is do's value as JSON. Python's SDK accepts only
// one status of success for most.
func (s *Server) handle(pattern string, status int, do func(*call) (any, error)) {
	s.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		r, span := tracing.Serve(r, pattern)
		defer span.End()
		c := &call{Request: r, ctx: r.Context(), w: w, waitSeconds: int64(s.WaitForRoom.Seconds()), status: status}
		var value any
		var err error
		if c.v1, err = localClient(r, v1Of(r), s.Log); err == nil {
			value, err = do(c)
		}
		if err != nil {
			writeError(w, err)
			return
		}
		c.answer(value)
	})
}

func (c *call) answer(value any) {
	switch {
	case c.status == 0:
	case value == nil:
		c.w.WriteHeader(c.status)
	default:
		writeJSON(c.w, c.status, value)
	}
}

func writeJSON(w http.ResponseWriter, status int, value any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(value) // the client has gone
}

// writeError repeats the status in the body, where the JavaScript SDK looks for it.
func writeError(w http.ResponseWriter, err error) {
	p := asLimit(problem.From(err, api.CodeInternal), "sandboxes")
	code, message := string(p.Code), p.Detail
	switch p.Code {
	case api.CodeIdempotencyMismatch:
		code = "idempotency_request_mismatch"
	case api.CodeUnauthorized:
		message = "the API key is missing, wrong or revoked; `eval \"$(kiln env)\"` sets E2B_API_KEY"
	}
	if p.RetryAfterSeconds > 0 {
		w.Header().Set("Retry-After", strconv.FormatInt(p.RetryAfterSeconds, 10))
	}
	if p.Retry == api.RetryNever {
		w.Header().Set("Should-Retry", "false")
	}
	writeJSON(w, p.Status, object{"code": p.Status, "message": message, "error_code": code})
}

// An object is an answer. The SDKs' names for its fields are then in plain sight.
type object = map[string]any

func invalid(format string, args ...any) error {
	return api.Errorf(api.CodeInvalidRequest, format, args...)
}

func unsupported(what, remedy string) error {
	return invalid("Kiln does not offer %s; %s", what, remedy)
}
