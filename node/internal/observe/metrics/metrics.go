// Package metrics is what a node tells Prometheus. No label takes its value from a
// request or a guest, so the number of series is bounded.
package metrics

import (
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/phase"
)

// Registry serves the metrics of one node.
type Registry struct {
	http.Handler
	registry                          *prometheus.Registry
	creates, phases, callTimes, wakes *prometheus.HistogramVec
	calls, events, builds             *prometheus.CounterVec
	egress                            prometheus.Counter
}

// New returns a registry in which nothing has happened yet.
func New() *Registry {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	fine, coarse := prometheus.ExponentialBuckets(0.00025, 2, 18), prometheus.ExponentialBuckets(0.001, 4, 9)
	histogram := func(name, help string, buckets []float64, labels ...string) *prometheus.HistogramVec {
		return promauto.With(registry).NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}, labels)
	}
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return promauto.With(registry).NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	r := &Registry{
		Handler: promhttp.HandlerFor(registry, promhttp.HandlerOpts{}), registry: registry,
		creates:   histogram("kiln_create_seconds", "How long a create took inside the node.", fine, "started_from"),
		phases:    histogram("kiln_create_phase_seconds", "How long each phase of a create took.", fine, "started_from", "phase"),
		wakes:     histogram("kiln_wake_seconds", "How long a sleeping sandbox was wanted for, until it ran.", fine, "cause"),
		callTimes: histogram("kiln_api_call_seconds", "How long a call took until its answer began.", coarse, "operation"),
		calls:     counter("kiln_api_calls_total", "Calls to the API.", "operation", "status"),
		events:    counter("kiln_events_total", "Life-cycle events.", "type"),
		builds:    counter("kiln_builds_total", "Builds and pulls of templates that have ended.", "state"),
		egress:    counter("kiln_egress_bytes_total", "What sandboxes and builds have sent out.").WithLabelValues(),
	}
	// Prometheus sees no increase in a series that begins at one.
	r.events.WithLabelValues(api.EventFailed)
	r.builds.WithLabelValues(api.BuildFailed)
	return r
}

// Created counts a create that made a sandbox.
func (r *Registry) Created(startedFrom string, phases phase.List) {
	r.creates.WithLabelValues(startedFrom).Observe(phases.Total().Seconds())
	for _, p := range phases {
		r.phases.WithLabelValues(startedFrom, p.Name).Observe(p.Duration.Seconds())
	}
}

// Woke counts a wake.
func (r *Registry) Woke(cause string, took time.Duration) {
	r.wakes.WithLabelValues(cause).Observe(took.Seconds())
}

// Called counts a call. operation is a route's id.
func (r *Registry) Called(operation string, status int, took time.Duration) {
	r.calls.WithLabelValues(operation, strconv.Itoa(status)).Inc()
	r.callTimes.WithLabelValues(operation).Observe(took.Seconds())
}

// Happened counts a life-cycle event.
func (r *Registry) Happened(eventType string) { r.events.WithLabelValues(eventType).Inc() }

// Built counts a build that has ended.
func (r *Registry) Built(succeeded bool) {
	state := api.BuildFailed
	if succeeded {
		state = api.BuildSucceeded
	}
	r.builds.WithLabelValues(state).Inc()
}

// Sent counts egress.
func (r *Registry) Sent(bytes int64) { r.egress.Add(float64(bytes)) }
