package sleep

import (
	"testing"
	"time"
)

func TestWhatEndsTheQuiet(t *testing.T) {
	const ms = time.Millisecond
	for name, c := range map[string]struct {
		cpu     []time.Duration // in each of the last seconds, after a minute with none
		traffic uint64          // in the last of them
		quiet   bool
	}{
		"nothing":                   {[]time.Duration{0}, 0, true},
		"an event loop that ticks":  {[]time.Duration{50 * ms, 50 * ms, 50 * ms, 50 * ms, 50 * ms, 50 * ms}, 0, true},
		"a moment's housekeeping":   {[]time.Duration{400 * ms, 0}, 0, true},
		"a second's work":           {[]time.Duration{1000 * ms, 0, 0, 0, 0}, 0, false},
		"the same, long enough ago": {[]time.Duration{1000 * ms, 0, 0, 0, 0, 0}, 0, true},
		"light work that goes on":   {[]time.Duration{250 * ms, 250 * ms, 250 * ms, 250 * ms}, 0, false},
		"a packet":                  {[]time.Duration{ms}, 1, false},
	} {
		var w Watch
		var cpu time.Duration
		now, seconds := time.Now(), append(make([]time.Duration, 60), c.cpu...)
		for i, used := range seconds {
			now, cpu = now.Add(time.Second), cpu+used
			w.Observe(now, cpu, func() uint64 { return c.traffic * uint64((i+1)/len(seconds)) })
		}
		if w.Quiet(now, 5*time.Second) != c.quiet {
			t.Errorf("after %s, that it is quiet is not %v", name, c.quiet)
		}
	}
}
