package pool

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
)

// MaxStandby is the longest that a paused sandbox's VM may be kept.
const MaxStandby = 10 * time.Second

// Standbys are halted guests, each of which stands for one pause: the VM that was paused, or one
// that has been loaded for a resume. It is safe for concurrent use.
type Standbys struct {
	config *Config

	mu   sync.Mutex
	list []*standby // oldest first
}

type standby struct {
	pause  string   // its snapshot's folder
	size   api.Size // zero if it has been admitted
	cancel func()   // ends its loading, or its timer
	loaded chan struct{}
	guest  *Guest // set before loaded is closed; nil if that has failed
}

// Keep takes over the VM of a sandbox that has just been paused, and its disks.
func (s *Standbys) Keep(pause string, size api.Size, vm *microvm.VM, disks string) {
	c := s.config
	if c.Standby == 0 || c.Gate.Short() {
		c.Teardown.Add(vm, disks)
		return
	}
	kept := &standby{pause: pause, size: size, loaded: make(chan struct{}), guest: &Guest{VM: vm.CutOff(), Disks: disks, teardown: c.Teardown}}
	close(kept.loaded)
	s.mu.Lock()
	timer := time.AfterFunc(c.Standby, func() { s.Drop(pause) })
	kept.cancel = func() { timer.Stop() }
	s.list = append(s.list, kept)
	s.mu.Unlock()
	s.MakeRoom()
}

// Load begins to restore a pause that has no standby, in room that the caller holds, and starts no
// CPU. undo drops that unless it has been taken.
func (s *Standbys) Load(pause *snapshot.Snapshot, tenant string) (undo func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if slices.ContainsFunc(s.list, func(other *standby) bool { return other.pause == pause.Dir }) {
		return func() {}
	}
	ctx, cancel := context.WithCancel(context.Background())
	loading := &standby{pause: pause.Dir, cancel: cancel, loaded: make(chan struct{})}
	s.list = append(s.list, loading)
	go func() {
		defer close(loading.loaded)
		// After a failure the resume makes its own attempt, and tells of that one's.
		loading.guest, _ = s.config.restore(ctx, microvm.Spec{Snapshot: pause, Tenant: tenant, Halted: true})
	}()
	return func() { s.drop(func(other *standby) bool { return other == loading }) }
}

// Take hands out a pause's standby, for good, or returns nil.
func (s *Standbys) Take(ctx context.Context, pause *snapshot.Snapshot) *Guest {
	for _, found := range s.remove(func(other *standby) bool { return other.pause == pause.Dir }) {
		defer found.cancel()
		defer context.AfterFunc(ctx, found.cancel)()
		<-found.loaded
		return found.guest
	}
	return nil
}

// Drop ends a pause's standby, if it has one.
func (s *Standbys) Drop(pause string) {
	s.drop(func(other *standby) bool { return other.pause == pause })
}

// MakeRoom drops the oldest, until the rest fit in what the node has not promised.
func (s *Standbys) MakeRoom() {
	s.mu.Lock()
	var taken api.Size
	for _, each := range s.list {
		taken = plus(taken, each.size, 1)
	}
	s.mu.Unlock()
	if taken == (api.Size{}) {
		return
	}
	over := plus(taken, s.config.Gate.Unpromised(), -1)
	s.drop(func(oldest *standby) bool {
		if oldest.size == (api.Size{}) || over.CPUs <= 0 && over.MemoryBytes <= 0 && over.DiskBytes <= 0 {
			return false
		}
		over = plus(over, oldest.size, -1)
		return true
	})
}

func plus(a, b api.Size, times int) api.Size {
	return api.Size{CPUs: a.CPUs + times*b.CPUs, MemoryBytes: a.MemoryBytes + int64(times)*b.MemoryBytes, DiskBytes: a.DiskBytes + int64(times)*b.DiskBytes}
}

// shed drops all that were kept, and leaves those that a resume is waiting for.
func (s *Standbys) shed() { s.drop(func(each *standby) bool { return each.size != api.Size{} }) }

func (s *Standbys) drop(doomed func(*standby) bool) {
	for _, each := range s.remove(doomed) {
		each.cancel()
		if <-each.loaded; each.guest != nil {
			each.guest.Discard()
		}
	}
}

// remove asks about each in turn, the oldest first.
func (s *Standbys) remove(wanted func(*standby) bool) (removed []*standby) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var rest []*standby
	for _, each := range s.list {
		if wanted(each) {
			removed = append(removed, each)
		} else {
			rest = append(rest, each)
		}
	}
	s.list = rest
	return removed
}
