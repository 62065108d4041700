// Package owner decides which node may use a thing that can move between nodes: a sandbox,
// or anything else that implements Thing. This file is the whole state machine.
//
// The store has one ownership record for each thing. It names a node and an epoch, and
// changes only by conditional write. Each node with a copy of the thing saves a Status,
// which puts the copy in one of five states:
//
//	       Begin         Offer
//	Local ───────► Held ◄───────► Offered
//	                │   Withdraw     │
//	                ├────────────────┴───► Deleted ─┐
//	                │                │              ├─ Release ─► nothing is left
//	                └────────────────┴───► Taken ───┘
//	          Take on another node, whose copy starts as Held or Offered
//
// Three rules keep a thing from being used on two nodes at once:
//
//   - Any node may take an offered thing. So its owner withdraws it before using it.
//   - A held thing can be taken only once its owner's lease is over. If it is one that
//     recovers, and so may be in use at that moment, it acts only through Fence.
//   - A record stays until every former owner has dropped its copy.
//
// A node that is in no fleet runs the same steps with a lease that it never holds.
package owner

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/keylock"
)

// A State is that of one node's copy. Held, Offered and Deleted are also a record's, which
// stores them under the names that they first had for sandboxes.
type State string

// The states.
const (
	Local   State = "local"   // the store knows nothing of it
	Held    State = "running" // the owner may have something newer than the store has
	Offered State = "paused"  // the store has it whole
	Deleted State = "deleted" // only the store is still to be cleared
	Taken   State = "taken"   // the store names another owner
)

// Status is what a node saves with its copy. Begun and Offered are saved before the writes
// that they stand for, so after a crash they err towards the store knowing more.
type Status struct {
	// Begun means that the store may hold something of the thing.
	Begun bool `json:"begun,omitempty"`
	// Offered means that the record may be on offer.
	Offered bool `json:"offered,omitempty"`
	// Moves counts the times that the thing has changed nodes. Its epoch is one more.
	Moves uint64 `json:"moves,omitempty"`
	// Version counts the copy's changes. The record is at least as new as Published.
	Version   uint64 `json:"version,omitempty"`
	Published uint64 `json:"published,omitempty"`
	// Tentative means that the node has taken the thing, and may not have published it yet.
	Tentative bool `json:"tentative,omitempty"`
	// Taken marks the remains of a copy that another node has taken.
	Taken bool `json:"taken,omitempty"`
}

// MarkPublished notes that the record has a version of the copy.
func (s *Status) MarkPublished(version uint64) { s.Published, s.Tentative = version, false }

// A Copy is a thing as this node has saved it, at one instant.
type Copy struct {
	Status
	Deleted bool
	// Encode returns the content of its record, which must include its Status.
	Encode func(State) ([]byte, error)
}

// State says which of the five the copy is in.
func (c Copy) State() State {
	switch {
	case c.Taken:
		return Taken
	case !c.Begun:
		return Local
	case c.Deleted:
		return Deleted
	case c.Offered:
		return Offered
	default:
		return Held
	}
}

// A Thing is something that one node owns at a time. It deletes its copy by itself, and
// marks it Taken once it is told to Stop.
type Thing interface {
	Copy() Copy
	// SaveStatus makes a new status durable.
	SaveStatus(Status) error
	// Stop is called when the store turns out to name another owner. It must not wait.
	Stop()
}

// A Key names a thing.
type Key struct {
	Tenant, ID string
	// Recover means that other nodes are to take it if its owner dies. It never changes.
	Recover bool
}

// A Handle is this node's ownership of one thing. Begin, Offer, Withdraw and Renew save a
// status, so their caller must keep the copy from changing meanwhile. The rest may be called
// at any time.
type Handle struct {
	node  *Node
	key   Key
	thing Thing

	// writing is held from reading the copy to writing the record, so that no write shows
	// an older copy than the last did, and none repeats an offer that has been withdrawn.
	writing keylock.Mutex
	term    atomic.Uint64 // of the lease, in which the thing was last known to be this node's
	taken   atomic.Bool
}

// Handle returns the handle of a thing that is new, taken, or found at the node's start.
func (n *Node) Handle(key Key, thing Thing) *Handle {
	h := &Handle{node: n, key: key, thing: thing}
	h.taken.Store(thing.Copy().Taken)
	return h
}

// Begin goes from Local to Held. It must come before anything of the thing is uploaded.
func (h *Handle) Begin() error {
	c := h.thing.Copy()
	if c.Begun || c.Deleted {
		return nil
	}
	c.Begun = true
	c.Version++
	return h.thing.SaveStatus(c.Status)
}

