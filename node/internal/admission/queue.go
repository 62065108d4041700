package admission

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

const (
	// maxWaiting bounds the queue. A tenant may have no more places than are still free.
	maxWaiting = 4096
	// lookEvery is for room that comes with no release here: pressure eases, or another node
	// gives back some of a quota.
	lookEvery = 250 * time.Millisecond
	// Room is saved up for a large request during saveFor of each saveEvery.
	saveFor, saveEvery = 15 * time.Second, time.Minute
)

// A Request asks for room.
type Request struct {
	tenancy.Reservation
	// Patience is how long it may wait. Zero means not at all.
	Patience time.Duration
	// Wakes means that a call is to wake a paused sandbox.
	Wakes bool
}

func (r Request) vms() int { return r.Sandboxes + r.Builds }

func (r Request) memory() int64 { return int64(r.vms()) * r.Size.MemoryBytes }

// smallerThan reports that r might fit where other does not.
func (r Request) smallerThan(other Request) bool {
	n, m := int64(r.vms()), int64(other.vms())
	return n*int64(r.Size.CPUs) < m*int64(other.Size.CPUs) || r.memory() < other.memory() || n*r.Size.DiskBytes < m*other.Size.DiskBytes
}

// Quotas is what a queue asks about tenants.
type Quotas interface {
	// CouldHold refuses a reservation that is larger than its tenant's quota.
	CouldHold(tenancy.Reservation) error
	// Memory is how much a tenant's VMs have been promised on this node.
	Memory(tenant string) int64
}

// A Queue has requests wait for room. Each tenant's requests stand in a line, and the lines
// take turns. It is safe for concurrent use.
type Queue struct {
	gate    *Gate
	quotas  Quotas
	wake    chan struct{}
	stopped chan struct{}

	mu      sync.Mutex
	lines   []*line // in the order of their turns; none is empty
	serving bool
	saving  time.Time // when room last began to be saved up
}

// A tenant's builds have a line of their own, since they have a quota of their own. So have
// its wakes, since work that has begun must not stand behind all that has not.
type lineKey struct {
	tenant        string
	builds, wakes bool
}

func (r Request) key() lineKey { return lineKey{r.Tenant, r.Builds > 0, r.Wakes} }

type line struct {
	lineKey
	waiters []*waiter
	refusal error // the last that any of them got
}

// An OverShareError is a refusal for what one tenant has taken of a node that still has room for others.
type OverShareError struct{ Refusal error }

func (e OverShareError) Error() string { return e.Refusal.Error() }
func (e OverShareError) Unwrap() error { return e.Refusal }

func (l *line) overQuota() bool { return api.CodeOf(l.refusal) == api.CodeQuotaExceeded }

// waitsAlone reports that the line lacks something which is its tenant's own.
func (l *line) waitsAlone() bool {
	_, overShare := errors.AsType[OverShareError](l.refusal)
	return overShare || l.overQuota()
}

type waiter struct {
	Request
	turn  chan struct{} // tells it to try
	tried chan struct{} // tells that it was refused
	left  chan struct{} // closed once it is out of its line
}

// NewQueue returns an empty queue.
func NewQueue(gate *Gate, quotas Quotas) *Queue {
	return &Queue{gate: gate, quotas: quotas, wake: make(chan struct{}, 1), stopped: make(chan struct{})}
}

