package sandbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A vet says why a sandbox may not be taken from the owner that the store names. It may
// change the record that this node will start from.
type vet func(context.Context, *state.Sandbox, *chunkstore.Ownership) error

// find returns a sandbox of this node, taking it over if it is paused in the store.
func (m *Manager) find(ctx context.Context, tenant, id string) (*sandbox, error) {
	return m.acquire(ctx, tenant, id, m.ifOffered)
}

func (m *Manager) acquire(ctx context.Context, tenant, id string, allowed vet) (*sandbox, error) {
	if sb, err := m.local(tenant, id); !errors.Is(err, errNotHere) {
		return sb, err
	}
	unlock, err := m.takeover.Lock(ctx, id)
	if err != nil {
		return nil, err
	}
	defer unlock()
	var sb *sandbox
	err = store.RetryConflicts(ctx, func() (err error) {
		if sb, err = m.local(tenant, id); errors.Is(err, errNotHere) {
			sb, err = m.take(ctx, tenant, id, allowed)
		}
		return err
	})
	return sb, err
}

func (m *Manager) take(ctx context.Context, tenant, id string, allowed vet) (*sandbox, error) {
	record, owner, err := m.remote(ctx, tenant, id)
	if err != nil {
		return nil, err
	}
	if err := allowed(ctx, record, owner); err != nil {
		return nil, err
	}
	former := holding(record, owner)
	// A pause stays on offer, so a crash before the record is saved here loses nothing.
	owner.Node, owner.Epoch, owner.Term = m.DB.NodeID, owner.Epoch+1, 0
	if err := m.setOwner(ctx, record, owner); err != nil {
		if errors.Is(err, store.ErrConflict) {
			m.release(holding(record, owner))
		}
		return nil, err
	}
	// Its former node may have had another retention, and another clock.
	record.Node, record.Sequence, record.RetainedFrom = m.DB.NodeID, 0, m.now()
	record.Store.Moves, record.Store.Offered, record.Store.Published = owner.Epoch-1, owner.State == ownedPaused, record.Store.Version
	if m.inFleet() {
		record.Store.Version++ // the store's copy has the former node's sequence number
	}
	m.adding.RLock()
	defer m.adding.RUnlock()
	if err := m.DB.Save([]*state.Sandbox{record}, m.stamp(record, event(api.EventMoved, "taken from the store"))...); err != nil {
		return nil, err
	}
	m.release(former)
	return m.add(record, nil), nil
}

func holding(record *state.Sandbox, owner *chunkstore.Ownership) chunkstore.Holding {
	return chunkstore.Holding{Node: owner.Node, Tenant: record.Tenant, Sandbox: record.ID, Epoch: owner.Epoch, Recover: record.Recover}
}

// release clears up, in the background, after a holding that is void.
func (m *Manager) release(h chunkstore.Holding) {
	if !m.inFleet() {
		return
	}
	m.work.Go(func() {
		ctx, cancel := context.WithTimeout(m.life, time.Minute)
		defer cancel()
		// One that is left is passed over by whoever finds it.
		_ = m.Chunks.RemoveHolding(ctx, h, false)
		if peers := m.fleet.peers.Load(); peers != nil && h.Node != m.DB.NodeID && !m.isAbsent(h.Node) {
			peers.Taken(ctx, h.Node, h.Tenant, h.Sandbox)
		}
	})
}

// ifOffered allows the taking of a sandbox that the store has whole.
func (m *Manager) ifOffered(_ context.Context, record *state.Sandbox, owner *chunkstore.Ownership) error {
	switch {
	case owner.State == ownedPaused:
		return nil
	case !m.isOrphan(owner):
		return movedTo(owner.Node, "the sandbox is on node %s, which may have more of it than the store has; ask that node, or if it is lost, create a sandbox from a stored checkpoint", owner.Node)
	case mayRecover(record):
		return comingBack(owner.Node)
	default:
		return api.Errorf(api.CodeSandboxUnavailable, "the sandbox is on node %s, which does not answer; wait for that node, or delete the sandbox, after creating another from any stored checkpoint of it", owner.Node)
	}
}

// ifAbandoned also allows the taking of a sandbox whose owner's lease is over. It arrives
// as one that has failed.
func (m *Manager) ifAbandoned(ctx context.Context, record *state.Sandbox, owner *chunkstore.Ownership) error {
	if !m.isOrphan(owner) {
		return m.ifOffered(ctx, record, owner)
	}
	if owner.Node != m.DB.NodeID {
		ended, left, err := m.Lease.Outwait(ctx, owner.Node)
		if errors.Is(err, store.ErrNotFound) {
			return movedTo(owner.Node, "the sandbox is on node %s, which shares the store but holds no lease in this fleet; ask that node", owner.Node)
		} else if err != nil {
			return err
		}
		if ended == 0 || ended < owner.Term {
			wait := int64(left/time.Second) + 1
			refusal := api.Errorf(api.CodeSandboxUnavailable, "the sandbox is on node %s, which does not answer but may still hold its lease; try again in %d s", owner.Node, wait)
			refusal.RetryAfterSeconds = wait
			return refusal
		}
	}
	m.markFailed(record, api.Failure{Reason: fmt.Sprintf("it was lost with node %s", owner.Node)})
	return nil
}

// approach takes a stored sandbox in order to resume it, but only once it is known to fit
// and its pause has been fetched. So a node that would refuse it leaves it with the one
// that has the local copy, and rivals cannot keep taking it from under each other's
// downloads. u lets go of the pause.
func (m *Manager) approach(ctx context.Context, u *undo.Stack, tenant, id string, boot bool) error {
	if !m.inFleet() {
		return nil
	}
	_, err := m.acquire(ctx, tenant, id, func(ctx context.Context, record *state.Sandbox, owner *chunkstore.Ownership) error {
		if err := m.ifOffered(ctx, record, owner); err != nil {
			return err
		}
		var room undo.Stack
		defer room.Run()
		if err := m.admit(&room, record, 1); err != nil {
			return err
		}
		pause := record.Pause.ID
		_, release, err := m.openSource(ctx, record, record.Pause, boot || record.Pause.DiskOnly)
		if err != nil {
			// A rival that has run it since may have dropped the pause.
			if _, now, _ := m.remote(ctx, tenant, id); now != nil && (now.Epoch != owner.Epoch || now.State != ownedPaused) {
				return store.ErrConflict
			}
			return err
		}
		u.Push(func() {
			if sb, err := m.local(tenant, id); err != nil || sb.get().Snapshot(pause) == nil {
				m.Snapshots.Remove(pause)
			}
			release()
		})
		return nil
	})
	return err
}
