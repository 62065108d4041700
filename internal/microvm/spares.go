package microvm

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/kilnvm/kiln/internal/vmm"
)

// A prepared slot lacks only the knowledge of what to run: it has its cgroup, its
// namespace with the egress sockets, and on Firecracker a jail with an idle VMM.
type prepared struct {
	slot  *vmm.Slot
	start vmm.Start
}

func (h *Host) prepare(ctx context.Context, driver vmm.Driver) (*prepared, error) {
	slot, err := h.Slots.Take()
	if err != nil {
		return nil, err
	}
	start, err := driver.Prepare(ctx, slot)
	if err != nil {
		return nil, errors.Join(err, slot.Release())
	}
	return &prepared{slot, start}, nil
}

// spares are slots that were prepared for Host.Driver before anybody asked.
type spares struct {
	// growth is how many times their least number demand may have kept ready.
	growth int
	taken  chan struct{} // holds a token after a take

	mu     sync.Mutex
	ready  []*prepared
	least  int
	demand Demand
	usual  vmm.Shape // of the last start
}

func newSpares(cpus int) *spares {
	return &spares{growth: max(cpus/16, 1), taken: make(chan struct{}, 1)}
}

// take returns nil if there is none. An idle VMM is the first thing that a host
// short of memory kills, so it checks.
func (s *spares) take(shape vmm.Shape) *prepared {
	s.mu.Lock()
	s.usual = shape
	s.demand.Note(s.least * s.growth)
	s.mu.Unlock()
	select {
	case s.taken <- struct{}{}:
	default:
	}
	for {
		p := s.next()
		if p == nil || p.slot.Process == nil || p.slot.Process.Alive() {
			return p
		}
		_ = p.slot.Release() // on failure it stays taken, until the next node sweeps it
	}
}

func (s *spares) next() (p *prepared) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.ready) > 0 {
		p, s.ready = s.ready[0], s.ready[1:]
	}
	return p
}

// Spares counts the slots that are prepared, and those that are to be.
func (h *Host) Spares() (ready, target int) {
	s := h.spares
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.ready), s.demand.Within(s.least, s.least*s.growth)
}

// sparesRetry is the wait after a slot could not be prepared, and between looks at falling demand.
const sparesRetry = 5 * time.Second

// KeepSpares has at least so many slots ready, and on a large host more while they are in demand.
// The returned function prepares them, in lulls, and when its context ends releases those that are
// left. Slots.Leftovers must have come first.
func (h *Host) KeepSpares(least int, report func(error)) func(context.Context) {
	h.spares.mu.Lock()
	defer h.spares.mu.Unlock()
	h.spares.least = least
	return func(ctx context.Context) {
		for ctx.Err() == nil {
			ready, target := h.Spares()
			taken := h.spares.taken
			if ready < target {
				err := h.Traffic.Ahead(ctx, target-ready, h.addSpare)
				if err == nil || ctx.Err() != nil {
					continue
				}
				report(err)
				taken = nil
			}
			h.dropSpares(ready-target, report)
			select {
			case <-taken:
			case <-time.After(sparesRetry):
			case <-ctx.Done():
			}
		}
		ready, _ := h.Spares()
		h.dropSpares(ready, report)
	}
}

func (h *Host) addSpare(ctx context.Context) error {
	p, err := h.prepare(ctx, h.Driver)
	if err != nil {
		return err
	}
	s := h.spares
	s.mu.Lock()
	usual := s.usual
	s.mu.Unlock()
	if usual.CPUs > 0 {
		_ = p.slot.Limit(usual, h.Driver.Overhead()) // the start sets what differs, or has failed here
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ready = append(s.ready, p)
	return nil
}

func (h *Host) dropSpares(count int, report func(error)) {
	var releasing sync.WaitGroup
	for range count {
		if p := h.spares.next(); p != nil {
			releasing.Go(func() {
				if err := p.slot.Release(); err != nil {
					report(err)
				}
			})
		}
	}
	releasing.Wait()
}
