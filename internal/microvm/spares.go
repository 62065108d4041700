package microvm

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/kilnvm/kiln/internal/retry"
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
	mu    sync.Mutex
	ready []*prepared
	taken chan struct{} // holds a token after a take
}

// take returns nil if there is none. An idle VMM is the first thing that a host
// short of memory kills, so it checks.
func (s *spares) take() *prepared {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.ready) > 0 {
		p := s.ready[0]
		s.ready = s.ready[1:]
		select {
		case s.taken <- struct{}{}:
		default:
		}
		if p.slot.Process == nil || p.slot.Process.Alive() {
			return p
		}
		_ = p.slot.Release() // on failure it stays taken, until the next node sweeps it
	}
	return nil
}

// Spares counts the slots that are prepared.
func (h *Host) Spares() int {
	h.spares.mu.Lock()
	defer h.spares.mu.Unlock()
	return len(h.spares.ready)
}

// sparesRetry is the wait after a slot could not be prepared.
const sparesRetry = 5 * time.Second

// KeepSpares prepares slots, in lulls, so that count are ready. When ctx ends it
// releases those that are left. Slots.Leftovers must have come first.
func (h *Host) KeepSpares(ctx context.Context, count int, report func(error)) {
	for ctx.Err() == nil {
		if h.Spares() >= count {
			select {
			case <-h.spares.taken:
			case <-ctx.Done():
			}
		} else if err := h.addSpare(ctx); err != nil && ctx.Err() == nil {
			report(err)
			_ = retry.Sleep(ctx, sparesRetry)
		}
	}
	var releasing sync.WaitGroup
	for p := h.spares.take(); p != nil; p = h.spares.take() {
		releasing.Go(func() {
			if err := p.slot.Release(); err != nil {
				report(err)
			}
		})
	}
	releasing.Wait()
}

func (h *Host) addSpare(ctx context.Context) error {
	if err := h.Traffic.AwaitLull(ctx); err != nil {
		return err
	}
	p, err := h.prepare(ctx, h.Driver)
	if err != nil {
		return err
	}
	h.spares.mu.Lock()
	defer h.spares.mu.Unlock()
	h.spares.ready = append(h.spares.ready, p)
	return nil
}
