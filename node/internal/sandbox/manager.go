package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/lease"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/network/egress"
	"github.com/kilnvm/kiln/node/internal/sandbox/clock"
	"github.com/kilnvm/kiln/node/internal/sandbox/disks"
	"github.com/kilnvm/kiln/node/internal/sandbox/pool"
	"github.com/kilnvm/kiln/node/internal/secret"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// Config is what a manager works with.
type Config struct {
	DB        *state.DB
	Host      *microvm.Host
	Snapshots *snapshots.Cache
	Catalog   *templates.Catalog
	Chunks    *chunkstore.Store
	Gate      *admission.Gate
	Tenants   *tenancy.Registry
	Egress    *egress.Service
	Secrets   *secret.Service
	Log       *slog.Logger

	// Lease is the node's, which the caller keeps running. It is nil outside a fleet.
	Lease *lease.Lease
	// Disks has the disks of each running or failed sandbox.
	Disks *disks.Set
	Pools *pool.Set
	// PrivateStore means that the store shares the data folder's fate. Nothing is then
	// uploaded, evicted or called stored, though what the store holds can be fetched.
	PrivateStore bool
	// Retention is how long a sandbox is kept once it is paused or has failed, unless it or
	// its tenant says otherwise. Zero means for ever.
	Retention time.Duration
	// CheckpointRetention is how long rolling checkpoints are kept, but for the newest.
	CheckpointRetention time.Duration
	// StartTimeout bounds a boot or a restore.
	StartTimeout time.Duration
	// Limits are those of a sandbox that asks for none, and the most that one may ask for.
	Limits api.Limits
	// OnHold, if set, is the reason for a Hold that begins with Open.
	OnHold *api.Error
	// Happened hears the type of each event.
	Happened func(eventType string)
	// Now tells the time, and Clock how much of it has passed.
	Now   func() time.Time
	Clock *clock.Clock
}

// Manager holds a node's sandboxes. It is safe for concurrent use.
type Manager struct {
	Config

	life context.Context
	end  context.CancelFunc
	work sync.WaitGroup // everything that runs in the background

	requests keylock.Set // by idempotency key
	takeover keylock.Set // by sandbox id
	fleet    *fleet

	held atomic.Pointer[api.Error] // see Hold

	// adding is held for reading between saving a new sandbox's record and taking
	// it in, so a lookup that misses can wait out that gap.
	adding sync.RWMutex

	mu        sync.Mutex
	sandboxes map[string]*sandbox
	byRequest map[string][]*sandbox // by idempotency key
	stirred   map[*sandbox]bool     // those that the next tick must look at
}

// A sandbox has four locks. In the order in which they may be taken: storing for
// its uploads, operating for every change of its record, owning for its ownership
// record in the store, and mu. Calls to a running guest need only mu.
type sandbox struct {
	id string
	// life ends when the sandbox is deleted, which interrupts any operation.
	life context.Context
	end  context.CancelFunc

	storing, operating, owning lock

	moved  atomic.Bool                   // see disown
	moving atomic.Pointer[chan struct{}] // see awaitMove

	mu      sync.Mutex
	record  *state.Sandbox // replaced, never changed
	vm      *microvm.VM    // non-nil exactly while the record says running
	pausing bool           // new calls to the guest must wait for the outcome
	halted  *microvm.VM    // vm, while its CPUs are stopped behind its fence
	owed    bool           // see owe
	calls   int            // to the guest, under way
	lastUse time.Time
	upload  upload
	chores  chores
}

type lock chan struct{}

func (l lock) acquire(ctx context.Context) error {
	select {
	case l <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (l lock) release() { <-l }

func (sb *sandbox) current() (*state.Sandbox, *microvm.VM) {
	sb.mu.Lock()
	defer sb.mu.Unlock()
	return sb.record, sb.vm
}

func (sb *sandbox) get() *state.Sandbox {
	record, _ := sb.current()
	return record
}

// add takes in a sandbox whose record is already saved.
func (m *Manager) add(record *state.Sandbox, vm *microvm.VM) *sandbox {
	sb := &sandbox{
		id: record.ID, record: record, vm: vm, lastUse: m.Now(),
		storing: make(lock, 1), operating: make(lock, 1), owning: make(lock, 1),
	}
	sb.chores.lastRolling = m.Now()
	m.countStored(record)
	sb.life, sb.end = context.WithCancel(m.life)
	m.mu.Lock()
	m.sandboxes[sb.id], m.stirred[sb] = sb, true
	if key := record.Request.Key; key != "" {
		m.byRequest[key] = append(m.byRequest[key], sb)
	}
	m.mu.Unlock()
	if vm != nil {
		m.watch(sb, vm)
	}
	return sb
}

func (m *Manager) remove(sb *sandbox) {
	key := sb.get().Request.Key
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.sandboxes[sb.id] == sb {
		delete(m.sandboxes, sb.id)
		m.fleet.terms.Delete(sb.id)
	}
	if m.byRequest[key] = slices.DeleteFunc(m.byRequest[key], func(other *sandbox) bool { return other == sb }); len(m.byRequest[key]) == 0 {
		delete(m.byRequest, key)
	}
}

func (m *Manager) all() []*sandbox {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.sandboxes))
}

