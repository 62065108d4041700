package sleep

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

const (
	// politeFor is how long a wake waits for others to sleep, before the host promises more than it may.
	politeFor = 2 * time.Second
	// Room is kept for the wakes that are likely in the next lookAhead, by their rate over about memory.
	lookAhead, memory = 5 * time.Second, time.Minute
)

// Quotas counts what tenants hold.
type Quotas interface {
	Admit(tenancy.Reservation) error
	Count(tenancy.Reservation)
	Release(tenancy.Reservation)
}

// A Loan is the room that a sleeper has given back.
type Loan struct {
	Tenant string
	// Needs is what its wake takes of the host.
	admission.Needs
	// OfQuota means that its tenant may use the room too, which is not so if the node has put it to
	// sleep unasked.
	OfQuota bool

	repaying sync.Mutex
	// These are guarded by Room.mu.
	repaid  bool
	waiters int
	since   time.Time // of the wait
	refusal error
}

func (l *Loan) size() api.Size { return api.Size{CPUs: int(l.CPUs), MemoryBytes: int64(l.Promised)} }

func (l *Loan) reservation() tenancy.Reservation {
	return tenancy.Reservation{Tenant: l.Tenant, Size: l.size()}
}

func (l *Loan) overQuota() bool { return l.refusal != nil && !lacksHost(l.refusal) }

func lacksHost(refusal error) bool {
	code := api.CodeOf(refusal)
	return code == api.CodeNoCapacity || code == api.CodeMemoryPressure
}

// Room lends out what sleepers have been promised, and gets it back for their wakes, ahead of all else.
// It is safe for concurrent use.
type Room struct {
	Gate   *admission.Gate
	Quotas Quotas
	// Freed hears that there is more room.
	Freed func()

	mu      sync.Mutex
	lent    admission.Needs
	waiting []*Loan         // oldest first
	woken   admission.Needs // lately, each wake counting for less as it ages
	aged    time.Time
}

// Lend gives up a sleeper's room. Await or Take must follow.
func (r *Room) Lend(l *Loan) {
	r.change(func() { r.lent = r.lent.Plus(l.Needs, 1) })
	if r.Gate.Release(l.size(), 1); l.OfQuota {
		r.Quotas.Release(l.reservation())
	}
	r.Freed()
}

// change keeps the gate's headroom up to date.
func (r *Room) change(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	r.woken, r.aged = admission.Needs{}.Plus(r.woken, math.Exp(-float64(now.Sub(r.aged))/float64(memory))), now
	f()
	keep := admission.Needs{}.Plus(r.woken, float64(lookAhead)/float64(memory))
	for _, l := range r.waiting {
		if !l.overQuota() {
			keep = keep.Plus(l.Needs, 1)
		}
	}
	r.Gate.KeepForWakes(keep.AtMost(r.lent))
}

// Age lets the headroom fall while nothing wakes.
func (r *Room) Age() { r.change(func() {}) }

// Await gets a loan back for a wake. It never exceeds the tenant's quota, for which that tenant's wakes
// wait in turn, and it waits while the host's memory is exhausted. If ctx ends first, the error is the
// last refusal.
func (r *Room) Await(ctx context.Context, l *Loan) error {
	defer r.change(func() {
		if l.waiters--; l.waiters == 0 {
			r.waiting = slices.DeleteFunc(r.waiting, func(other *Loan) bool { return other == l })
		}
	})
	r.change(func() {
		if l.waiters++; l.waiters == 1 && !l.repaid {
			r.waiting, l.since = append(r.waiting, l), time.Now()
		}
	})
	for backoff := (retry.Backoff{Next: 10 * time.Millisecond, Max: 100 * time.Millisecond}); ; {
		refusal := r.try(l)
		if refusal == nil {
			return nil
		} else if backoff.Wait(ctx) != nil {
			return admission.TimedOut(refusal)
		}
	}
}

func (r *Room) try(l *Loan) (refusal error) {
	l.repaying.Lock()
	defer l.repaying.Unlock()
	r.mu.Lock()
	repaid, overdue := l.repaid, time.Since(l.since) >= politeFor
	if i := slices.IndexFunc(r.waiting, func(other *Loan) bool { return other == l || other.Tenant == l.Tenant && other.overQuota() }); i >= 0 && r.waiting[i] != l && l.OfQuota {
		refusal = r.waiting[i].refusal
	}
	r.mu.Unlock()
	if repaid {
		return nil
	}
	if refusal == nil && l.OfQuota {
		refusal = r.Quotas.Admit(l.reservation())
	}
	if refusal == nil {
		if refusal = r.Gate.AdmitWake(l.size(), overdue); refusal != nil && l.OfQuota {
			r.Quotas.Release(l.reservation())
		}
	}
	r.mu.Lock()
	news := api.CodeOf(refusal) != api.CodeOf(l.refusal)
	l.refusal = refusal
	r.mu.Unlock()
	if refusal == nil {
		r.change(func() { r.repaid(l); r.woken = r.woken.Plus(l.Needs, 1) })
	} else if news {
		r.Age()
	}
	return refusal
}

func (r *Room) repaid(l *Loan) {
	l.repaid, l.refusal, r.lent = true, nil, r.lent.Plus(l.Needs, -1)
	r.waiting = slices.DeleteFunc(r.waiting, func(other *Loan) bool { return other == l })
}

// Take gets a loan back whether or not there is room, for a sandbox that is about to stop.
func (r *Room) Take(l *Loan) {
	l.repaying.Lock()
	defer l.repaying.Unlock()
	var due bool
	if r.change(func() {
		if due = !l.repaid; due {
			r.repaid(l)
		}
	}); !due {
		return
	}
	if r.Gate.Count(l.size()); l.OfQuota {
		r.Quotas.Count(l.reservation())
	}
}

// Refusal says why a wake waits, if it does.
func (r *Room) Refusal(l *Loan) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return l.refusal
}

// Short reports that a wake waits for room which a sleep of one of the tenant's sandboxes would give.
func (r *Room) Short(tenant string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.ContainsFunc(r.waiting, func(l *Loan) bool { return lacksHost(l.refusal) || l.Tenant == tenant && l.overQuota() })
}

// Admit refuses a tenant anything new while its wakes wait for its quota.
func (r *Room) Admit(tenant string) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if slices.ContainsFunc(r.waiting, func(l *Loan) bool { return l.Tenant == tenant && api.CodeOf(l.refusal) == api.CodeQuotaExceeded }) {
		return api.Errorf(api.CodeQuotaExceeded, "the tenant's quota is used up, and sleeping sandboxes wait for it; wait in turn (--wait-for-room), pause or delete sandboxes, or ask the operator for more")
	}
	return nil
}
