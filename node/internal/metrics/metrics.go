// Package metrics is what a node tells Prometheus. No label takes its value from a
// request, so the number of series is fixed.
package metrics

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/kilnvm/kiln/internal/phase"
)

// Registry serves the metrics of one node.
type Registry struct {
	http.Handler
	creates, phases *prometheus.HistogramVec
}

// New returns a registry in which nothing has happened yet.
func New() *Registry {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	histogram := func(name, help string, labels ...string) *prometheus.HistogramVec {
		return promauto.With(registry).NewHistogramVec(prometheus.HistogramOpts{
			Namespace: "kiln", Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.00025, 2, 18),
		}, labels)
	}
	return &Registry{
		Handler: promhttp.HandlerFor(registry, promhttp.HandlerOpts{}),
		creates: histogram("create_seconds", "How long a create took inside the node.", "started_from"),
		phases:  histogram("create_phase_seconds", "How long each phase of a create took.", "started_from", "phase"),
	}
}

// Created counts a create that made a sandbox.
func (r *Registry) Created(startedFrom string, phases phase.List) {
	r.creates.WithLabelValues(startedFrom).Observe(phases.Total().Seconds())
	for _, p := range phases {
		r.phases.WithLabelValues(startedFrom, p.Name).Observe(p.Duration.Seconds())
	}
}
