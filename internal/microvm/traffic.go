package microvm

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/internal/fair"
	"github.com/kilnvm/kiln/internal/retry"
)

// Traffic shares the host's CPUs among starts and captures, each of which takes about
// one. Restores queue for them by tenant, and work done ahead of need waits for a lull.
type Traffic struct {
	// Saturated, if set, reports that no CPU is idle, whatever runs on them.
	Saturated func() bool

	// room is the count from which on there is no lull.
	room      int
	restoring *fair.Turns

	mu     sync.Mutex
	busy   int
	lull   chan struct{} // nil during a lull, and closed when one begins
	linger time.Duration
}

// maxLinger bounds what one slow restore can do to the linger.
const maxLinger = 2 * time.Second

// newTraffic leaves half of the CPUs to the guests that already run.
func newTraffic(cpus int) *Traffic {
	return &Traffic{room: max(cpus/2, 1), restoring: fair.NewTurns(2 * cpus), linger: maxLinger}
}

// awaitTurn lets the first restores of a burst finish early, where sharing the CPUs
// would have them all finish last. A turn runs out, so that a guest that does not
// answer holds up nobody.
func (t *Traffic) awaitTurn(ctx context.Context, tenant string) (done func(), err error) {
	if done, err = t.restoring.Wait(ctx, tenant); err != nil {
		return nil, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	time.AfterFunc(2*t.linger, done)
	return done, nil
}

// Begin counts an operation that somebody is waiting for. It goes on counting for a while after done is called,
// since a first command is likely to follow.
func (t *Traffic) Begin() (done func()) {
	t.add(1)
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		time.AfterFunc(t.linger, func() { t.add(-1) })
	}
}

func (t *Traffic) add(n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.busy += n
	if crowded := t.busy >= t.room; crowded && t.lull == nil {
		t.lull = make(chan struct{})
	} else if !crowded && t.lull != nil {
		close(t.lull)
		t.lull = nil
	}
}

// scaleLinger scales the linger to the host: a first command takes about as long as a restore.
func (t *Traffic) scaleLinger(restore time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.linger = min(2*restore, maxLinger)
}

// restoreTime is ample for a restore, going by the last.
func (t *Traffic) restoreTime() time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.linger
}

// Ahead waits for a lull, and then does work that nobody is waiting for: up to count times at once,
// as the CPUs that can be spared allow.
func (t *Traffic) Ahead(ctx context.Context, count int, work func(context.Context) error) error {
	if err := t.AwaitLull(ctx); err != nil {
		return err
	}
	t.mu.Lock()
	count = min(count, max(t.room-t.busy, 1))
	t.mu.Unlock()
	var working errgroup.Group
	for range count {
		working.Go(func() error { return work(ctx) })
	}
	return working.Wait()
}

// AwaitLull returns once a CPU can be spared.
func (t *Traffic) AwaitLull(ctx context.Context) error {
	for ctx.Err() == nil {
		t.mu.Lock()
		lull := t.lull
		t.mu.Unlock()
		if lull == nil {
			return nil
		}
		select {
		case <-lull:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// maxYield bounds each wait of Yield, so that work goes on, slowly, on a host that is always busy.
const maxYield = 100 * time.Millisecond

// Yield waits a little for an idle CPU. Starts that each take a moment leave lulls between them, even
// while their guests and clients want every CPU.
func (t *Traffic) Yield(ctx context.Context) {
	for until := time.Now().Add(maxYield); t.Saturated != nil && time.Now().Before(until) && t.Saturated(); {
		if retry.Sleep(ctx, maxYield/4) != nil {
			return
		}
	}
}
