// Package shutdown decides in which order, and how many at a time, a host that is about to stop
// pauses its sandboxes. The power may go at any moment, and a pause that is half done saves
// nothing. So the aim is to have as many done as can be at each moment, for each tenant.
package shutdown

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	// bytesAtOnce bounds what the pauses under way have to write. They share one disk, so more
	// of them would each finish later, and all together no sooner. A larger one goes alone.
	bytesAtOnce = 8 << 30
	// pausesAtOnce is enough to keep the disk busy while some wait for their guests.
	pausesAtOnce = 16
	// overhead is what a pause costs that writes nothing, in the disk's time.
	overhead = 32 << 20

	// The next pause is expected within patience, and the time that the largest takes at slowDisk.
	patience = 10 * time.Minute
	slowDisk = 32 << 20 // bytes a second
)

// A Pause is that of one sandbox.
type Pause struct {
	Tenant string
	// Bytes is the most that it will write.
	Bytes int64
	Do    func() error
}

// Progress hears that paused of total sandboxes are safe, and within which time the next should be.
type Progress = func(paused, total int, next time.Duration)

// Run tries every pause, unless ctx ends. It calls progress, if that is set, before the first and
// after each that succeeds, one call at a time.
func Run(ctx context.Context, pauses []Pause, progress Progress) error {
	if len(pauses) == 0 {
		return nil
	}
	if progress == nil {
		progress = func(int, int, time.Duration) {}
	}
	pauses = inOrder(pauses)
	largest := slices.MaxFunc(pauses, bySize).Bytes
	next := patience + time.Duration(largest/slowDisk)*time.Second
	progress(0, len(pauses), next)

	var (
		running  sync.WaitGroup
		mu       sync.Mutex // guards the rest
		paused   int
		failures []error
	)
	disk := semaphore.NewWeighted(bytesAtOnce)
	for _, p := range pauses {
		share := min(max(p.Bytes, bytesAtOnce/pausesAtOnce), bytesAtOnce)
		if disk.Acquire(ctx, share) != nil {
			break
		}
		running.Go(func() {
			defer disk.Release(share)
			err := p.Do()
			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				failures = append(failures, err)
				return
			}
			paused++
			progress(paused, len(pauses), next)
		})
	}
	running.Wait()
	return errors.Join(append(failures, ctx.Err())...)
}

func bySize(a, b Pause) int { return cmp.Compare(a.Bytes, b.Bytes) }

// inOrder sorts pauses by when each would end if every tenant had an equal disk of its own, and
// wrote its smallest first.
func inOrder(pauses []Pause) (ordered []Pause) {
	type turn struct {
		Pause
		end int64
	}
	var turns []turn
	written := map[string]int64{}
	for _, p := range slices.SortedStableFunc(slices.Values(pauses), bySize) {
		written[p.Tenant] += p.Bytes + overhead
		turns = append(turns, turn{p, written[p.Tenant]})
	}
	slices.SortStableFunc(turns, func(a, b turn) int { return cmp.Compare(a.end, b.end) })
	for _, t := range turns {
		ordered = append(ordered, t.Pause)
	}
	return ordered
}
