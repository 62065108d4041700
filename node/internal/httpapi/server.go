// Package httpapi serves /v1. It translates between HTTP and the node's parts, and
// holds no life-cycle logic.
package httpapi

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/appliance"
	"github.com/kilnvm/kiln/node/internal/fleet"
	"github.com/kilnvm/kiln/node/internal/httpapi/jsonbound"
	"github.com/kilnvm/kiln/node/internal/identity"
	"github.com/kilnvm/kiln/node/internal/network/egress"
	"github.com/kilnvm/kiln/node/internal/observe/activity"
	"github.com/kilnvm/kiln/node/internal/observe/audit"
	"github.com/kilnvm/kiln/node/internal/observe/metrics"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/sandbox"
	"github.com/kilnvm/kiln/node/internal/sandbox/pool"
	"github.com/kilnvm/kiln/node/internal/secret"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates"
	"github.com/kilnvm/kiln/node/internal/tenancy"
	"github.com/kilnvm/kiln/node/internal/tenancy/signon"
	"github.com/kilnvm/kiln/node/internal/tenancy/usage"
	"github.com/kilnvm/kiln/node/internal/webhook"
)

// Config is what the routes lead to.
type Config struct {
	DB        *state.DB
	Sandboxes *sandbox.Manager
	Directory *sandbox.Directory
	Volumes   *sandbox.Volumes
	Pools     *pool.Set
	Secrets   *secret.Service
	Egress    *egress.Service
	Catalog   *templates.Catalog
	Tenants   *tenancy.Registry
	Usage     *usage.Ledger
	Describe  func() api.Node
	Webhooks  *webhook.Service
	SignOn    *signon.Service
	Refusals  *admission.Refusals
	Metrics   *metrics.Registry
	Audit     *audit.Trail
	Recent    *activity.Recent
	// Ready says why the node starts no VM, if it does not.
	Ready func() error
	// Rewrap brings a tenant's data keys under the latest version of its key in a KMS.
	Rewrap func(ctx context.Context, tenant string) (api.Rewrapped, error)
	// Issuer is nil on a node that gives sandboxes no identity.
	Issuer *identity.Issuer
	// Fleet is nil outside one.
	Fleet *fleet.Fleet
	// Appliance is nil on any other host.
	Appliance *appliance.Appliance
	// PortURL is where a sandbox's ports are served, with api.PortMark for the port.
	PortURL func(id string) string
	Ports   api.Ports
	Log     *slog.Logger
	// Stopping ends when the node begins to stop, and takes open streams with it.
	Stopping context.Context
}

// Server is an http.Handler.
type Server struct {
	Config
	mux       *http.ServeMux
	huma      huma.API
	forwarder *fleet.Forwarder
	// routes has the route of each of mux's patterns.
	routes map[string]route
	held   heldOutput
}

const maxBody = jsonbound.MaxBytes

// New registers every route.
func New(config Config) *Server {
	s := &Server{Config: config, mux: http.NewServeMux(), routes: map[string]route{}}
	s.held.byTenant = map[string]int{}
	if s.Fleet != nil {
		s.forwarder = s.Fleet.Forwarder("v1", s)
	}
	settings := huma.DefaultConfig("Kiln", "1")
	settings.Info.Description = "Sandboxes for AI agents, as microVMs."
	settings.CreateHooks, settings.DocsPath, settings.SchemasPath = nil, "", ""
	settings.Components.SecuritySchemes = map[string]*huma.SecurityScheme{"key": {Type: "http", Scheme: "bearer"}}
	settings.Security = []map[string][]string{{"key": {}}}
	format := huma.Format{Marshal: huma.DefaultJSONFormat.Marshal, Unmarshal: func(data []byte, v any) error {
		if err := jsonbound.Check(data); err != nil {
			return err
		}
		return json.Unmarshal(bytes.TrimPrefix(data, bom), v)
	}}
	settings.Formats = map[string]huma.Format{"application/json": format, "json": format}
	s.huma = humago.New(s.mux, settings)
	s.add(route{pattern: "GET /openapi.json", open: true}) // huma serves it

	s.sandboxRoutes()
	s.checkpointRoutes()
	s.historyRoutes()
	s.processRoutes()
	s.fileRoutes()
	s.volumeRoutes()
	s.loadRoutes()
	s.templateRoutes()
	s.poolRoutes()
	s.nodeRoutes()
	s.clusterRoutes()
	s.hostRoutes()
	s.egressRoutes()
	s.secretRoutes()
	s.ingressRoutes()
	s.tenantRoutes()
	s.identityRoutes()
	s.signOnRoutes()
	s.webhookRoutes()
	s.activityRoutes()
	s.auditRoutes()
	s.mux.HandleFunc(s.add(route{pattern: "/", scope: api.ScopeReadOnly}), func(w http.ResponseWriter, r *http.Request) {
		writeProblem(w, api.Errorf(api.CodeNotFound, "there is no route %s %.200q; /openapi.json lists them", r.Method, r.URL.Path))
	})

	// A request is checked for mistyped fields, but an answer may gain some.
	for name, schema := range settings.Components.Schemas.Map() {
		if !strings.HasSuffix(name, "Request") {
			schema.AdditionalProperties = true
		}
	}
	return s
}

var bom = []byte("\ufeff")

// OpenAPI describes the routes.
func (s *Server) OpenAPI() *huma.OpenAPI { return s.huma.OpenAPI() }

type callerKey struct{}

func caller(ctx context.Context) *state.Key { return ctx.Value(callerKey{}).(*state.Key) }

