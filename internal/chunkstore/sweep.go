package chunkstore

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kilnvm/kiln/internal/store"
)

// sweepObject is rewritten by whoever is about to collect the whole store.
const sweepObject = "sweep"

// transient has the prefixes of objects that are rewritten all the time, and whose old
// versions are of no use to anyone.
var transient = []string{"leases/", "fleet/claims/", "probes/", sweepObject}

// A Sweeper decides what one node collects. It is not safe for concurrent use.
type Sweeper struct {
	// Every is how often the whole store is collected, for what crashes and failed
	// uploads have left. NewSweeper sets it to an hour.
	Every time.Duration

	chunks *Store
	looked time.Time     // at sweepObject
	seen   store.Version // then
}

// NewSweeper returns the sweeper of cs's deletions.
func NewSweeper(cs *Store) *Sweeper {
	return &Sweeper{Every: time.Hour, chunks: cs, looked: time.Now()}
}

// Sweep collects the tenants from which this chunk store has deleted, and all tenants if that
// is due and falls to this node. Otherwise it makes no request, so call it often.
func (s *Sweeper) Sweep(ctx context.Context) error {
	cs := s.chunks
	var failures []error
	for tenant := range cs.dirty.Range {
		cs.dirty.Delete(tenant)
		if _, err := cs.collect(ctx, fmt.Sprint(tenantsPrefix, tenant, "/")); err != nil {
			cs.dirty.Store(tenant, nil)
			if failures = append(failures, err); !unusable(err) {
				return errors.Join(failures...)
			}
		}
	}
	if time.Since(s.looked) >= s.Every {
		failures = append(failures, s.sweepAll(ctx))
	}
	return errors.Join(failures...)
}

// sweepAll leaves the work to any node that has done it since this one last looked. So
// one node keeps the job for as long as it lives, and no two clocks need agree.
func (s *Sweeper) sweepAll(ctx context.Context) error {
	objects := s.chunks.store
	_, version, err := objects.Get(ctx, sweepObject)
	if err != nil && !errors.Is(err, store.ErrNotFound) {
		return err
	}
	if version != s.seen {
		s.looked, s.seen = time.Now(), version
		return nil
	}
	version, err = objects.PutIf(ctx, sweepObject, fmt.Appendf(nil, `{"format":%d,"nonce":%q}`, format, randomName()), version)
	if errors.Is(err, store.ErrConflict) {
		return nil // the next call sees the winner's version
	}
	if err != nil {
		return err
	}
	s.looked, s.seen = time.Now(), version
	_, err = s.chunks.Collect(ctx)
	return errors.Join(err, store.Prune(ctx, objects, transient...))
}