// Admit calls try at each of the request's turns, until that no longer lacks room or the
// request's patience is over. try takes all of the room or none, and does nothing slow, since
// others wait for it. A refusal has RetryAfterSeconds if a longer wait might have helped.
func (q *Queue) Admit(ctx context.Context, r Request, try func() error) error {
	refusal := q.behindOthers(r)
	if refusal == nil {
		if refusal = try(); r.Patience <= 0 || !LacksRoom(refusal) {
			return refusal
		}
	}
	if err := cmp.Or(q.quotas.CouldHold(r.Reservation), q.gate.CouldHold(r.Size, r.vms())); err != nil {
		return err
	}
	if r.Patience <= 0 {
		return refusal
	}
	w := &waiter{Request: r, turn: make(chan struct{}), tried: make(chan struct{}), left: make(chan struct{})}
	l := q.join(w, refusal)
	if l == nil {
		return tryLater(refusal, "the node's queue has no place left for this tenant")
	}
	served := false
	defer func() { q.leave(l, w, served) }()
	for over := time.After(r.Patience); ; {
		select {
		case <-w.turn:
			if refusal = try(); !LacksRoom(refusal) {
				served = refusal == nil
				return refusal
			}
			q.mu.Lock()
			l.refusal = refusal
			q.mu.Unlock()
			w.tried <- struct{}{}
		case <-over:
			return TimedOut(refusal)
		case <-q.stopped:
			return ErrStopped
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// ErrStopped ends the waits on a node that stops.
var ErrStopped error = api.Errorf(api.CodeHostBusy, "the node stopped while the request waited for room; try again when it is back, or on another node")

// TimedOut is the error of a request whose patience is over, given its last refusal.
func TimedOut(refusal error) error { return tryLater(refusal, "no room came in time") }

func tryLater(refusal error, why string) error {
	err := api.Errorf(api.CodeOf(refusal), "%s: %v", why, refusal)
	err.RetryAfterSeconds = 1
	return err
}

// behindOthers refuses a new request that would take the room of one that waits.
func (q *Queue) behindOthers(r Request) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	own := q.lineOf(r)
	if own != nil && own.overQuota() {
		return api.Errorf(api.CodeQuotaExceeded, "the tenant's quota is used up, and earlier requests wait for it; wait in turn (--wait-for-room), pause or delete sandboxes, or ask the operator for more")
	}
	if own != nil || q.yields(r, q.lines) {
		return api.Errorf(api.CodeNoCapacity, "the node is full, and earlier requests wait for room; wait in turn (--wait-for-room), pause or delete sandboxes, or use another node")
	}
	return nil
}

func (q *Queue) lineOf(r Request) *line {
	if i := slices.IndexFunc(q.lines, func(l *line) bool { return l.lineKey == r.key() }); i >= 0 {
		return q.lines[i]
	}
	return nil
}

// yields reports that r must leave the node's room to the first of some line ahead. A smaller
// request may pass a large one, unless room is being saved up, or its tenant already has as
// much memory as the large one's would.
func (q *Queue) yields(r Request, ahead []*line) bool {
	return slices.ContainsFunc(ahead, func(l *line) bool {
		first := l.waiters[0].Request
		if l.waitsAlone() {
			return false
		}
		if !r.smallerThan(first) {
			return true
		}
		if time.Since(q.saving) >= saveEvery {
			q.saving = time.Now()
		}
		return time.Since(q.saving) < saveFor || q.quotas.Memory(r.Tenant) >= q.quotas.Memory(first.Tenant)+first.memory()
	})
}

// join returns nil if the queue has no place for w.
func (q *Queue) join(w *waiter, refusal error) *line {
	q.mu.Lock()
	defer q.mu.Unlock()
	if all, own := q.count(w.Tenant); own >= maxWaiting-all {
		return nil
	}
	l := q.lineOf(w.Request)
	if l == nil {
		l = &line{lineKey: w.key(), refusal: refusal}
		q.lines = append(q.lines, l)
		q.Wake() // for a release since the refusal
	}
	l.waiters = append(l.waiters, w)
	if !q.serving {
		q.serving = true
		go q.serve()
	}
	return l
}

// leave sends the line of a waiter that was served to the back.
func (q *Queue) leave(l *line, w *waiter, served bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if l.waiters[0] == w {
		q.Wake()
	}
	l.waiters = slices.DeleteFunc(l.waiters, func(other *waiter) bool { return other == w })
	if served || len(l.waiters) == 0 {
		q.lines = slices.DeleteFunc(q.lines, func(other *line) bool { return other == l })
	}
	if served && len(l.waiters) > 0 {
		q.lines = append(q.lines, l)
	}
	close(w.left)
}

// serve gives out turns for as long as anyone waits.
func (q *Queue) serve() {
	for {
		select {
		case <-q.wake:
		case <-time.After(lookEvery):
		}
		q.round()
		q.mu.Lock()
		serving := len(q.lines) > 0
		q.serving = serving
		q.mu.Unlock()
		if !serving {
			return
		}
	}
}

// round has the first of each line try, until one leaves, which calls for a new round.
func (q *Queue) round() {
	for w, next := q.next(0); w != nil; w, next = q.next(next) {
		select {
		case w.turn <- struct{}{}:
		case <-w.left:
		}
		select {
		case <-w.tried:
		case <-w.left:
			return
		}
	}
}

// next finds a waiter that may try, from some line on, and gives the index of the line after it.
func (q *Queue) next(from int) (*waiter, int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for i := from; i < len(q.lines); i++ {
		if w := q.lines[i].waiters[0]; !q.yields(w.Request, q.lines[:i]) {
			return w, i + 1
		}
	}
	return nil, 0
}

// Wake says that room has been given back. A try that fails must not call it.
func (q *Queue) Wake() {
	select {
	case q.wake <- struct{}{}:
	default:
	}
}

// Stop ends every wait, present and future. Call it once.
func (q *Queue) Stop() { close(q.stopped) }

// Len is how many requests wait.
func (q *Queue) Len() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	all, _ := q.count("")
	return all
}

func (q *Queue) count(tenant string) (all, own int) {
	for _, l := range q.lines {
		if all += len(l.waiters); l.tenant == tenant {
			own += len(l.waiters)
		}
	}
	return all, own
}
