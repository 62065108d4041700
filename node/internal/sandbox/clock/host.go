package clock

import (
	"os"
	"strings"
	"sync"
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

var bootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
})

// ThisHost asks the kernel.
func ThisHost() Host {
	return Host{BootID: bootID(), Booted: time.Now().Round(0).Add(-uptime.Now()), Synchronised: uptime.Synchronised()}
}