// Offer goes from Held to Offered, for a thing that is not in use and that the store has
// whole. Other nodes learn of it from the next Publish.
func (h *Handle) Offer() error {
	c := h.thing.Copy()
	if c.State() != Held {
		return nil
	}
	c.Offered = true
	return h.thing.SaveStatus(c.Status)
}

// Publish writes the copy as it now is to its record.
func (h *Handle) Publish(ctx context.Context) error {
	if err := h.writing.Lock(ctx); err != nil {
		return err
	}
	defer h.writing.Unlock()
	c := h.thing.Copy()
	if c.State() == Local {
		return nil
	}
	return h.write(ctx, nil, c, c.State())
}

// Withdraw goes from Offered to Held. If it fails, the thing is on offer again at the next
// Publish, unless it has been taken.
func (h *Handle) Withdraw(ctx context.Context) error {
	if h.thing.Copy().State() != Offered {
		return nil
	}
	if err := h.writing.Lock(ctx); err != nil {
		return err
	}
	defer h.writing.Unlock()
	c := h.thing.Copy()
	r, err := h.read(ctx, c)
	if err != nil {
		return err
	}
	c.Version++
	if err := h.thing.SaveStatus(c.Status); err != nil {
		return err
	}
	if err := h.write(ctx, r, h.thing.Copy(), Held); err != nil {
		return err
	}
	c.Offered = false
	return h.thing.SaveStatus(c.Status)
}

// CanBeTaken reports that another node could start using the thing from its record. A
// change to such a thing holds only once it is published.
func (h *Handle) CanBeTaken() bool {
	c := h.thing.Copy()
	return c.Offered || c.Begun && h.key.Recover
}

// ErrTaken means that the store names another owner. The thing has been told to Stop.
var ErrTaken = errors.New("another node has taken it")

// IsTaken reports that a call has met ErrTaken.
func (h *Handle) IsTaken() bool { return h.taken.Load() }

// Verify asks the store whether the thing is still this node's.
func (h *Handle) Verify(ctx context.Context) (err error) {
	if c := h.thing.Copy(); c.State() != Local {
		_, err = h.read(ctx, c)
	}
	return err
}

// read returns the record of a copy, or nil if that is yet to be written. It is the one
// place where a copy is found to be Taken.
func (h *Handle) read(ctx context.Context, c Copy) (*Record, error) {
	r, err := h.node.ReadAny(ctx, h.key.Tenant, h.key.ID)
	switch {
	case err != nil:
		return nil, err
	case c.Taken:
	case r == nil && (c.Deleted || !c.Tentative):
		return nil, nil
	case r != nil && r.Node == h.node.id && r.Epoch == c.Moves+1:
		return r, nil
	}
	h.taken.Store(true)
	h.thing.Stop()
	return nil, ErrTaken
}

// write puts a copy in its record, starting from r if that has just been read. The caller
// holds h.writing.
func (h *Handle) write(ctx context.Context, r *Record, c Copy, state State) error {
	content, err := c.Encode(state)
	if err != nil {
		return err
	}
	return store.RetryConflicts(ctx, func() (err error) {
		defer func() { r = nil }()
		if r == nil {
			if r, err = h.read(ctx, c); err != nil {
				return err
			}
		}
		if r == nil && state == Deleted {
			return nil
		} else if r == nil {
			r = &Record{h.key.ID, &chunkstore.Ownership{Tenant: h.key.Tenant, Node: h.node.id, Epoch: c.Moves + 1}}
		}
		r.State, r.Record = string(state), content
		if err = h.node.write(ctx, h.key, r); err == nil && state == Held {
			h.term.Store(r.Term)
		}
		return err
	})
}

// write stamps a record that names this node with the latest term of its lease. One that
// has no term yet is first entered in the indexes.
func (n *Node) write(ctx context.Context, key Key, r *Record) error {
	if r.Term == 0 && !r.Is(Deleted) {
		if err := n.index.AddHolding(ctx, holding(key, r.Node, r.Epoch)); err != nil {
			return err
		}
	}
	term, _ := n.lease.Held()
	r.Term = cmp.Or(term, r.Term)
	return n.store.SetOwner(ctx, r.ID, r.Ownership)
}

// Fence returns nil if the thing may have an outside effect at this instant. It takes no
// lock, so it may be asked for every packet.
//
// For a thing that recovers, that is only during the term of the lease which its record
// names, and a taker first ends that term. In a new term the owner must write the record
// again, on condition that it is unchanged, and so either it or a taker wins.
func (h *Handle) Fence() error {
	if !h.key.Recover {
		return nil
	}
	// The clock is read last, to leave the least time between it and the effect.
	own, taken := h.term.Load(), h.taken.Load()
	if term, held := h.node.lease.Held(); taken || !held || own != term {
		return h.node.noLease
	}
	return nil
}

