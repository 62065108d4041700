// Package worklock lets one node of a fleet do a piece of work while the others wait.
//
// A lock is an object in the store that its holder keeps rewriting. Whoever sees it
// unchanged for long enough takes it over, so no two clocks need agree. It spares work,
// and fences nothing: the work must be safe if two nodes ever do it.
package worklock

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/store"
)

var errLost = fmt.Errorf("%w: this node could not keep its lock on the work", store.ErrUnavailable)

// Locks is one node's access to the fleet's locks.
type Locks struct {
	Store store.Store
	Node  string
	// Lapse is how long a lock outlives a holder that has died.
	Lapse time.Duration
}

// Do runs work once no other node is doing that of the same name, unless done reports
// first that there is no more need. work's context ends if the lock is lost.
func (l Locks) Do(ctx context.Context, name string, done func() bool, work func(context.Context) error) error {
	h := &holder{Locks: l, object: "fleet/claims/" + name, signature: fmt.Appendf(nil, `{"format":1,"node":%q,"nonce":%q,`, l.Node, rand.Text())}
	if taken, err := h.take(ctx, done); !taken {
		return err
	}
	held, lose := context.WithCancelCause(ctx)
	var renewing sync.WaitGroup
	renewing.Go(func() { lose(h.keepRenewing(held)) })
	err := work(held)
	lose(nil)
	renewing.Wait()
	if errors.Is(context.Cause(held), errLost) {
		if err != nil {
			return errLost
		}
		return nil
	}
	brief, cancel := context.WithTimeout(context.WithoutCancel(ctx), l.Lapse/10)
	defer cancel()
	_ = l.Store.Delete(brief, h.object) // or else it lapses
	return err
}

type holder struct {
	Locks
	object    string
	signature []byte // starts all that this holder writes
	version   store.Version
	beat      int
}

// write makes the object this holder's, if it is still at h.version.
func (h *holder) write(ctx context.Context) error {
	h.beat++
	version, err := h.Store.PutIf(ctx, h.object, fmt.Appendf(bytes.Clone(h.signature), `"beat":%d}`, h.beat), h.version)
	if errors.Is(err, store.ErrConflict) {
		// It may have met a write of its own, whose reply was lost.
		content, current, readErr := h.Store.Get(ctx, h.object)
		if readErr == nil && bytes.HasPrefix(content, h.signature) {
			version, err = current, nil
		} else if readErr != nil && !errors.Is(readErr, store.ErrNotFound) {
			err = readErr
		}
	}
	if err == nil {
		h.version = version
	}
	return err
}

func (h *holder) take(ctx context.Context, done func() bool) (bool, error) {
	for since := time.Now(); !done(); {
		_, version, err := h.Store.Get(ctx, h.object)
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			return false, err
		}
		if version != h.version {
			h.version, since = version, time.Now()
		}
		if version == store.Absent || time.Since(since) >= h.Lapse {
			if err := h.write(ctx); !errors.Is(err, store.ErrConflict) {
				return err == nil, err
			}
		}
		if err := retry.Sleep(ctx, h.Lapse/60); err != nil {
			return false, err
		}
	}
	return false, nil
}

// keepRenewing renews the lock until ctx ends, or it is lost.
func (h *holder) keepRenewing(ctx context.Context) error {
	for renewed := time.Now(); ; {
		if retry.Sleep(ctx, h.Lapse/4) != nil {
			return nil
		}
		switch err := h.write(ctx); {
		case err == nil:
			renewed = time.Now()
		case ctx.Err() == nil && (errors.Is(err, store.ErrConflict) || time.Since(renewed) > h.Lapse):
			return errLost
		}
	}
}
