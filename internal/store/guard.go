package store

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sync/singleflight"

	"github.com/kilnvm/kiln/internal/seam"
)

const (
	// bucketTrust is how long a look at a bucket's identity lasts, for the calls that
	// could not mistake an empty place for the store. A folder is looked at each time.
	bucketTrust = 5 * time.Second
	// reprobeAfter is how long a server that has failed the probe is taken to be unfit.
	reprobeAfter = 30 * time.Second
)

var (
	// ErrAbsent means that something answers at the store's address, and is not the store.
	ErrAbsent = fmt.Errorf("%w: it is absent", ErrUnavailable)

	// errUnmarked means that the store is the right one, and cannot be given an identity.
	errUnmarked = errors.New("cannot write its " + identityObject)
)

// A History is what a node knows of its store.
type History interface {
	// Recognize returns nil if s is the node's store, and ErrAbsent if it is not. id is
	// the identity of s, or "" if it has none. It must not write to s.
	Recognize(ctx context.Context, s Store, id string) error
	// Remember is told the identity of the store that was recognized.
	Remember(id string)
}

// A Guard is a Store that fails with ErrUnavailable while the place at its address is
// not the node's store, as when a disk is unmounted. It writes nothing to such a place,
// and never says that an object is missing on the word of one. It also probes a bucket
// before its first write.
type Guard struct {
	store   Store
	history History
	trust   time.Duration
	flights singleflight.Group

	mu      sync.Mutex // guards the rest
	id      string     // once it has been recognized
	seen    time.Time  // when id was last there, or zero after a failure
	absent  error      // the answer of the last look, if that was ErrAbsent
	fit     bool
	unfit   error
	unfitAt time.Time
}

// OpenGuard takes what Open takes. It does not touch the store.
func OpenGuard(ctx context.Context, url string, s3 S3Options, history History) (*Guard, error) {
	s, err := seam.Or(ctx, open)(url, s3)
	if err != nil {
		return nil, err
	}
	if _, ok := s.(*folder); ok {
		return &Guard{store: s, history: history, fit: true}, nil
	}
	return &Guard{store: s, history: history, trust: bucketTrust}, nil
}

// Check does all that comes before a write.
func (g *Guard) Check(ctx context.Context) error {
	return g.do(ctx, creating, func() error { return nil })
}

// Refusal is why a store that answers was not used the last time, or nil.
func (g *Guard) Refusal() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.absent != nil {
		return g.absent
	}
	return g.unfit
}

// An access is a kind of call.
type access int

const (
	reading  access = iota // or deleting, which must work in a store that is full
	updating               // on a condition that holds only in the right store
	creating
)

func (g *Guard) do(ctx context.Context, a access, call func() error) error {
	err := g.checkIdentity(ctx, a, a == creating)
	if err == nil && a != reading {
		err = g.probe(ctx)
	}
	if err == nil {
		err = call()
		// The store may have gone during the call.
		if negative := errors.Is(err, ErrNotFound) || errors.Is(err, ErrConflict); negative || err == nil {
			if gone := g.checkIdentity(ctx, a, negative); gone != nil {
				err = gone
			}
		}
	}
	if errors.Is(err, ErrUnavailable) {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.seen = time.Time{}
	}
	return err
}

// checkIdentity makes sure of the store's identity, unless a recent look will do.
func (g *Guard) checkIdentity(ctx context.Context, a access, afresh bool) error {
	g.mu.Lock()
	known, trusted := g.id, time.Since(g.seen) < g.trust
	g.mu.Unlock()
	if trusted && !afresh {
		return nil
	}
	id, _, err := readIdentity(ctx, g.store)
	if err == nil && (id == "" || id != known) {
		err = g.runShared(ctx, "recognize", g.recognize)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case err == nil:
		g.seen, g.absent = time.Now(), nil
	case errors.Is(err, ErrAbsent):
		g.absent = err
	case errors.Is(err, errUnmarked) && a == reading:
		return nil
	}
	return err
}

