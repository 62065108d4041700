// Package retry has the pauses between the attempts of a loop.
package retry

import (
	"context"
	"math/rand/v2"
	"time"
)

// A Backoff is a series of pauses, each twice as long as the last.
type Backoff struct {
	// Next is the length of the next pause, and Max that of the longest.
	Next, Max time.Duration
	// Jitter cuts each pause to a random part of its length, so that rivals drift apart.
	Jitter bool
}

// Wait takes the next pause, as [Sleep] does.
func (b *Backoff) Wait(ctx context.Context) error {
	pause := b.Next
	if b.Jitter {
		pause = rand.N(pause)
	}
	b.Next = min(2*b.Next, b.Max)
	return Sleep(ctx, pause)
}

// Sleep waits for d. If ctx ends first, it returns ctx's error at once.
func Sleep(ctx context.Context, d time.Duration) error {
	if d <= 0 { // under synctest, timers that are due at once can crash the race detector
		return ctx.Err()
	}
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
