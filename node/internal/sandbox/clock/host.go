package clock

import (
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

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

// unboundedError is the kernel's estimate, in microseconds, when no daemon keeps the time.
// Unlike the flag STA_UNSYNC, it does not depend on whether that daemon also keeps the RTC.
const unboundedError = 16_000_000

var bootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
})

// ThisHost asks the kernel.
func ThisHost() Host {
	var state unix.Timex
	_, err := unix.Adjtimex(&state)
	return Host{BootID: bootID(), Booted: time.Now().Round(0).Add(-uptime.Now()), Synchronised: err == nil && state.Maxerror < unboundedError}
}
