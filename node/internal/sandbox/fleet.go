package sandbox

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Peers is what gossip tells a manager. It only says where to look: who may run a
// sandbox is settled in the store.
type Peers struct {
	// Alive returns the ids of the nodes that answer, this one's included.
	Alive func() []string
	// Cordoned reports that this node is to take in no more sandboxes.
	Cordoned func() bool
	// Labels are this node's, which must include those that a sandbox was placed by.
	Labels map[string]string
	// Taken tells a node that this one has taken a sandbox from it, so that it may
	// Locate the sandbox and drop its copy.
	Taken func(ctx context.Context, formerNode, tenant, id string)
}

// fleet is what a manager keeps only in a fleet.
type fleet struct {
	peers atomic.Pointer[Peers] // nil until Join
	// terms has, by id, the term of the lease in which each sandbox that recovers was last
	// known to be this node's.
	terms sync.Map
	// absences has an *absence for each node that is known of, by id.
	absences sync.Map
	// strangers bounds the reads of the store that requests with no key can cause.
	strangers *rate.Limiter
	draining  lock
}

func newFleet() *fleet { return &fleet{strangers: rate.NewLimiter(50, 200), draining: make(lock, 1)} }

func (m *Manager) inFleet() bool { return m.Lease != nil }

// Join starts to watch for nodes that die. It is called once, and only with a Lease.
func (m *Manager) Join(peers Peers) {
	m.fleet.peers.Store(&peers)
	m.work.Go(m.keepWatch)
}

// isAbsent reports that gossip does not show a node.
func (m *Manager) isAbsent(node string) bool {
	peers := m.fleet.peers.Load()
	return peers != nil && node != m.DB.NodeID && !slices.Contains(peers.Alive(), node)
}

// storeReaders bounds the ownership records that one job reads or writes at a time.
const storeReaders = 8

// keepCurrent ends the copies that others have taken or deleted while this node was out
// of touch, which is before each new term of its lease.
func (m *Manager) keepCurrent() {
	for checked, wait := uint64(0), tick; m.rest(wait); {
		term, held := m.Lease.Held()
		if wait = tick; !held || term == checked || m.Held() != nil {
			continue
		}
		var running, resting []*sandbox
		for _, sb := range m.all() {
			if sb.get().State == api.StateRunning {
				running = append(running, sb)
			} else {
				resting = append(resting, sb)
			}
		}
		var group errgroup.Group
		group.SetLimit(storeReaders)
		for _, sb := range append(running, resting...) {
			group.Go(func() error { return unlessGone(m.recheck(m.life, sb)) })
		}
		if err := group.Wait(); err == nil {
			checked = term
		} else if wait = 6 * retryAfter; m.life.Err() == nil {
			m.Log.Warn("cannot check that every sandbox is still this node's; trying again", "error", err)
		}
	}
}

// recheck asks the store whether a sandbox is still this node's. If not, it interrupts
// whatever is being done to it, forgets it and returns errNotHere.
func (m *Manager) recheck(ctx context.Context, sb *sandbox) error {
	record := sb.get()
	if !record.Store.Begun {
		return nil
	}
	switch owner, err := m.owner(ctx, record); {
	case errors.Is(err, errMoved):
		m.disown(sb)
		return m.exclusively(m.life, sb, func(_ context.Context, sb *sandbox) error { return m.forgetIfMoved(sb, err) })
	case err == nil && owner.Term == 0 && record.Store.Published == record.Store.Version:
		// It is from before the node joined the fleet, and so in no index.
		return m.progress(ctx, sb, func(record *state.Sandbox) { record.Store.Version++ })
	default:
		return err
	}
}

// disown shuts in a sandbox that the store says is another node's. Whoever next holds
// sb.operating forgets it.
func (m *Manager) disown(sb *sandbox) {
	if m.inFleet() && !sb.moved.Swap(true) {
		m.fleet.terms.Delete(sb.id)
		sb.end()
	}
}

// rest waits, and reports whether the manager still lives.
func (m *Manager) rest(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-m.life.Done():
		return false
	}
}

// unlessGone returns err, unless it says that the sandbox has left or been deleted.
func unlessGone(err error) error {
	if errors.Is(err, errNotHere) || api.CodeOf(err) == api.CodeSandboxNotFound {
		return nil
	}
	return err
}

// mayPass reports that what failed could work later with no change to the sandbox.
func mayPass(err error) bool {
	status := problem.From(err, api.CodeInternal).Status
	return status == http.StatusServiceUnavailable || status == http.StatusTooManyRequests || errors.Is(err, context.Canceled)
}
