package owner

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

	"github.com/kilnvm/kiln/cluster/lease"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/store"
)

// census is how often the leases are listed, for nodes that gossip never showed to this
// one, and how often a dead node is looked at again.
const census = 10 * time.Minute

// A Watcher waits out the leases of absent nodes, and has what they leave recovered. While
// gossip shows every node, it costs the store only the census.
type Watcher struct {
	// Node must have joined its peers, and Lease is its own.
	Node  *Node
	Lease *lease.Lease
	// Held returns an error while the watcher is to do nothing.
	Held func() error
	// Cordoned reports that this node is to take nothing in.
	Cordoned func() bool
	// Recover takes a thing from a dead node, if it fits here, until ctx ends. again asks for another call.
	Recover func(context.Context, Holding) (again bool, err error)
	// EpochOf returns that of this node's copy of a thing, or 0 if it has none.
	EpochOf func(id string) uint64

	absences sync.Map // an *absence for each node that is known of, by id
}

// An absence is what this node has done about another since gossip last showed it.
type absence struct {
	busy atomic.Bool // guards the rest, but for empty
	// empty means that the node is dead, and owns nothing.
	empty atomic.Bool
	// restUntil is set once nothing is left for this node to do.
	restUntil time.Time
	// rounds counts the looks at its holdings since its lease ended.
	rounds int
	// tried has the holdings that this node is done with.
	tried sync.Map
}

// Absent returns the nodes that gossip does not show, and that may own something.
func (w *Watcher) Absent() (nodes []string) {
	alive := w.alive()
	for node, a := range w.absences.Range {
		if !alive[node.(string)] && !a.(*absence).empty.Load() {
			nodes = append(nodes, node.(string))
		}
	}
	slices.Sort(nodes)
	return nodes
}

func (w *Watcher) alive() map[string]bool {
	alive := map[string]bool{w.Node.id: true}
	for _, node := range (*w.Node.peers.Load()).Alive() {
		alive[node] = true
	}
	return alive
}

// Run watches until ctx ends.
func (w *Watcher) Run(ctx context.Context) {
	var work sync.WaitGroup
	defer work.Wait()
	work.Go(func() {
		// A holding may stay in doubt for as long as its thing is not used.
		for backoff := (retry.Backoff{Next: w.Lease.Period(), Max: census}); backoff.Wait(ctx) == nil; {
			if w.Held() != nil || w.tidyHoldings(ctx) {
				backoff.Next = w.Lease.Period()
			}
		}
	})
	var counted time.Time
	for first := true; first || retry.Sleep(ctx, w.Lease.Period()/3) == nil; first = false {
		if time.Since(counted) > census {
			if nodes, err := w.Lease.Nodes(ctx); err == nil {
				counted = time.Now()
				for _, node := range nodes {
					w.absences.LoadOrStore(node, &absence{})
				}
			}
		}
		alive := w.alive()
		for node := range alive {
			w.absences.Store(node, &absence{})
		}
		// At first gossip may have yet to meet the others.
		if _, held := w.Lease.Held(); first || !held || w.Held() != nil {
			continue
		}
		for key, value := range w.absences.Range {
			if node, a := key.(string), value.(*absence); !alive[node] && !a.busy.Swap(true) {
				work.Go(func() {
					defer a.busy.Store(false)
					if err := w.recoverFrom(ctx, node, a, alive); err != nil && ctx.Err() == nil {
						w.Node.log.Warn("cannot yet recover all that an absent node had", "node", node, "error", err)
					}
				})
			}
		}
	}
}

// recoverFrom does one round of what an absent node calls for.
func (w *Watcher) recoverFrom(ctx context.Context, node string, a *absence, alive map[string]bool) error {
	if time.Now().Before(a.restUntil) {
		return nil
	}
	ended, _, err := w.Lease.Outwait(ctx, node)
	if errors.Is(err, store.ErrNotFound) {
		a.restUntil = time.Now().Add(census) // it never reached the store
		return nil
	}
	if err != nil || ended == 0 {
		return err
	}
	holdings, err := w.Node.Holdings(ctx, node, "")
	if err != nil {
		return err
	}
	a.empty.Store(len(holdings) == 0)
	holdings = slices.DeleteFunc(holdings, func(h Holding) bool {
		_, tried := a.tried.Load(h)
		return tried || !h.Recover
	})
	if len(holdings) == 0 {
		a.restUntil = time.Now().Add(census)
		a.tried.Clear()
	}
	if w.Cordoned() {
		return nil
	}
	// Each thing has its own order of nodes, and each round lets twice as many try. So the
	// work is spread with no agreement, and the conditional write settles any tie.
	turns := 1 << min(a.rounds, 20)
	a.rounds++
	var group errgroup.Group
	group.SetLimit(runtime.NumCPU())
	for _, h := range holdings {
		if rank(h.ID, w.Node.id, alive) >= turns {
			continue
		}
		group.Go(func() error {
			again, err := w.Recover(ctx, h)
			if !again {
				a.tried.Store(h, true)
			}
			return err
		})
	}
	return group.Wait()
}

// rank counts the nodes whose turn at a thing comes before this one's.
func rank(id, node string, alive map[string]bool) (before int) {
	own := sha256.Sum256([]byte(id + node))
	for other := range alive {
		if sum := sha256.Sum256([]byte(id + other)); bytes.Compare(sum[:], own[:]) < 0 {
			before++
		}
	}
	return before
}