func tenant(ctx context.Context) string { return caller(ctx).Tenant }

// A route describes one operation.
type route struct {
	pattern string // "METHOD /path"
	id      string
	// scope is the narrowest that may use the route. Only an open route, which needs no
	// key, has none.
	scope api.Scope
	open  bool
	// audited puts an open route in the trail.
	audited bool
	// wakes means that the route reaches into the guest, and so resumes a sandbox that
	// has api.Lifecycle.AutoResume. Such a route is never read-only: it could read the
	// tokens in the guest's files.
	wakes   bool
	summary string
	status  int // of success, if it is not the usual one
	// request and response describe bodies that are not one JSON value.
	request, response map[string]*huma.MediaType
}

// add notes who may use a route, and returns its pattern. It panics if the route does
// not say.
func (s *Server) add(r route) string {
	if r.open == slices.Contains(widening, r.scope) || r.wakes && (r.open || r.scope == api.ScopeReadOnly) {
		panic("httpapi: " + r.pattern + " must be open or have a scope, and one that may write if it wakes a guest")
	}
	s.routes[r.pattern] = r
	return r.pattern
}

func register[I, O any](s *Server, r route, handle func(context.Context, *I) (*O, error)) {
	method, path, _ := strings.Cut(s.add(r), " ")
	op := huma.Operation{
		Method: method, Path: path, OperationID: r.id, Summary: r.summary, DefaultStatus: r.status,
		MaxBodyBytes: maxBody, BodyReadTimeout: time.Minute,
	}
	if r.response != nil {
		op.Responses = map[string]*huma.Response{"200": {Description: "OK", Content: r.response}}
	}
	if r.open {
		op.Security = []map[string][]string{{}}
	} else {
		op.Extensions = map[string]any{"x-kiln-scope": r.scope}
	}
	huma.Register(s.huma, op, func(ctx context.Context, input *I) (*O, error) {
		output, err := handle(ctx, input)
		if err != nil {
			followMove(ctx, err)
			return nil, (*Problem)(s.problem(ctx, err))
		}
		return output, nil
	})
	// Told of a body beforehand, huma would read all of it into memory.
	if r.request != nil {
		item := s.OpenAPI().Paths[path]
		map[string]*huma.Operation{http.MethodPost: item.Post, http.MethodPut: item.Put}[method].RequestBody = &huma.RequestBody{Content: r.request}
	}
}

// body is an answer of one JSON value.
type body[T any] struct{ Body T }

func answer[T any](value T, err error) (*body[T], error) { return &body[T]{value}, err }

// nothing is an empty answer.
type nothing struct{}

// orZero reads a request body that may be left out.
func orZero[T any](value *T) T {
	if value == nil {
		value = new(T)
	}
	return *value
}

// problem classifies an error, and logs those that are the node's own fault.
func (s *Server) problem(ctx context.Context, err error) *api.Error {
	if cause := accessLost(ctx); cause != nil {
		return cause
	}
	p := problem.From(err, api.CodeInternal)
	s.Refusals.Note(p.Code)
	if p.Status == http.StatusInternalServerError && ctx.Err() == nil {
		s.Log.ErrorContext(ctx, "a request failed", "error", p.Detail)
	}
	return s.nameOldest(ctx, s.explainDeletion(ctx, sandboxNamed(ctx), p))
}

// Problem is api.Error as huma wants an error.
type Problem api.Error

func (p *Problem) Error() string { return p.Detail }

// GetHeaders implements huma.HeadersError.
func (p *Problem) GetHeaders() http.Header {
	header := http.Header{}
	if p.RetryAfterSeconds > 0 {
		header.Set("Retry-After", strconv.FormatInt(p.RetryAfterSeconds, 10))
	}
	// The next try to confirm a config needs a new connection.
	if p.Code == api.CodeHostBusy {
		header.Set("Connection", "close")
	}
	return header
}

// GetStatus implements huma.StatusError.
func (p *Problem) GetStatus() int { return p.Status }

// ContentType implements huma.ContentTypeFilter.
func (p *Problem) ContentType(string) string { return api.MediaProblem }

func writeProblem(w http.ResponseWriter, p *api.Error) {
	w.Header().Set("Content-Type", api.MediaProblem)
	if p.Status == http.StatusUnauthorized {
		w.Header().Set("WWW-Authenticate", "Bearer")
	}
	if p.RetryAfterSeconds > 0 {
		w.Header().Set("Retry-After", strconv.FormatInt(p.RetryAfterSeconds, 10))
	}
	w.WriteHeader(p.Status)
	_ = json.NewEncoder(w).Encode(p)
}

// huma makes its own errors, for requests that do not fit their schema, through a
// package variable.
func init() {
	huma.NewError = func(status int, message string, causes ...error) huma.StatusError {
		for _, cause := range causes[:min(len(causes), 5)] {
			// The value is left out: it may be large, or somebody's secret.
			if detail, ok := cause.(*huma.ErrorDetail); ok { //nolint:errorlint // huma does not wrap these
				message += fmt.Sprintf("; %s: %s", detail.Location, detail.Message)
			} else if cause != nil {
				message += "; " + cause.Error()
			}
		}
		code := api.CodeInvalidRequest
		if status == http.StatusRequestEntityTooLarge {
			code = api.CodeTooLarge
		} else if status >= http.StatusInternalServerError {
			code = api.CodeInternal
		}
		return (*Problem)(api.Errorf(code, "%.2000s (see /openapi.json)", message))
	}
}
