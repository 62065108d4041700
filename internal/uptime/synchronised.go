package uptime

import "golang.org/x/sys/unix"

// unboundedError is the kernel's estimate, in microseconds, when no daemon keeps the time.
// Unlike the flag STA_UNSYNC, it does not depend on whether that daemon also keeps the RTC.
const unboundedError = 16_000_000

// Synchronised reports whether a daemon keeps the time of day.
func Synchronised() bool {
	var state unix.Timex
	_, err := unix.Adjtimex(&state)
	return err == nil && state.Maxerror < unboundedError
}