// errNotHere means that the node has no record of a sandbox, though the store may.
var errNotHere = errors.New("the sandbox is not on this node")

func (m *Manager) local(tenant, id string) (*sandbox, error) {
	look := func() *sandbox {
		m.mu.Lock()
		defer m.mu.Unlock()
		return m.sandboxes[id]
	}
	sb := look()
	if sb == nil {
		m.adding.Lock()
		sb = look()
		m.adding.Unlock()
	}
	// Another tenant's sandbox takes the same path as an absent one, to the same answer.
	if sb == nil || sb.get().Tenant != tenant {
		return nil, errNotHere
	}
	switch {
	case sb.get().State != state.Deleted:
		return sb, nil
	case sb.moved.Load():
		return nil, errNotHere
	default:
		return nil, notFound(id)
	}
}

func notFound(id string) error {
	return api.Errorf(api.CodeSandboxNotFound, "there is no sandbox %.80q; it may have been deleted or have timed out, and `kiln ls` lists the rest", id)
}

// operate runs f as the sandbox's only operation, taking the sandbox over from the
// store if it is paused there. f's context ends if the sandbox is deleted, but not
// if the caller leaves: a change that has begun is finished.
func (m *Manager) operate(ctx context.Context, tenant, id string, f func(context.Context, *sandbox) error) (*sandbox, error) {
	for {
		sb, err := m.find(ctx, tenant, id)
		if err == nil {
			err = sb.awaitMove(ctx)
		}
		if err != nil {
			return nil, err
		}
		if err := m.exclusively(ctx, sb, f); !errors.Is(err, errNotHere) {
			return sb, err
		}
	}
}

func (m *Manager) exclusively(ctx context.Context, sb *sandbox, f func(context.Context, *sandbox) error) error {
	if err := sb.operating.acquire(ctx); err != nil {
		return err
	}
	defer sb.operating.release()
	if sb.moved.Load() {
		return m.forgetIfMoved(sb, errMoved)
	}
	if sb.get().State == state.Deleted {
		return notFound(sb.id)
	}
	err := f(sb.life, sb)
	if err != nil && sb.moved.Load() {
		return m.forgetIfMoved(sb, errMoved)
	}
	if err != nil && !errors.Is(err, errNotHere) && sb.life.Err() != nil && m.life.Err() == nil {
		return notFound(sb.id) // a delete interrupted f
	}
	return err
}

// lookup returns a sandbox's record from this node, or else from the store.
func (m *Manager) lookup(ctx context.Context, tenant, id string) (*state.Sandbox, error) {
	sb, err := m.local(tenant, id)
	if errors.Is(err, errNotHere) {
		record, owner, err := m.remote(ctx, tenant, id)
		if err != nil {
			return nil, err
		}
		return m.fromAfar(record, owner), nil
	}
	if err != nil {
		return nil, err
	}
	return sb.get(), nil
}

// Get describes a sandbox.
func (m *Manager) Get(ctx context.Context, tenant, id string) (api.Sandbox, error) {
	record, err := m.lookup(ctx, tenant, id)
	if err != nil {
		return api.Sandbox{}, err
	}
	return m.view(record), nil
}

// Console returns what a running sandbox has lately printed on its console, or the
// last lines of a failed one's.
func (m *Manager) Console(ctx context.Context, tenant, id string) (string, error) {
	if sb, err := m.local(tenant, id); err == nil {
		if _, vm := sb.current(); vm != nil {
			return vm.Slot.Process.Console.String(), nil
		}
	}
	record, err := m.lookup(ctx, tenant, id)
	if err != nil || record.Failure == nil {
		return "", err
	}
	return record.Failure.Console + "\n", nil
}

// Count tallies the sandboxes by state.
func (m *Manager) Count() map[api.State]int {
	count := map[api.State]int{api.StateRunning: 0, api.StatePaused: 0, api.StateFailed: 0}
	for _, sb := range m.all() {
		count[sb.get().State]++
	}
	delete(count, state.Deleted)
	return count
}

// Close stops managing, and leaves the VMs running for the next node. No call may
// be under way or follow, unless Interrupt has come first.
func (m *Manager) Close() {
	m.Interrupt()
	m.work.Wait()
	for _, sb := range m.all() {
		if _, vm := sb.current(); vm != nil {
			vm.Slot.Abandon()
		}
	}
}

// Interrupt makes all operations, present and future, give up.
func (m *Manager) Interrupt() { m.end() }
