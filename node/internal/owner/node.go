package owner

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/cluster/lease"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/store"
)

// Why a fence is shut.
var (
	ErrNoLease = errors.New("the node does not hold its lease")
	ErrAlone   = errors.New("the node is in no fleet, and so has no lease")
)

// A LeaseError means that an owner does not answer, but may still hold its lease.
type LeaseError struct {
	Node string
	Left time.Duration
}

func (e *LeaseError) Error() string {
	return fmt.Sprintf("its owner, node %s, does not answer but may still hold its lease", e.Node)
}

// leaser and indexer are what a node in a fleet has, and one that is alone does without.
type (
	leaser interface {
		Held() (term uint64, held bool)
		Await(context.Context) (term uint64, held bool)
		Outwait(ctx context.Context, node string) (ended uint64, left time.Duration, err error)
	}
	indexer interface {
		AddHolding(context.Context, Holding) error
		RemoveHolding(ctx context.Context, h Holding, gone bool) error
	}
)

type alone struct{}

func (alone) Held() (uint64, bool)                               { return 0, false }
func (alone) Await(context.Context) (uint64, bool)               { return 0, false }
func (alone) AddHolding(context.Context, Holding) error          { return nil }
func (alone) RemoveHolding(context.Context, Holding, bool) error { return nil }
func (alone) Outwait(context.Context, string) (uint64, time.Duration, error) {
	return 0, 0, store.ErrNotFound
}

// Peers is what gossip tells a node. It only says where to look: ownership is settled in
// the store.
type Peers interface {
	// Alive returns the ids of the nodes that answer.
	Alive() []string
	// Taken tells a thing's former owner, if it listens, that its copy may be stale.
	Taken(ctx context.Context, former, tenant, id string)
}

// A Node is this node as an owner. It is safe for concurrent use.
type Node struct {
	id      string
	store   *chunkstore.Store
	lease   leaser
	index   indexer
	noLease error
	log     *slog.Logger

	life context.Context
	end  context.CancelFunc
	work sync.WaitGroup

	peers atomic.Pointer[Peers] // nil until Join
	// tidy means that the index has no holding of this node but those of its copies.
	tidy atomic.Bool
}

// New takes a lease that the caller keeps running, or nil for a node that is in no fleet.
func New(id string, s *chunkstore.Store, l *lease.Lease, log *slog.Logger) *Node {
	n := &Node{id: id, store: s, lease: alone{}, index: alone{}, noLease: ErrAlone, log: log}
	if l != nil {
		n.lease, n.index, n.noLease = l, s, ErrNoLease
	}
	n.life, n.end = context.WithCancel(context.Background())
	return n
}

// Join gives the node its peers. Until then it takes no other node for absent.
func (n *Node) Join(peers Peers) { n.peers.Store(&peers) }

// Close ends the node's work in the background.
func (n *Node) Close() {
	n.end()
	n.work.Wait()
}

// Term returns the latest term of the node's lease, and whether that lasts.
func (n *Node) Term() (term uint64, held bool) { return n.lease.Held() }

// IsPeer reports that a node is another of this one's fleet, and answers.
func (n *Node) IsPeer(node string) bool {
	return n.peers.Load() != nil && node != n.id && !n.IsAbsent(node)
}

// IsAbsent reports that this node is in a fleet, in which another does not answer.
func (n *Node) IsAbsent(node string) bool {
	peers := n.peers.Load()
	return peers != nil && node != n.id && !slices.Contains((*peers).Alive(), node)
}

// A Record is an ownership record, as it was read. Its content is in the field Record.
type Record struct {
	ID string
	*chunkstore.Ownership
}

// Is reports that the record is in a state.
func (r *Record) Is(s State) bool { return r.State == string(s) }

// Read returns the record of a thing that exists, or store.ErrNotFound.
func (n *Node) Read(ctx context.Context, tenant, id string) (*Record, error) {
	r, err := n.ReadAny(ctx, tenant, id)
	if err == nil && (r == nil || r.Is(Deleted)) {
		return nil, store.ErrNotFound
	}
	return r, err
}

// ReadAny is Read for a deleted record too. It returns nil if there is none.
func (n *Node) ReadAny(ctx context.Context, tenant, id string) (*Record, error) {
	stored, err := n.store.Owner(ctx, tenant, id)
	if errors.Is(err, store.ErrNotFound) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return &Record{id, stored}, nil
}

// IsOrphan reports that no node answers for a thing of which this node has no copy. The
// record names this node itself if a Take was cut short.
func (n *Node) IsOrphan(r *Record) bool {
	return !r.Is(Offered) && (r.Node == n.id || n.IsAbsent(r.Node))
}

// A Holding is an entry in the index of what each node may own.
type Holding = chunkstore.Holding

func holding(key Key, node string, epoch uint64) Holding {
	return Holding{Node: node, Tenant: key.Tenant, ID: key.ID, Epoch: epoch, Recover: key.Recover}
}

// Holdings lists what a node of the fleet may own of a tenant's.
func (n *Node) Holdings(ctx context.Context, node, tenant string) ([]Holding, error) {
	return n.store.Holdings(ctx, node, tenant)
}

// TenantOf returns the tenant of anything that the fleet has recorded, or store.ErrNotFound.
func (n *Node) TenantOf(ctx context.Context, id string) (string, error) {
	return n.store.TenantOf(ctx, id)
}

// DropHolding clears up, in the background, after another node's holding that is void. If
// that fails, the holding is passed over by whoever finds it, until its node removes it.
func (n *Node) DropHolding(h Holding) {
	n.work.Go(func() {
		ctx, cancel := context.WithTimeout(n.life, time.Minute)
		defer cancel()
		_ = n.index.RemoveHolding(ctx, h, false)
		if peers := n.peers.Load(); peers != nil && h.Node != n.id && !n.IsAbsent(h.Node) {
			(*peers).Taken(ctx, h.Node, h.Tenant, h.ID)
		}
	})
}

// tidyHoldings removes this node's holdings that a Take which was cut short has left, and
// reports whether none remains. If that Take did write the record, no other node will recover
// or resume the thing, so this one does.
func (w *Watcher) tidyHoldings(ctx context.Context) bool {
	n := w.Node
	if n.tidy.Swap(true) {
		return true
	}
	holdings, err := n.Holdings(ctx, n.id, "")
	for _, h := range holdings {
		if err != nil || w.EpochOf(h.ID) == h.Epoch {
			continue
		}
		var r *Record
		switch r, err = n.ReadAny(ctx, h.Tenant, h.ID); {
		case err != nil:
		case r == nil || r.Is(Deleted):
			err = n.index.RemoveHolding(ctx, h, true)
		case r.Epoch > h.Epoch || r.Epoch == h.Epoch && r.Node != n.id:
			err = n.index.RemoveHolding(ctx, h, false)
		default:
			n.tidy.Store(false) // the record names this node, or may yet
			if r.Epoch == h.Epoch && (h.Recover || r.Is(Offered)) {
				_, err = w.Recover(ctx, h)
			}
		}
	}
	if err != nil {
		n.tidy.Store(false)
	}
	return n.tidy.Load()
}
