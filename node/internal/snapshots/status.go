package snapshots

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/snapshot"
)

// A status is how a fill is getting on. The zero value is ready, and safe for concurrent use.
type status struct {
	mu      sync.Mutex
	failure error // of the last attempt
	lost    error // a guest has asked for a block that is damaged wherever it is kept
	users   int
	used    time.Time
	faults  int // that are being served
	faulted time.Time
}

// note takes the outcome of an attempt.
func (s *status) note(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !errors.Is(err, context.Canceled) {
		s.failure = err
	}
}

// noteFault is note for a block that a guest waits for.
func (s *status) noteFault(err error) {
	s.note(err)
	s.mu.Lock()
	defer s.mu.Unlock()
	if errors.Is(err, snapshot.ErrDamaged) || errors.Is(err, chunkstore.ErrDamaged) {
		s.lost = err
	}
}

func (s *status) problem() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return cmp.Or(s.lost, s.failure)
}

func (s *status) lostBlock() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lost
}

// use marks a start or a guest as waiting, until done is called.
func (s *status) use() (done func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.users++
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.users, s.used = s.users-1, time.Now()
	}
}

// fault is use for a guest's fault.
func (s *status) fault() (done func()) {
	used := s.use()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.faults++
	return func() {
		used()
		s.mu.Lock()
		defer s.mu.Unlock()
		s.faults, s.faulted = s.faults-1, time.Now()
	}
}

// faultGap is longer than a guest takes from one fault of a series to the next.
const faultGap = 20 * time.Millisecond

func (s *status) isFaulting() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.faults > 0 || time.Since(s.faulted) < faultGap
}

// sinceUse is for how long nobody has waited.
func (s *status) sinceUse() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.users > 0 {
		return 0
	}
	return time.Since(s.used)
}
