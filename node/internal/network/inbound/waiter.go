package inbound

import (
	"time"

	"github.com/kilnvm/kiln/internal/fair"
)

// A waiter is a connection or a stream that is cut if it waits too long, or if newer ones
// need its place. Guard.mu guards it.
type waiter struct {
	guard *Guard
	cut   func()

	place    *fair.Item[*waiter]
	deadline *time.Timer
	gone     bool // it is cut or closed, or a handler has taken it over
}

// wait makes it a party's newest waiter.
func (w *waiter) wait(party string, limit time.Duration) {
	if w.gone {
		return
	}
	if w.stopWaiting(); w.guard.stopped {
		limit = lastWords
	}
	var dropped []*waiter
	w.deadline = time.AfterFunc(limit, w.cut)
	w.place, dropped = w.guard.waiting.Add(party, w, 1)
	for _, other := range dropped {
		other.stopWaiting()
		other.gone = true
		go other.cut()
	}
}

func (w *waiter) stopWaiting() {
	if w != nil && w.place != nil {
		w.deadline.Stop()
		w.guard.waiting.Remove(w.place)
	}
}
