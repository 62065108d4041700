package clock

import (
	"time"

	"github.com/kilnvm/kiln/internal/uptime"
)

// Host is what the kernel says of its clock.
type Host struct {
	// BootID is empty if it is not known.
	BootID string
	// Booted is the time of day less the uptime. It changes only when the clock is set.
	Booted       time.Time
	Synchronised bool
}

// ThisHost asks the kernel.
func ThisHost() Host {
	return Host{BootID: uptime.BootID(), Booted: time.Now().Round(0).Add(-uptime.Now()), Synchronised: uptime.Synchronised()}
}
