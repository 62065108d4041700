// Package alarm has those of the agent's timers for which a sleeping guest must be woken.
package alarm

import (
	"maps"
	"slices"
	"sync"
	"time"
)

var (
	mu      sync.Mutex
	pending = map[*Alarm]time.Time{}
)

// An Alarm is a timer that Next knows of.
type Alarm struct{ timer *time.Timer }

// Set is time.AfterFunc. Stop must follow.
func Set(after time.Duration, ring func()) *Alarm {
	a := &Alarm{time.AfterFunc(after, ring)}
	mu.Lock()
	defer mu.Unlock()
	pending[a] = time.Now().Add(after)
	return a
}

// Reset gives it a new time, whether or not it has rung.
func (a *Alarm) Reset(after time.Duration) {
	mu.Lock()
	defer mu.Unlock()
	pending[a] = time.Now().Add(after)
	a.timer.Reset(after)
}

// Stop calls it off.
func (a *Alarm) Stop() {
	mu.Lock()
	defer mu.Unlock()
	delete(pending, a)
	a.timer.Stop()
}

// Next returns the time until the first alarm that is yet to ring, if there is one.
func Next() (time.Duration, bool) {
	mu.Lock()
	defer mu.Unlock()
	now := time.Now()
	times := slices.DeleteFunc(slices.Collect(maps.Values(pending)), now.After)
	if len(times) == 0 {
		return 0, false
	}
	return slices.MinFunc(times, time.Time.Compare).Sub(now), true
}
