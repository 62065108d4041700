package sandbox

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/state"
)

// census is how often the leases are listed, for nodes that gossip never showed to this
// one, and how often a dead node is looked at again.
const census = 10 * time.Minute

// An absence is what this node has done about another since gossip last showed it.
type absence struct {
	busy atomic.Bool // guards the rest, but for empty
	// empty means that the node is dead, and owns nothing.
	empty atomic.Bool
	// restUntil is set once nothing is left for this node to do.
	restUntil time.Time
	// rounds counts the looks at its holdings since its lease ended.
	rounds int
	// passed has the holdings that this node cannot recover.
	passed sync.Map
}

// Absent returns the nodes that gossip does not show, and that may own sandboxes.
func (m *Manager) Absent() (nodes []string) {
	peers := m.fleet.peers.Load()
	if peers == nil {
		return nil
	}
	alive := m.aliveSet(peers)
	for node, a := range m.fleet.absences.Range {
		if !alive[node.(string)] && !a.(*absence).empty.Load() {
			nodes = append(nodes, node.(string))
		}
	}
	slices.Sort(nodes)
	return nodes
}

func (m *Manager) aliveSet(peers *Peers) map[string]bool {
	alive := map[string]bool{m.DB.NodeID: true}
	for _, node := range peers.Alive() {
		alive[node] = true
	}
	return alive
}

// keepWatch waits out the leases of absent nodes, and recovers what they leave. While
// gossip shows every node, it costs the store only the census.
func (m *Manager) keepWatch() {
	peers := m.fleet.peers.Load()
	var counted time.Time
	for first := true; first || m.rest(m.Lease.Period()/3); first = false {
		if time.Since(counted) > census {
			if nodes, err := m.Lease.Nodes(m.life); err == nil {
				counted = time.Now()
				for _, node := range nodes {
					m.fleet.absences.LoadOrStore(node, &absence{})
				}
			}
		}
		alive := m.aliveSet(peers)
		for node := range alive {
			m.fleet.absences.Store(node, &absence{})
		}
		// At first gossip may have yet to meet the others.
		if _, held := m.Lease.Held(); first || !held || m.Held() != nil {
			continue
		}
		for key, value := range m.fleet.absences.Range {
			if node, a := key.(string), value.(*absence); !alive[node] && !a.busy.Swap(true) {
				m.work.Go(func() {
					defer a.busy.Store(false)
					if err := m.attend(node, a, alive); err != nil && m.life.Err() == nil {
						m.Log.Warn("cannot yet recover all that an absent node had", "node", node, "error", err)
					}
				})
			}
		}
	}
}

// attend does one round of what an absent node calls for.
func (m *Manager) attend(node string, a *absence, alive map[string]bool) error {
	if time.Now().Before(a.restUntil) {
		return nil
	}
	ended, _, err := m.Lease.Outwait(m.life, node)
	if errors.Is(err, store.ErrNotFound) {
		a.restUntil = time.Now().Add(census) // it never reached the store
		return nil
	}
	if err != nil || ended == 0 {
		return err
	}
	holdings, err := m.Chunks.Holdings(m.life, node, "")
	if err != nil {
		return err
	}
	a.empty.Store(len(holdings) == 0)
	holdings = slices.DeleteFunc(holdings, func(h chunkstore.Holding) bool {
		_, passed := a.passed.Load(h)
		return passed || !h.Recover
	})
	if len(holdings) == 0 {
		a.restUntil = time.Now().Add(census)
		a.passed.Clear()
	}
	if m.fleet.peers.Load().Cordoned() {
		return nil
	}
	// Each sandbox has its own order of nodes, and each round lets twice as many try. So
	// the work is spread with no agreement, and the conditional write settles any tie.
	turns := 1 << min(a.rounds, 20)
	a.rounds++
	var group errgroup.Group
	group.SetLimit(runtime.NumCPU())
	for _, h := range holdings {
		if rank(h.Sandbox, m.DB.NodeID, alive) >= turns {
			continue
		}
		group.Go(func() error {
			err := unlessGone(m.rescue(h))
			if err == nil || !mayPass(err) {
				a.passed.Store(h, true)
			}
			if errors.Is(err, errNotForRescue) {
				return nil
			}
			return err
		})
	}
	return group.Wait()
}

// rank counts the nodes whose turn at a sandbox comes before this one's.
func rank(id, node string, alive map[string]bool) (before int) {
	own := sha256.Sum256([]byte(id + node))
	for other := range alive {
		if sum := sha256.Sum256([]byte(id + other)); bytes.Compare(sum[:], own[:]) < 0 {
			before++
		}
	}
	return before
}

var errNotForRescue = errors.New("the sandbox is not for this node to recover")

// rescue takes a sandbox from a dead node and runs it, if it is meant to run and fits here.
func (m *Manager) rescue(h chunkstore.Holding) error {
	var room undo.Stack
	defer room.Run()
	if sb, err := m.local(h.Tenant, h.Sandbox); err == nil {
		if err := m.recheck(m.life, sb); !errors.Is(err, errNotHere) {
			return err
		}
	}
	sb, err := m.acquire(m.life, h.Tenant, h.Sandbox, func(ctx context.Context, record *state.Sandbox, owner *chunkstore.Ownership) error {
		room.Run() // that of an attempt which lost its race
		if owner.Epoch > h.Epoch+1 {
			m.release(h)
		}
		var from *state.Snapshot
		switch {
		case owner.Node != h.Node && owner.Node != m.DB.NodeID:
			return errNotForRescue
		case pausedWithHost(record):
			from = record.Pause
		case mayRecover(record):
			from = &recoveryPoint(record).Snapshot
		default:
			return errNotForRescue
		}
		if _, err := m.Host.DriverFor(vmm.Platform(from.Platform)); err != nil && !from.DiskOnly {
			return errNotForRescue
		}
		for key, want := range record.NodeLabels {
			if value, has := m.fleet.peers.Load().Labels[key]; !has || value != want {
				return errNotForRescue
			}
		}
		if err := m.ifAbandoned(ctx, record, owner); api.CodeOf(err) == api.CodeSandboxElsewhere {
			return errNotForRescue // the node is back
		} else if err != nil {
			return err
		}
		if record.Pause == nil {
			record.LostOn = h.Node
		}
		return m.admit(&room, record, 1)
	})
	if err != nil {
		return err
	}
	sb.owe()
	return m.exclusively(m.life, sb, func(ctx context.Context, sb *sandbox) error { return m.carryOn(ctx, sb, room.Run) })
}