// firstTermPatience is how long a node that has only just started gets to reach the store.
const firstTermPatience = 5 * time.Second

// AwaitLease returns why the fence could not be opened now, if it could not. For a Local
// thing it opens it: there is nothing to take until the first write, and that will name
// this term or a later one.
func (h *Handle) AwaitLease(ctx context.Context) error {
	if !h.key.Recover {
		return nil
	}
	term, held := h.node.lease.Held()
	if term == 0 {
		ctx, cancel := context.WithTimeout(ctx, firstTermPatience)
		defer cancel()
		term, held = h.node.lease.Await(ctx)
	}
	if !held {
		return h.node.noLease
	}
	if h.thing.Copy().State() == Local {
		h.term.Store(term)
	}
	return nil
}

// Renew opens the fence of a thing that is not on offer, if the store agrees.
func (h *Handle) Renew(ctx context.Context) error {
	if h.Fence() == nil {
		return nil
	}
	if err := h.AwaitLease(ctx); err != nil || h.Fence() == nil {
		return err
	}
	if err := h.Publish(ctx); err != nil {
		return err
	}
	return h.Fence()
}

// Take makes this node the owner that a record names, and has save make its copy, of which
// it must have none yet. published is the status in the record's content.
//
// It fails with store.ErrConflict if the record has changed since it was read. The record's
// state and content stay as they are, so a crash before the copy is saved loses nothing.
func (n *Node) Take(ctx context.Context, key Key, r *Record, published Status, save func(Status) error) (err error) {
	if err := n.checkAbandoned(ctx, r); err != nil {
		return err
	}
	defer func() {
		if err != nil {
			n.tidy.Store(false)
		}
	}()
	former := holding(key, r.Node, r.Epoch)
	r.Node, r.Epoch, r.Term = n.id, r.Epoch+1, 0
	if err := n.write(ctx, key, r); err != nil {
		return err
	}
	// A node that took the thing and never published it has no copy, or a Tentative one,
	// which needs no record to tell it that it is stale.
	for epoch := published.Moves + 2; epoch < r.Epoch; epoch++ {
		if err := n.store.AddReceipt(ctx, key.Tenant, key.ID, epoch); err != nil {
			return err
		}
	}
	err = save(Status{Begun: true, Offered: r.Is(Offered), Moves: r.Epoch - 1, Version: published.Version + 1, Published: published.Version, Tentative: true})
	if err == nil {
		n.DropHolding(former)
	}
	return err
}

// checkAbandoned returns nil if a record's owner can no longer use the thing.
func (n *Node) checkAbandoned(ctx context.Context, r *Record) error {
	switch {
	case r.Is(Offered) || r.Node == n.id:
		return nil
	case !n.IsOrphan(r):
		return &MovedError{r.Node, "its owner, node " + r.Node + ", is using it; ask that node"}
	}
	ended, left, err := n.lease.Outwait(ctx, r.Node)
	switch {
	case errors.Is(err, store.ErrNotFound):
		return &MovedError{r.Node, "its owner, node " + r.Node + ", shares the store but holds no lease in this fleet; ask that node"}
	case err == nil && (ended == 0 || ended < r.Term):
		return &LeaseError{r.Node, left}
	}
	return err
}

// Release clears the store after a copy that is Taken, or that is Deleted and published. The
// copy may then be forgotten. Each step can be repeated.
//
// A former owner leaves a receipt for its epoch, and whoever sees a deleted record with all
// its receipts removes it. Each writes before it reads, so the last of them sees that.
func (h *Handle) Release(ctx context.Context) (err error) {
	n, key, c := h.node, h.key, h.thing.Copy()
	if err = n.index.RemoveHolding(ctx, holding(key, n.id, c.Moves+1), !c.Taken); err == nil && c.Taken {
		err = n.store.AddReceipt(ctx, key.Tenant, key.ID, c.Moves+1)
	}
	if err != nil {
		return err
	}
	if !c.Taken && c.Moves == 0 {
		return n.store.DeleteOwner(ctx, key.Tenant, key.ID)
	}
	r, err := n.ReadAny(ctx, key.Tenant, key.ID)
	if err != nil || r != nil && !r.Is(Deleted) {
		return err
	}
	if r != nil {
		if all, err := n.store.HasReceipts(ctx, key.Tenant, key.ID, r.Epoch-1); err != nil || !all {
			return err
		}
		if err := n.store.DeleteOwner(ctx, key.Tenant, key.ID); err != nil {
			return err
		}
	}
	return n.store.DeleteReceipts(ctx, key.Tenant, key.ID)
}
