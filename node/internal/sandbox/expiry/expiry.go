// Package expiry says when a sandbox times out, when its retention ends, and which of its
// rolling checkpoints go. It only computes, from a record, the settings and a clock's reading.
package expiry

import (
	"cmp"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/sandbox/clock"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Policy has the node's settings.
type Policy struct {
	// Retention is how long a sandbox is kept once it is paused or has failed, unless it or
	// its tenant says otherwise. Zero means for ever.
	Retention time.Duration
	// CheckpointRetention is how long rolling checkpoints are kept, but for the newest.
	CheckpointRetention time.Duration
}

// The reasons in the events of a deadline that has passed.
const (
	TimedOut       = "it timed out"
	RetentionEnded = "its retention ended"
)

// A Deadline is a sandbox's timeout while it runs, and else its retention. One with no
// length never passes.
type Deadline struct {
	from   time.Time
	length time.Duration
}

// Passed reports that the whole length has surely gone by.
func (d Deadline) Passed(now clock.Reading) bool {
	return d.length > 0 && now.Since(d.from) >= d.length
}

// At is zero for a deadline that never passes.
func (d Deadline) At(now clock.Reading) time.Time {
	if d.length == 0 {
		return time.Time{}
	}
	return now.Adjust(d.from).Add(d.length).UTC()
}

// RetentionOf takes the most specific setting. Zero means for ever.
func (p Policy) RetentionOf(record *state.Sandbox, tenant state.Tenant) time.Duration {
	return max(cmp.Or(seconds(record.RetentionSeconds), seconds(tenant.RetentionSeconds), p.Retention), 0)
}

// DeadlineOf returns a sandbox's next deadline.
func (p Policy) DeadlineOf(record *state.Sandbox, tenant state.Tenant) Deadline {
	switch {
	case record.State == api.StateRunning && !record.ExpiresAt.IsZero():
		timeout := seconds(record.TimeoutSeconds)
		return Deadline{record.ExpiresAt.Add(-timeout), timeout}
	case !record.Stopped() || tenant.Suspended:
		return Deadline{}
	case record.LostOn != "" || record.PausedWithHost():
		return Deadline{} // it is meant to run, and waits for a node
	}
	// A suspension may have outlasted the retention, which then starts afresh.
	from := slices.MaxFunc([]time.Time{record.StoppedAt(), record.RetainedFrom, tenant.ReinstatedAt}, time.Time.Compare)
	return Deadline{from, p.RetentionOf(record, tenant)}
}

func seconds(n int64) time.Duration { return time.Duration(n) * time.Second }
