package pool

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates"
)

const (
	// recheck is how soon a pool follows a template that is built or deleted.
	recheck = 3 * time.Second
	// retryAfter is the wait after a guest could not be made.
	retryAfter = time.Minute
)

// A pool has one goroutine, which alone has guests added.
type pool struct {
	*Set
	key     string
	changed chan struct{}
	close   func()

	mu     sync.Mutex
	status api.Pool // but for Ready and Target
	kind   kind     // of its guests
	guests []*Guest // oldest first
	demand microvm.Demand
}

// A kind is what a template and a size now stand for.
type kind struct {
	snapshot string // its folder
	size     api.Size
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
	view := p.status
	view.Ready, view.Target = len(p.guests), p.demand.Within(view.Min, view.Max)
	return view
}

func (p *pool) take(wanted kind) *Guest {
	p.mu.Lock()
	defer p.mu.Unlock()
	if wanted != p.kind {
		return nil
	}
	p.demand.Note(p.status.Max)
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
		guest.Discard()
	}
}

// switchTo makes the pool one of other guests, or of none.
func (p *pool) switchTo(next kind) {
	if next != p.kind { // only this goroutine writes it
		p.trim(0)
		p.mu.Lock()
		defer p.mu.Unlock()
		p.kind = next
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
		if p.switchTo(kind{}); api.CodeOf(err) == api.CodeTemplateNotFound {
			err = blockedError{err}
		}
		return false, err
	}
	defer release()
	p.switchTo(kind{s.Dir, t.Size})
	p.trim(p.view().Target)
	now := p.view()
	if now.Ready >= now.Target {
		return false, nil
	}
	// It takes more room to fill a pool than to keep it, lest it be filled and shed in turn.
	if memory, disk := p.Gate.Rooms(); memory.Low() || memory.Free < 2*memory.Reserve || disk.Headroom < disk.Reserve*5/2 {
		return false, blockedError{errors.New("the host is near its reserve of memory or disk")}
	}
	identity := microvm.Identity{Env: t.Env, User: t.User, Workdir: t.Workdir}
	// The tenant whose pool it is then need not wait for its CA to be installed.
	if identity.CA, err = p.CA(ctx, record.Tenant); err != nil {
		return false, err
	}
	p.Host.Traffic.Yield(ctx)
	err = p.Host.Traffic.Ahead(ctx, now.Target-now.Ready, func(ctx context.Context) error {
		guest, err := p.restore(ctx, microvm.Spec{Snapshot: s, Background: true, Identity: identity.Renamed("pooled")})
		if err != nil {
			return err
		}
		if err = guest.VM.Fit(ctx, t.Size, false); err == nil {
			err = guest.VM.Park(ctx)
		}
		if err != nil {
			guest.Discard()
			return err
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		p.guests = append(p.guests, guest)
		return nil
	})
	return err == nil, err
}
