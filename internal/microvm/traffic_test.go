package microvm

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestAStuckRestoreLosesItsTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		traffic, start := newTraffic(1), time.Now()
		traffic.scaleLinger(10 * time.Millisecond)
		for i, want := range []time.Duration{0, 0, 0, 40 * time.Millisecond} {
			done, err := traffic.awaitTurn(t.Context(), "")
			if err != nil || time.Since(start) != want {
				t.Errorf("turn %d came after %v, with %v", i, time.Since(start), err)
			}
			if i == 0 { // the others never end
				done()
			}
		}
	})
}

func TestARestoreDoesNotQueueBehindAnotherTenantsBurst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		traffic, start := newTraffic(1), time.Now()
		for range 100 {
			go func() { _, _ = traffic.awaitTurn(t.Context(), "noisy") }()
		}
		synctest.Wait()
		if _, err := traffic.awaitTurn(t.Context(), "quiet"); err != nil || time.Since(start) > 2*maxLinger {
			t.Errorf("its turn came after %v, with %v", time.Since(start), err)
		}
	})
}

func TestYieldWaitsForAnIdleCPUButNotForLong(t *testing.T) {
	for busy, want := range map[time.Duration]time.Duration{0: 0, maxYield / 2: maxYield / 2, time.Hour: maxYield} {
		synctest.Test(t, func(t *testing.T) {
			traffic, start := newTraffic(2), time.Now()
			traffic.Saturated = func() bool { return time.Since(start) < busy }
			if traffic.Yield(t.Context()); time.Since(start) != want {
				t.Errorf("with CPUs busy for %v, it waited %v", busy, time.Since(start))
			}
		})
	}
}

func TestALullComesWhenACPUIsFree(t *testing.T) {
	for _, c := range []struct {
		cpus, starts int
		restore      time.Duration
		want         time.Duration // after the starts have ended
	}{
		{cpus: 1, starts: 1, restore: 10 * time.Millisecond, want: 20 * time.Millisecond},
		{cpus: 1, starts: 1, restore: time.Minute, want: maxLinger},
		{cpus: 96, starts: 47, restore: time.Second, want: 0},
		{cpus: 96, starts: 48, restore: time.Second, want: 2 * time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			traffic := newTraffic(c.cpus)
			traffic.scaleLinger(c.restore)
			var ends []func()
			for range c.starts {
				ends = append(ends, traffic.Begin())
			}
			brief, cancel := context.WithTimeout(t.Context(), time.Hour)
			defer cancel()
			if err := traffic.AwaitLull(brief); (err == nil) != (c.want == 0) {
				t.Errorf("%+v: while the starts last, the wait ends with %v", c, err)
			}
			for _, end := range ends {
				end()
			}
			ended := time.Now()
			if err := traffic.AwaitLull(t.Context()); err != nil || time.Since(ended) != c.want {
				t.Errorf("%+v: the lull came after %v, with %v", c, time.Since(ended), err)
			}
		})
	}
}
