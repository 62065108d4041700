package sandbox

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
	"github.com/kilnvm/kiln/node/internal/sandbox/clock"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A deadline is a sandbox's timeout while it runs, and else its retention. One with no
// length never passes.
type deadline struct {
	from   time.Time
	length time.Duration
}

func (d deadline) passed(now clock.Reading) bool {
	return d.length > 0 && now.Since(d.from) >= d.length
}

// at is zero for a deadline that never passes.
func (d deadline) at(now clock.Reading) time.Time {
	if d.length == 0 {
		return time.Time{}
	}
	return now.Adjust(d.from).Add(d.length).UTC()
}

// retentionOf takes the most specific setting. Zero means for ever.
func retentionOf(record *state.Sandbox, tenant state.Tenant, node time.Duration) time.Duration {
	return max(cmp.Or(seconds(record.RetentionSeconds), seconds(tenant.RetentionSeconds), node), 0)
}

func deadlineOf(record *state.Sandbox, tenant state.Tenant, nodeRetention time.Duration) deadline {
	switch {
	case record.State == api.StateRunning && !record.ExpiresAt.IsZero():
		timeout := seconds(record.TimeoutSeconds)
		return deadline{record.ExpiresAt.Add(-timeout), timeout}
	case !record.Stopped() || tenant.Suspended:
		return deadline{}
	case record.LostOn != "" || pausedWithHost(record):
		return deadline{} // it is meant to run, and waits for a node
	}
	// A suspension may have outlasted the retention, which then starts afresh.
	from := slices.MaxFunc([]time.Time{record.StoppedAt(), record.RetainedFrom, tenant.ReinstatedAt}, time.Time.Compare)
	return deadline{from, retentionOf(record, tenant, nodeRetention)}
}

// view is a sandbox as the API shows it under the present settings.
func (m *Manager) view(record *state.Sandbox) api.Sandbox {
	view, tenant := record.View(), m.Tenants.Record(record.Tenant)
	view.EffectiveRetentionSeconds = int64(retentionOf(record, tenant, m.Retention).Seconds())
	view.ExpiresAt = deadlineOf(record, tenant, m.Retention).at(m.Clock.Read())
	if record.Pause != nil {
		view.Durability = m.durability(*record.Pause)
	}
	return view
}

// Warnings says when the clock holds back expiry, and what to delete when the disk is low.
func (m *Manager) Warnings() (warnings []string) {
	if now := m.Clock.Read(); now.Doubt() != "" {
		held := 0
		for _, sb := range m.all() {
			record := sb.get()
			if d := deadlineOf(record, m.Tenants.Record(record.Tenant), m.Retention); d.length > 0 && d.at(now).Before(now.Now) && !d.passed(now) {
				held++
			}
		}
		if held > 0 {
			warnings = append(warnings, fmt.Sprintf("expiry is held for %d of the sandboxes, since %s; it goes on once a time daemon keeps the clock steady, or the node has itself measured the whole time", held, now.Doubt()))
		}
	}
	if m.Gate.DiskIsLow() {
		if oldest := m.Oldest(""); oldest != "" {
			warnings = append(warnings, "the disk is low, and new work is refused at its reserve; "+oldest)
		}
	}
	return warnings
}

// Oldest names the sandboxes that have been paused or failed for longest: a tenant's, or
// with no tenant everyone's. It is empty if there are none.
func (m *Manager) Oldest(tenant string) string {
	const named = 5
	var records []*state.Sandbox
	for _, sb := range m.all() {
		if record := sb.get(); record.Stopped() && (tenant == "" || record.Tenant == tenant) {
			records = append(records, record)
		}
	}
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
	return fmt.Sprintf("the oldest paused or failed sandboxes on node %s are %s", m.DB.NodeID, strings.Join(names, ", "))
}
