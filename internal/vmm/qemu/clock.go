package qemu

import (
	"bytes"
	"encoding/binary"
	"errors"
	"time"
)

// Clocksource implements vmm.Driver.
func (*Driver) Clocksource() string { return "tsc" }

// CanSleep implements vmm.Driver.
func (*Driver) CanSleep(string, time.Time) error { return nil }

// timerSection is the name, instance and version of the part of the state that has the machine's clocks.
// They follow it: the time-stamp counter, a word that is not used, and nanoseconds.
const timerSection = "\x05timer" + "\x00\x00\x00\x00" + "\x00\x00\x00\x02"

// moveClocks returns the edit of a state that adds the time since a guest fell asleep, if it has. QEMU
// has no command for that.
func (d *Driver) moveClocks(asleep time.Time) func(state []byte) error {
	return func(state []byte) error {
		if asleep.IsZero() {
			return nil
		}
		// A guest's memory comes first, and may hold anything.
		at := bytes.LastIndex(state, []byte(timerSection))
		if at < 0 || len(state) < at+len(timerSection)+24 {
			return errors.New("this QEMU's state has its clocks in an unknown form")
		}
		clocks, slept := state[at+len(timerSection):], max(time.Since(asleep), 0)
		for offset, more := range map[int]int64{0: slept.Milliseconds() * d.tscKHz, 16: slept.Nanoseconds()} {
			binary.BigEndian.PutUint64(clocks[offset:], binary.BigEndian.Uint64(clocks[offset:])+uint64(more))
		}
		return nil
	}
}
