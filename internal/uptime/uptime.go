// Package uptime reads the time since the host's boot.
package uptime

import (
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Now is the same for all processes, cannot be set, and goes on while a process is
// stopped or the host suspended. Go's own monotonic clock leaves out the latter. Only a
// simulation replaces it.
var Now = func() time.Duration {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_BOOTTIME, &now); err != nil {
		panic(err) // every Linux has this clock
	}
	return time.Duration(now.Nano())
}

// BootID names the host's present boot. It is empty if that is not known.
var BootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
})
