package templates

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/kilnvm/kiln/node/internal/admission"
)

// A job is work that several callers may wait for. It waits for room as long as the most
// patient of them would.
type job struct {
	cancel context.CancelFunc
	done   chan struct{}
	err    error // set before done is closed

	mu       sync.Mutex
	until    time.Time
	refusal  error // why it has no room, once it has been refused
	admitted bool
	gaveUp   bool
	changed  chan struct{} // closed and replaced when it is refused or admitted
}

func newJob(cancel context.CancelFunc, until time.Time) *job {
	return &job{cancel: cancel, done: make(chan struct{}), until: until, changed: make(chan struct{})}
}

func (j *job) ended() bool {
	select {
	case <-j.done:
		return true
	default:
		return false
	}
}

// extend has the job wait for room at least until then. It reports false if that is too late.
func (j *job) extend(until time.Time) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	if until.After(j.until) {
		j.until = until
	}
	return !j.gaveUp
}

// note takes the outcome of a try for room, and returns how much longer the job may wait.
func (j *job) note(refusal error) (patience time.Duration) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.refusal, j.admitted, patience = cmp.Or(j.refusal, refusal), refusal == nil, time.Until(j.until)
	j.gaveUp = refusal != nil && patience <= 0
	close(j.changed)
	j.changed = make(chan struct{})
	return patience
}

// admit gives b its room, unless it has that.
func (j *job) admit(ctx context.Context, b *build, patience time.Duration) error {
	if b.admitted {
		return nil
	}
	err := b.admit(ctx, patience)
	if err == nil {
		j.note(nil)
	}
	return err
}

// withRoom calls attempt, which takes b's room without waiting if it turns out to need that. If it
// is refused, withRoom waits for the room and calls it again. So a job that waits holds nothing.
func (j *job) withRoom(ctx context.Context, b *build, attempt func() error) error {
	err := attempt()
	if b.admitted || !admission.LacksRoom(err) {
		return err
	}
	for admission.LacksRoom(err) {
		patience, began := j.note(err), time.Now()
		if patience <= 0 {
			break
		}
		if err = j.admit(ctx, b, patience); time.Since(began) < patience {
			break // it has room, or no longer wait would help
		}
	}
	if err != nil {
		return err
	}
	return attempt()
}

// await returns the job's error. It returns sooner if ctx ends, or with the job's refusal if
// that has no room by the time until. heard learns when the job waits for room or has got it.
func (j *job) await(ctx context.Context, until time.Time, heard func(waiting bool)) error {
	for waited := false; ; {
		j.mu.Lock()
		refusal, admitted, gaveUp, changed := j.refusal, j.admitted, j.gaveUp, j.changed
		j.mu.Unlock()
		var over <-chan time.Time
		switch patience := time.Until(until); {
		case admitted:
			heard(false)
		case refusal == nil || gaveUp:
		case patience > 0:
			heard(true)
			over, waited = time.After(patience), true
		case waited:
			return admission.TimedOut(refusal)
		default:
			return refusal
		}
		select {
		case <-changed:
		case <-over:
		case <-j.done:
			return j.err
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}
