package sleep

import "time"

const (
	// sampleEvery is long enough for a share of a CPU to mean something. A look may be early by jitter.
	sampleEvery, jitter = time.Second, 100 * time.Millisecond
	// maxSpare is the most of its share that a guest can save up, for a moment's housekeeping.
	maxSpare = 500 * time.Millisecond
	// A sleep shorter than worthwhile doubles the quiet that the next needs, up to maxDoublings
	// times. One doubling is forgotten after each forgetEvery.
	worthwhile, maxDoublings, forgetEvery = 2 * time.Second, 6, time.Minute
	// errand is how long after a wake that has brought no traffic the guest still counts as waiting.
	errand = 10 * time.Second
)

// A Watch follows how long one guest has been quiet: with no traffic, and under a tenth of a CPU. The
// zero value has seen nothing.
type Watch struct {
	// Traffic is the last reading of that.
	Traffic uint64

	sampled    time.Time
	cpu, spare time.Duration
	busy       time.Time
	errandEnd  time.Time
	notBefore  time.Time
	doublings  int
	doubled    time.Time
}

// Observe takes a look at the guest. It reads the traffic only of one that has run.
func (w *Watch) Observe(now time.Time, cpu time.Duration, traffic func() uint64) {
	if now.Sub(w.sampled) < sampleEvery-jitter {
		return
	}
	if w.spare = min(w.spare+now.Sub(w.sampled)/10-(cpu-w.cpu), maxSpare); w.sampled.IsZero() || w.spare < 0 {
		w.busy, w.spare = now, 0
	}
	if cpu != w.cpu {
		w.Saw(now, traffic())
	}
	w.sampled, w.cpu = now, cpu
}

// Saw takes a reading of the guest's traffic.
func (w *Watch) Saw(now time.Time, traffic uint64) {
	if traffic != w.Traffic {
		w.Traffic, w.busy, w.errandEnd = traffic, now, time.Time{}
	}
}

// Quiet reports that the guest has been so for some time, or for longer if it has lately slept in vain.
func (w *Watch) Quiet(now time.Time, least time.Duration) bool {
	if w.OnErrand(now) {
		least = min(least, Soon)
	}
	return !now.Before(w.notBefore) && w.sampled.Sub(w.busy)+jitter >= least<<w.doublingsAt(now)
}

// OnErrand reports that the guest has just been woken, and has had no traffic since it slept.
func (w *Watch) OnErrand(now time.Time) bool { return now.Before(w.errandEnd) }

func (w *Watch) doublingsAt(now time.Time) int {
	return int(max(int64(w.doublings)-int64(now.Sub(w.doubled)/forgetEvery), 0))
}

// PutOff has the guest not count as quiet until some time.
func (w *Watch) PutOff(until time.Time) { w.notBefore = until }

// Woke follows a sleep of some length. cpu is what the guest has used until now.
func (w *Watch) Woke(now time.Time, slept, cpu time.Duration) {
	if slept < worthwhile {
		w.doublings, w.doubled = min(w.doublingsAt(now)+1, maxDoublings), now
	}
	w.sampled, w.cpu, w.spare, w.busy, w.errandEnd = now, cpu, 0, now, now.Add(errand)
}
