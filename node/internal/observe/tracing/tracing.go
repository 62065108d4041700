// Package tracing sends OpenTelemetry traces of a node's requests. The tracer travels in the
// context of the node's servers, so a node with none pays only a lookup.
package tracing

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"strings"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/resource"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"
	"golang.org/x/time/rate"
)

// lastExport is how long a stopping node waits for its collector.
const lastExport = time.Second

// Open reads the standard variables. It returns a context for the node's servers, which has a
// tracer if those name a collector. Spans wait in a bounded queue, and are dropped when that is full.
func Open(ctx context.Context, node, version string, log *slog.Logger) (base context.Context, stop func(), err error) {
	exporter, err := newExporter(ctx)
	if exporter == nil || err != nil {
		return context.Background(), func() {}, err
	}
	complaints := &rate.Sometimes{Interval: time.Minute}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) {
		complaints.Do(func() { log.Warn("traces are being lost", "error", err) })
	}))
	self, err := resource.New(ctx, resource.WithHost(), resource.WithTelemetrySDK(), resource.WithAttributes(
		attribute.String("service.name", "kiln"), attribute.String("service.version", version), attribute.String("service.instance.id", node),
	), resource.WithFromEnv())
	if err != nil {
		log.Warn("traces lack some of their attributes; check OTEL_RESOURCE_ATTRIBUTES", "error", err)
	}
	provider := sdk.NewTracerProvider(sdk.WithBatcher(exporter), sdk.WithResource(self))
	return context.WithValue(context.Background(), tracerKey{}, provider.Tracer("kiln")), func() {
		ctx, cancel := context.WithTimeout(context.Background(), lastExport)
		defer cancel()
		_ = provider.Shutdown(ctx)
	}, nil
}

// newExporter returns nil if nothing is to be sent.
func newExporter(ctx context.Context) (sdk.SpanExporter, error) {
	setting := func(name string) string {
		return cmp.Or(os.Getenv("OTEL_EXPORTER_OTLP_TRACES_"+name), os.Getenv("OTEL_EXPORTER_OTLP_"+name))
	}
	switch kind := os.Getenv("OTEL_TRACES_EXPORTER"); {
	case strings.EqualFold(os.Getenv("OTEL_SDK_DISABLED"), "true"), kind == "none", kind == "" && setting("ENDPOINT") == "":
		return nil, nil
	case kind != "" && kind != "otlp":
		return nil, fmt.Errorf("OTEL_TRACES_EXPORTER is %q; set it to otlp or none", kind)
	}
	switch protocol := setting("PROTOCOL"); protocol {
	case "", "http/protobuf":
		return otlptracehttp.New(ctx)
	case "grpc":
		return otlptracegrpc.New(ctx)
	default:
		return nil, fmt.Errorf("OTEL_EXPORTER_OTLP_PROTOCOL is %q; set it to http/protobuf or grpc", protocol)
	}
}

type tracerKey struct{}

// Serve begins the span of a request, within the span of its context or else of its header.
func Serve(r *http.Request, name string) (*http.Request, trace.Span) {
	ctx, kind := r.Context(), trace.SpanKindInternal
	tracer, on := ctx.Value(tracerKey{}).(trace.Tracer)
	if !on {
		return r, noop.Span{}
	}
	if !trace.SpanContextFromContext(ctx).IsValid() {
		ctx, kind = propagation.TraceContext{}.Extract(ctx, propagation.HeaderCarrier(r.Header)), trace.SpanKindServer
	}
	ctx, span := tracer.Start(ctx, name, trace.WithSpanKind(kind))
	return r.WithContext(ctx), span
}

// Follow is Serve for a call between nodes, which has a span only if its caller has one.
func Follow(r *http.Request, name string) (*http.Request, trace.Span) {
	if r.Header.Get("Traceparent") == "" {
		return r, noop.Span{}
	}
	return Serve(r, name)
}

// Pass has the node that gets a request go on with the trace of its context, if there is one.
func Pass(r *http.Request) {
	propagation.TraceContext{}.Inject(r.Context(), propagation.HeaderCarrier(r.Header))
}

// Answered notes a span's status. Only the node's own failures are errors.
func Answered(span trace.Span, status int) {
	if span.SetAttributes(attribute.Int("http.response.status_code", status)); status >= http.StatusInternalServerError {
		span.SetStatus(codes.Error, http.StatusText(status))
	}
}
