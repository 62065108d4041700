package tracing

import (
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestTheVariables(t *testing.T) {
	for variables, want := range map[string]string{
		"":                                  "off",
		"EXPORTER_OTLP_ENDPOINT=URL":        "on",
		"EXPORTER_OTLP_TRACES_ENDPOINT=URL": "on",
		"EXPORTER_OTLP_ENDPOINT=URL EXPORTER_OTLP_PROTOCOL=grpc":      "on",
		"EXPORTER_OTLP_ENDPOINT=URL SDK_DISABLED=true":                "off",
		"EXPORTER_OTLP_ENDPOINT=URL TRACES_EXPORTER=none":             "off",
		"EXPORTER_OTLP_ENDPOINT=URL TRACES_SAMPLER=always_off":        "off",
		"EXPORTER_OTLP_ENDPOINT=URL EXPORTER_OTLP_PROTOCOL=http/json": "http/protobuf or grpc",
		"TRACES_EXPORTER=zipkin":                                      "otlp or none",
	} {
		t.Run(variables, func(t *testing.T) {
			for variable := range strings.FieldsSeq(variables) {
				name, value, _ := strings.Cut(variable, "=")
				t.Setenv("OTEL_"+name, strings.Replace(value, "URL", "http://127.0.0.1:1", 1))
			}
			base, stop, err := Open(t.Context(), "node", "1", slog.New(slog.DiscardHandler))
			defer stop()
			_, span := Serve(httptest.NewRequestWithContext(base, http.MethodGet, "/", nil), "a")
			got := map[bool]string{true: "on", false: "off"}[span.IsRecording()]
			if err != nil {
				got = err.Error()
			}
			if !strings.HasSuffix(got, want) {
				t.Errorf("got %s, want %s", got, want)
			}
		})
	}
}

// The collector never answers and is never given up, so whatever waited for it would hang.
func TestNothingWaitsForASilentCollector(t *testing.T) {
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()
	t.Setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://"+silent.Addr().String())
	t.Setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "86400000")
	t.Setenv("OTEL_BSP_EXPORT_TIMEOUT", "86400000")
	base, stop, err := Open(t.Context(), "node", "1", slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	defer stop()
	r := httptest.NewRequestWithContext(base, http.MethodGet, "/", nil)
	for range 10_000 {
		_, span := Serve(r, "a")
		if !span.IsRecording() {
			t.Fatal("nothing is traced")
		}
		span.End()
	}
}
