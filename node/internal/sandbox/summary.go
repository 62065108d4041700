package sandbox

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/state"
)

// records returns those of this node's sandboxes that exist: a tenant's, or with no tenant all.
func (d *Directory) records(tenant string) (records []*state.Sandbox) {
	for _, sb := range d.recorder.table.all() {
		if record := sb.get(); record.State != state.Deleted && (tenant == "" || record.Tenant == tenant) {
			records = append(records, record)
		}
	}
	return records
}

// Count tallies a tenant's sandboxes by state, or with no tenant everyone's.
func (d *Directory) Count(tenant string) map[api.State]int {
	count := map[api.State]int{api.StateRunning: 0, api.StatePaused: 0, api.StateFailed: 0}
	for _, record := range d.records(tenant) {
		count[record.State]++
	}
	return count
}

// Asleep counts a tenant's sleepers, or with no tenant everyone's.
func (d *Directory) Asleep(tenant string) int {
	return len(slices.DeleteFunc(d.recorder.table.all(), func(sb *sandbox) bool { return sb.loan() == nil || tenant != "" && sb.get().Tenant != tenant }))
}

// Unstored counts the sandboxes of which something is still to go to the store.
func (d *Directory) Unstored() int {
	return len(slices.DeleteFunc(d.recorder.table.all(), func(sb *sandbox) bool { return !d.uploader.isBehind(sb.get()) }))
}

// Outdated counts the sandboxes that run, or would resume, on an earlier VMM than the node's.
func (d *Directory) Outdated() int {
	own := d.recorder.launcher.Host.Driver.Platform()
	return len(slices.DeleteFunc(d.records(""), func(record *state.Sandbox) bool {
		return record.Pause != nil && record.Pause.DiskOnly || !vmm.Platform(record.Platform).Outdated(record.State, own)
	}))
}

// Warnings says when the clock holds back expiry, what waits for room, when the disk has failed,
// and what to delete when it is low.
func (d *Directory) Warnings() (warnings []string) {
	if now := d.clock.Read(); now.Doubt() != "" {
		held := 0
		for _, record := range d.records("") {
			deadline := d.expiry.DeadlineOf(record, d.recorder.room.tenants.Record(record.Tenant))
			if at := deadline.At(now); !at.IsZero() && at.Before(now.Now) && !deadline.Passed(now) {
				held++
			}
		}
		if held > 0 {
			warnings = append(warnings, fmt.Sprintf("expiry is held for %d of the sandboxes, since %s; it goes on once a time daemon keeps the clock steady, or the node has itself measured the whole time", held, now.Doubt()))
		}
	}
	waiting := map[api.PressureCause]int{}
	for _, record := range d.records("") {
		if p := record.Pressure; p != nil && p.Action != api.PressureSlowed {
			waiting[p.Cause]++
		}
	}
	for _, cause := range []api.PressureCause{api.PressureDisk, api.PressureMemory} {
		if waiting[cause] > 0 {
			warnings = append(warnings, fmt.Sprintf("%s, so %d of the sandboxes are held or paused; they go on when there is room", shortages[cause], waiting[cause]))
		}
	}
	if err := d.recorder.room.gate.DiskFailure(); err != nil {
		warnings = append(warnings, err.Error())
	}
	if d.recorder.room.gate.DiskIsLow() {
		if oldest := d.Oldest(""); oldest != "" {
			warnings = append(warnings, "the disk is low, and new work is refused at its reserve; "+oldest)
		}
	}
	return warnings
}

// Oldest names the sandboxes that have been paused or failed for longest: a tenant's, or
// with no tenant everyone's. It is empty if there are none.
func (d *Directory) Oldest(tenant string) string {
	const named = 5
	records := slices.DeleteFunc(d.records(tenant), func(record *state.Sandbox) bool { return !record.Stopped() })
	if len(records) == 0 {
		return ""
	}
	slices.SortFunc(records, func(a, b *state.Sandbox) int { return a.StoppedAt().Compare(b.StoppedAt()) })
	var names []string
	for _, record := range records[:min(len(records), named)] {
		facts := []string{fmt.Sprintf("%s since %s", record.State, record.StoppedAt().Format(time.DateOnly))}
		if bytes := record.Level().StoredBytes; bytes > 0 {
			facts = append(facts, size.Format(bytes))
		}
		if tenant == "" {
			facts = append(facts, "tenant "+record.Tenant)
		}
		names = append(names, fmt.Sprintf("%s (%s)", record.ID, strings.Join(facts, ", ")))
	}
	return fmt.Sprintf("the oldest paused or failed sandboxes on node %s are %s", d.recorder.db.NodeID, strings.Join(names, ", "))
}