// runShared runs work once for all who need it at the same time. It goes on if they give
// up, so that a slow server is not asked from the start again for ever.
func (g *Guard) runShared(ctx context.Context, name string, work func(context.Context) error) error {
	select {
	case result := <-g.flights.DoChan(name, func() (any, error) { return nil, work(context.WithoutCancel(ctx)) }):
		return result.Err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (g *Guard) recognize(ctx context.Context) error {
	id, _, err := readIdentity(ctx, g.store)
	if err == nil {
		err = g.history.Recognize(ctx, g.store, id)
	}
	if err == nil && id == "" {
		id, err = g.mark(ctx)
	}
	if err != nil {
		return err
	}
	g.history.Remember(id)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.id = id
	return nil
}

func (g *Guard) mark(ctx context.Context) (id string, err error) {
	if f, ok := g.store.(*folder); ok {
		if err := f.create(); err != nil {
			return "", fmt.Errorf("%w: %w: %w", ErrUnavailable, ErrUnfit, err)
		}
	}
	if err = g.probe(ctx); err == nil {
		id, err = Mark(ctx, g.store)
	}
	if err != nil {
		return "", unmarked{err}
	}
	return id, nil
}

// unmarked is errUnmarked in the words of its cause.
type unmarked struct{ error }

func (u unmarked) Unwrap() []error { return []error{errUnmarked, u.error} }

func (g *Guard) probe(ctx context.Context) error {
	g.mu.Lock()
	settled, verdict := g.fit || time.Since(g.unfitAt) < reprobeAfter, g.unfit
	g.mu.Unlock()
	if settled {
		return verdict
	}
	return g.runShared(ctx, "probe", func(ctx context.Context) error {
		err := Probe(ctx, g.store)
		g.mu.Lock()
		defer g.mu.Unlock()
		if err == nil {
			g.fit, g.unfit = true, nil
		} else if errors.Is(err, ErrUnfit) {
			g.unfit, g.unfitAt = unavailable(err), time.Now()
			return g.unfit
		}
		return err
	})
}

// Get implements Store.
func (g *Guard) Get(ctx context.Context, key string) (data []byte, version Version, err error) {
	err = g.do(ctx, reading, func() (err error) {
		data, version, err = g.store.Get(ctx, key)
		return err
	})
	if err != nil {
		return nil, Absent, err
	}
	return data, version, nil
}

// GetRange implements Store.
func (g *Guard) GetRange(ctx context.Context, key string, offset, length int64) (data []byte, err error) {
	err = g.do(ctx, reading, func() (err error) {
		data, err = g.store.GetRange(ctx, key, offset, length)
		return err
	})
	if err != nil {
		return nil, err
	}
	return data, nil
}

// Put implements Store.
func (g *Guard) Put(ctx context.Context, key string, data []byte) error {
	return g.do(ctx, creating, func() error { return g.store.Put(ctx, key, data) })
}

// PutIf implements Store.
func (g *Guard) PutIf(ctx context.Context, key string, data []byte, version Version) (written Version, err error) {
	a := updating
	if version == Absent {
		a = creating
	}
	err = g.do(ctx, a, func() (err error) {
		written, err = g.store.PutIf(ctx, key, data, version)
		return err
	})
	if err != nil {
		return Absent, err
	}
	return written, nil
}

// Delete implements Store.
func (g *Guard) Delete(ctx context.Context, key string) error {
	return g.do(ctx, reading, func() error { return g.store.Delete(ctx, key) })
}

// List implements Store.
func (g *Guard) List(ctx context.Context, prefix string) (objects []Object, err error) {
	err = g.do(ctx, reading, func() (err error) {
		if objects, err = g.store.List(ctx, prefix); err == nil && len(objects) == 0 {
			return ErrNotFound // which is believed only after another look
		}
		return err
	})
	if err != nil && !errors.Is(err, ErrNotFound) {
		return nil, err
	}
	return objects, nil
}

func (g *Guard) removeVersions(ctx context.Context, prefix string, doomed func(minio.ObjectInfo) bool) error {
	v, ok := g.store.(versioner)
	if !ok {
		return nil
	}
	if err := g.checkIdentity(ctx, reading, true); err != nil {
		return err
	}
	return v.removeVersions(ctx, prefix, doomed)
}
