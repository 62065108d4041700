// Package sleep says when a sandbox may sleep, and keeps the count of the room that sleepers give
// back and need again. Package sandbox acts.
package sleep

import (
	"cmp"
	"time"

	"github.com/kilnvm/kiln/api"
)

// A Policy is what holds for one sandbox.
type Policy struct {
	// After is how long it must be quiet. Zero means that it sleeps only to spare some sandbox a pause.
	After time.Duration
	Never bool
	Slack time.Duration
}

// PolicyOf takes a sandbox's own setting, or else its tenant's.
func PolicyOf(own api.Lifecycle, tenantSeconds int64) Policy {
	after, slack := cmp.Or(own.SleepAfterSeconds, tenantSeconds), *cmp.Or(own.TimerSlackSeconds, new(int64(api.DefaultTimerSlackSeconds)))
	return Policy{After: time.Duration(max(after, 0)) * time.Second, Never: after == api.NeverSleep, Slack: time.Duration(slack) * time.Second}
}

// Asked reports that its tenant wants it to sleep.
func (p Policy) Asked() bool { return p.After > 0 }

const (
	// Soon is the least quiet after which a guest sleeps.
	Soon = time.Second
	// unasked is the quiet after which one sleeps whose tenant has said nothing.
	unasked = 5 * time.Second
)

// WhenShort is how long it must be quiet while room is short.
func (p Policy) WhenShort() time.Duration {
	if p.Asked() {
		return Soon
	}
	return unasked
}
