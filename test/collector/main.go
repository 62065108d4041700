// Command collector is the OpenTelemetry Collector's OTLP receiver, for the tests of traces. It
// listens for HTTP on the address that it is given, and prints each span as a line of JSON. It is
// a module of its own, so that Kiln's does not depend on the Collector.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"sync"

	"go.opentelemetry.io/collector/component"
	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/consumer"
	"go.opentelemetry.io/collector/pdata/ptrace"
	"go.opentelemetry.io/collector/receiver"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
)

func main() {
	ctx, factory := context.Background(), otlpreceiver.NewFactory()
	config := factory.CreateDefaultConfig()
	check(confmap.NewFromStringMap(map[string]any{"protocols": map[string]any{"http": map[string]any{"endpoint": os.Args[1]}}}).Unmarshal(&config))
	printer, err := consumer.NewTraces(printSpans)
	check(err)
	settings := receiver.Settings{ID: component.NewID(factory.Type()), TelemetrySettings: componenttest.NewNopTelemetrySettings()}
	r, err := factory.CreateTraces(ctx, settings, config, printer)
	check(err)
	check(r.Start(ctx, componenttest.NewNopHost()))
	select {}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

var printing sync.Mutex

func printSpans(_ context.Context, traces ptrace.Traces) error {
	printing.Lock()
	defer printing.Unlock()
	for _, resource := range traces.ResourceSpans().All() {
		for _, scope := range resource.ScopeSpans().All() {
			for _, s := range scope.Spans().All() {
				check(json.NewEncoder(os.Stdout).Encode(map[string]any{
					"trace": s.TraceID().String(), "id": s.SpanID().String(), "parent": s.ParentSpanID().String(), "name": s.Name(),
					"resource": resource.Resource().Attributes().AsRaw(), "attributes": s.Attributes().AsRaw(),
				}))
			}
		}
	}
	return nil
}
