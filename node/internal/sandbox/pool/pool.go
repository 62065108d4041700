package pool

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates"
)

const (
	// demandWindow is how long a create counts towards a pool's target.
	demandWindow = time.Minute
	// recheck is how soon a pool follows a template that is built or deleted.
	recheck = 3 * time.Second
	// retryAfter is the wait after a guest could not be made.
	retryAfter = time.Minute
)

// A Guest is parked, on disks of its own that are flushed.
type Guest struct {
	VM    *microvm.VM
	Disks string
}

// Discard ends a guest that is of no use.
func (s *Set) Discard(guest *Guest) {
	if guest.VM != nil {
		if err := guest.VM.Stop(); err != nil {
			s.Log.Error("cannot free a pooled guest's slot", "error", err)
		}
	}
	s.Disks.Remove(guest.Disks)
}

// A pool has one goroutine, which alone adds guests.
type pool struct {
	*Set
	key     string
	changed chan struct{}
	close   func()

	mu       sync.Mutex
	status   api.Pool // but for Ready and Target
	snapshot string   // the folder of what the template now stands for
	guests   []*Guest // oldest first
	demand   []time.Time
}

func (s *Set) open(record state.Pool) *pool {
	p := &pool{Set: s, key: record.Key(), changed: make(chan struct{}, 1), status: api.Pool{PoolRequest: record.PoolRequest, Tenant: record.Tenant}}
	ctx, cancel := context.WithCancel(context.Background())
	var keeping sync.WaitGroup
	keeping.Go(func() { p.keepFilled(ctx, record) })
	p.close = func() {
		cancel()
		keeping.Wait()
		p.trim(0)
	}
	return p
}

func (p *pool) wake() {
	select {
	case p.changed <- struct{}{}:
	default:
	}
}

func (p *pool) resize(least, most int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.status.Min, p.status.Max = least, most
	p.wake()
}

func (p *pool) view() api.Pool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.demand = slices.DeleteFunc(p.demand, func(at time.Time) bool { return time.Since(at) > demandWindow })
	view := p.status
	view.Ready, view.Target = len(p.guests), min(max(len(p.demand), view.Min), view.Max)
	return view
}

func (p *pool) take(snapshot string) *Guest {
	p.mu.Lock()
	defer p.mu.Unlock()
	if snapshot != p.snapshot {
		return nil
	}
	p.demand = append(p.demand[max(len(p.demand)+1-p.status.Max, 0):], time.Now())
	p.wake()
	if len(p.guests) == 0 {
		p.status.Misses++
		return nil
	}
	guest := p.guests[0]
	p.guests = p.guests[1:]
	p.status.Hits++
	return guest
}

// trim drops the guests beyond a count, and those that have died.
func (p *pool) trim(count int) {
	var kept, doomed []*Guest
	p.mu.Lock()
	for _, guest := range p.guests {
		if len(kept) < count && guest.VM.Slot.Process.Err() == nil {
			kept = append(kept, guest)
		} else {
			doomed = append(doomed, guest)
		}
	}
	p.guests = kept
	p.mu.Unlock()
	for _, guest := range doomed {
		p.Discard(guest)
	}
}

// switchSnapshot makes the pool one of another snapshot's guests, or of none.
func (p *pool) switchSnapshot(snapshot string) {
	if snapshot != p.snapshot { // only this goroutine writes it
		p.trim(0)
		p.mu.Lock()
		defer p.mu.Unlock()
		p.snapshot = snapshot
	}
}

// A blockedError keeps a pool from being filled, and is no fault.
type blockedError struct{ error }

func (p *pool) keepFilled(ctx context.Context, record state.Pool) {
	for p.Host.Traffic.AwaitLull(ctx) == nil {
		added, err := p.fillStep(ctx, record)
		problem, changed, wait := "", p.changed, recheck
		if err != nil {
			problem = err.Error()
			if _, expected := errors.AsType[blockedError](err); !expected && ctx.Err() == nil {
				p.Log.Warn("cannot fill a pool", "tenant", record.Tenant, "template", record.Template, "error", err)
				changed, wait = nil, retryAfter
			}
		}
		p.mu.Lock()
		p.status.Problem = problem
		p.mu.Unlock()
		if added {
			continue
		}
		select {
		case <-changed:
		case <-time.After(wait):
		case <-ctx.Done():
		}
	}
}

// fillStep takes one step towards the target.
func (p *pool) fillStep(ctx context.Context, record state.Pool) (added bool, err error) {
	if err := p.held(); err != nil {
		return false, blockedError{err}
	}
	t, s, release, err := p.Catalog.Open(ctx, templates.Want{Tenant: record.Tenant, Template: record.Template, Size: record.Size})
	if err != nil {
		if p.switchSnapshot(""); api.CodeOf(err) == api.CodeTemplateNotFound {
			err = blockedError{err}
		}
		return false, err
	}
	defer release()
	p.switchSnapshot(s.Dir)
	p.trim(p.view().Target)
	if now := p.view(); now.Ready >= now.Target {
		return false, nil
	}
	// It takes more room to fill a pool than to keep it, lest it be filled and shed in turn.
	if memory, disk := p.Gate.Rooms(); memory.Low() || memory.Free < 2*memory.Reserve || disk.Headroom < disk.Reserve*5/2 {
		return false, blockedError{errors.New("the host is near its reserve of memory or disk")}
	}
	guest, err := p.restore(ctx, t, s)
	if err != nil {
		p.Discard(guest)
		return false, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.guests = append(p.guests, guest)
	return true, nil
}

// restore returns what it has made, even with an error.
func (p *pool) restore(ctx context.Context, t *state.Build, s *snapshot.Snapshot) (*Guest, error) {
	machine, flushed, err := p.Disks.Add(s.Dir)
	guest := &Guest{Disks: machine}
	if err != nil {
		return guest, err
	}
	guest.VM, err = p.Host.Start(ctx, microvm.Spec{
		Shape: s.Shape, Dir: p.Disks.Dir(machine), Snapshot: s, Background: true,
		Identity: microvm.Identity{Env: t.Env, User: t.User, Workdir: t.Workdir}.Renamed("pooled"),
	})
	if err == nil {
		err = guest.VM.Park(ctx)
	}
	return guest, cmp.Or(err, flushed())
}
