package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/kilnvm/kiln/api"
)

func (e emitter) hardware(h api.Hardware) {
	for _, a := range h.Arrays {
		for figure, count := range map[string]int{"wanted": a.Members, "working": a.Working} {
			e.gauge("kiln_array_members", "Disks of a stripe or a mirror.", int64(count), prometheus.Labels{"array": a.Name, "figure": figure})
		}
	}
	for _, d := range h.Drives {
		drive, critical := prometheus.Labels{"drive": d.Name, "serial": d.Serial}, int64(0)
		if d.Critical != "" {
			critical = 1
		}
		e.gauge("kiln_drive_used_percent", "Of the writes that an NVMe drive is rated for.", int64(d.PercentUsed), drive)
		e.gauge("kiln_drive_critical", "1 if an NVMe drive warns of its own state.", critical, drive)
		e.counter("kiln_drive_media_errors_total", "Data that an NVMe drive could not read back.", d.MediaErrors, drive)
	}
	if m := h.MemoryErrors; m != nil {
		for kind, count := range map[string]int64{"corrected": m.Corrected, "uncorrected": m.Uncorrected} {
			e.counter("kiln_memory_errors_total", "Errors of the host's memory.", count, prometheus.Labels{"kind": kind})
		}
	}
	if h.LastPanic != nil {
		e.gauge("kiln_last_panic_timestamp_seconds", "When the host booted after the last panic of its kernel.", h.LastPanic.FoundAt.Unix(), nil)
	}
}
