package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/kilnvm/kiln/api"
)

// State is how a node stands at a scrape.
type State struct {
	Node    api.Node
	Members []api.ClusterNode // none outside a fleet
	Pools   []api.Pool
	// Unstored counts the sandboxes of which the store lacks a change.
	Unstored int
	// Outdated counts those on an earlier VMM than the node's.
	Outdated int
}

// Watch has each scrape ask for the node's state.
func (r *Registry) Watch(state func() State) { r.registry.MustRegister(collector(state)) }

type collector func() State

// Describe names nothing, so the registry takes the metrics as they come.
func (collector) Describe(chan<- *prometheus.Desc) {}

type emitter chan<- prometheus.Metric

func (e emitter) gauge(name, help string, value int64, labels prometheus.Labels) {
	e <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, nil, labels), prometheus.GaugeValue, float64(value))
}

func (e emitter) counter(name, help string, value int64, labels prometheus.Labels) {
	e <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, nil, labels), prometheus.CounterValue, float64(value))
}

func (c collector) Collect(out chan<- prometheus.Metric) {
	emit := emitter(out)
	gauge := func(name, help string, value int, labels prometheus.Labels) {
		emit.gauge(name, help, int64(value), labels)
	}
	s := c()
	n := s.Node
	gauge("kiln_node_info", "Always 1.", 1, prometheus.Labels{"node": n.ID, "version": n.Version, "vmm": n.Platform.VMM, "acceleration": n.Acceleration})
	gauge("kiln_node_warnings", "What `kiln status` warns of.", len(n.Warnings), nil)
	gauge("kiln_spare_slots", "Places for a VM that are prepared.", n.Spares.Ready, nil)
	gauge("kiln_waiting_requests", "Requests that wait for room.", n.Waiting, nil)
	gauge("kiln_unstored_sandboxes", "Sandboxes of which the store lacks a snapshot or a change.", s.Unstored, nil)
	gauge("kiln_outdated_sandboxes", "Sandboxes that run, or would resume, on an earlier Firecracker than the node's.", s.Outdated, nil)
	gauge("kiln_sleeping_sandboxes", "Running sandboxes that sleep.", n.Asleep, nil)
	for state, count := range n.Sandboxes {
		gauge("kiln_sandboxes", "Sandboxes on this node.", count, prometheus.Labels{"state": string(state)})
	}
	for name, r := range map[string]api.Resource{"kiln_cpus": n.Capacity.CPU, "kiln_memory_bytes": n.Capacity.Memory, "kiln_disk_bytes": n.Capacity.Disk} {
		for figure, value := range map[string]int64{"total": r.Total, "reserved": r.Reserved, "used": r.Used, "admissible": r.Admissible} {
			emit.gauge(name, "Capacity, as `kiln status` shows it.", value, prometheus.Labels{"figure": figure})
		}
	}
	for _, code := range []api.Code{api.CodeNoCapacity, api.CodeMemoryPressure, api.CodeDiskPressure} {
		emit.counter("kiln_refusals_total", "Requests refused for lack of room.", int64(n.Refused[code]), prometheus.Labels{"code": string(code)})
	}
	emit.hardware(n.Hardware)

	ready, target := 0, 0
	for _, pool := range s.Pools {
		ready, target = ready+pool.Ready, target+pool.Target
	}
	gauge("kiln_pool_guests", "Guests of all warm pools.", ready, prometheus.Labels{"figure": "ready"})
	gauge("kiln_pool_guests", "Guests of all warm pools.", target, prometheus.Labels{"figure": "target"})

	members := map[api.NodeState]int{}
	for _, member := range s.Members {
		members[member.State]++
	}
	for _, state := range []api.NodeState{api.NodeStarting, api.NodeReady, api.NodeCordoned, api.NodeDraining, api.NodeStopping, api.NodeDown} {
		gauge("kiln_fleet_nodes", "The fleet's nodes, as this one sees them.", members[state], prometheus.Labels{"state": string(state)})
	}
}
