package httpapi

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/credential"
	"github.com/kilnvm/kiln/node/internal/fleet"
	"github.com/kilnvm/kiln/node/internal/observe/requestid"
	"github.com/kilnvm/kiln/node/internal/observe/tracing"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/state/ids"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
)

// An observer counts, traces and audits a call as its answer begins. So a client that has an
// answer is in the trail, and a stream is there while it lasts.
type observer struct {
	http.ResponseWriter
	server *Server
	ctx    context.Context
	entry  api.AuditEntry
	looks  bool
	span   trace.Span
}

type observerKey struct{}

func (s *Server) observe(w http.ResponseWriter, r *http.Request, route route) (*observer, *http.Request) {
	path := credential.Any.ReplaceAllString(r.URL.Path, "KEY") // given by mistake for its id
	r, span := tracing.Serve(r, route.pattern)
	o := &observer{ResponseWriter: w, server: s, span: span, ctx: r.Context(), entry: api.AuditEntry{
		Time: time.Now(), Request: requestid.Of(r.Context()), Client: r.RemoteAddr, Forwarded: fleet.Forwarded(r.Context()),
		Operation: cmp.Or(route.id, "other"), Method: fmt.Sprintf("%.16s", r.Method),
		Path: fmt.Sprintf("%.256s", path), File: fmt.Sprintf("%.256s", r.URL.Query().Get("path")),
	}}
	if id := sandboxOf(r); ids.Valid(id) {
		o.entry.Sandbox = id
	}
	if rest, ok := strings.CutPrefix(path, "/v1/volumes/"); ok {
		name, _, _ := strings.Cut(rest, "/")
		o.entry.Volume = fmt.Sprintf("%.128s", name)
	}
	o.looks = (r.Method == http.MethodGet || r.Method == http.MethodHead) && !route.wakes
	return o, r.WithContext(context.WithValue(r.Context(), observerKey{}, o))
}

// auditEntry is that of the call, for its handler to add to.
func auditEntry(ctx context.Context) *api.AuditEntry {
	return &ctx.Value(observerKey{}).(*observer).entry
}

func auditCaller(e *api.AuditEntry, key *state.Key) {
	e.Tenant, e.Key, e.Principal = key.Tenant, key.ID(), key.Principal
}

// auditVolume names the volume that a call is to make.
func auditVolume(ctx context.Context, name string) {
	auditEntry(ctx).Volume = fmt.Sprintf("%.128s", name)
}

// sandboxNamed returns the id in a call's path or query, if it is a valid one.
func sandboxNamed(ctx context.Context) string {
	if o, ok := ctx.Value(observerKey{}).(*observer); ok {
		return o.entry.Sandbox
	}
	return ""
}

func (o *observer) answered(status int) {
	if e := &o.entry; e.Status == 0 {
		took := time.Since(e.Time)
		e.Time, e.Status, e.Seconds = e.Time.UTC(), status, took.Round(time.Microsecond).Seconds()
		o.server.Metrics.Called(e.Operation, status, took)
		o.server.Audit.Record(o.ctx, *e, o.looks)
	}
}

// end follows the handler, which may not have answered.
func (o *observer) end() {
	o.answered(http.StatusInternalServerError)
	if e := &o.entry; o.span.IsRecording() {
		tracing.Answered(o.span, e.Status)
		o.span.SetAttributes(
			attribute.String("http.request.method", e.Method), attribute.String("url.path", e.Path),
			attribute.String("kiln.request", e.Request), attribute.String("kiln.tenant", e.Tenant), attribute.String("kiln.sandbox", e.Sandbox),
		)
	}
	o.span.End()
}

func (o *observer) Unwrap() http.ResponseWriter { return o.ResponseWriter }

func (o *observer) WriteHeader(status int) {
	if status >= http.StatusOK {
		o.answered(status)
	}
	o.ResponseWriter.WriteHeader(status)
}

func (o *observer) Write(p []byte) (int, error) {
	o.answered(http.StatusOK)
	return o.ResponseWriter.Write(p)
}

func (o *observer) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	o.answered(http.StatusSwitchingProtocols)
	return http.NewResponseController(o.ResponseWriter).Hijack()
}

func (s *Server) auditRoutes() {
	register(s, route{pattern: "GET /v1/audit", id: "read-audit", scope: api.ScopeOperator, summary: "Read this node's trail of calls, oldest first", response: linesOf[api.AuditEntry](s)},
		func(ctx context.Context, in *api.AuditOptions) (*huma.StreamResponse, error) {
			return stream(ctx, s, func(ctx context.Context, send func(api.AuditEntry) bool) error {
				return s.Audit.Read(ctx, *in, send)
			}), nil
		})
}
