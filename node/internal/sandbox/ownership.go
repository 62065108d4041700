package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// The states of an ownership record. Any node may take a paused sandbox, by a
// conditional write that raises the epoch. "Running" means only that the owner may
// have something newer than the store has, so it can be taken only from an owner whose
// lease is over.
const (
	ownedRunning = "running"
	ownedPaused  = "paused"
	ownedDeleted = "deleted"
)

// published is the content of an ownership record.
type published struct {
	Format  int            `json:"format"`
	Sandbox *state.Sandbox `json:"sandbox"`
	// Starting means that it is shown as running only because it is not on offer.
	Starting bool `json:"starting,omitempty"`
}

// remote reads a sandbox's record from the store.
func (m *Manager) remote(ctx context.Context, tenant, id string) (*state.Sandbox, *chunkstore.Ownership, error) {
	content, owner, err := m.read(ctx, tenant, id)
	if err != nil {
		return nil, nil, err
	}
	return content.Sandbox, owner, nil
}

func (m *Manager) read(ctx context.Context, tenant, id string) (*published, *chunkstore.Ownership, error) {
	if !ids.Valid(id) {
		return nil, nil, notFound(id)
	}
	owner, err := m.Chunks.Owner(ctx, tenant, id)
	if errors.Is(err, store.ErrNotFound) || err == nil && owner.State == ownedDeleted {
		return nil, nil, notFound(id)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("the sandbox is not on this node, and the store cannot say more: %w", err)
	}
	var content published
	if err := json.Unmarshal(owner.Record, &content); err != nil || content.Sandbox == nil || content.Sandbox.ID != id || content.Sandbox.Tenant != tenant {
		return nil, nil, fmt.Errorf("%w: the ownership record of %s", chunkstore.ErrDamaged, id)
	}
	if content.Format > state.Format {
		return nil, nil, movedTo(owner.Node, "node %s stored the sandbox in a newer format; upgrade this node", owner.Node)
	}
	content.Sandbox.Node = owner.Node
	return &content, owner, nil
}

// errMoved means that the store names another owner.
var errMoved = errors.New("another node has taken the sandbox")

// owner reads the ownership record of a sandbox that this node believes to be its
// own, or starts one.
func (m *Manager) owner(ctx context.Context, record *state.Sandbox) (*chunkstore.Ownership, error) {
	epoch := record.Store.Moves + 1
	owner, err := m.Chunks.Owner(ctx, record.Tenant, record.ID)
	if errors.Is(err, store.ErrNotFound) {
		return &chunkstore.Ownership{Tenant: record.Tenant, Node: m.DB.NodeID, Epoch: epoch}, nil
	}
	if err == nil && (owner.Node != m.DB.NodeID || owner.Epoch != epoch) {
		return nil, errMoved
	}
	return owner, err
}

// writeOwner publishes record, less the snapshots that the store lacks. The caller
// holds sb.owning.
func (m *Manager) writeOwner(ctx context.Context, record *state.Sandbox, as string) error {
	shown := record.Clone()
	shown.Disks = ""
	starting := as != ownedPaused && shown.State == api.StatePaused
	if starting {
		if m.inFleet() {
			pauseToCheckpoint(shown) // so that it is not lost if this node now dies
		}
		shown.State, shown.Pause = api.StateRunning, nil
	}
	shown.Checkpoints = slices.DeleteFunc(shown.Checkpoints, func(c state.Checkpoint) bool { return !c.Uploaded })
	for _, snapshot := range shown.Snapshots() {
		snapshot.Stored = true
	}
	content, err := json.Marshal(published{state.Format, shown, starting})
	if err != nil {
		return err
	}
	return store.RetryConflicts(ctx, func() error {
		owner, err := m.owner(ctx, record)
		if err != nil {
			return err
		}
		owner.State, owner.Record = as, content
		err = m.setOwner(ctx, record, owner)
		if err == nil && as == ownedRunning && record.Recover && m.inFleet() {
			m.fleet.terms.Store(record.ID, owner.Term)
		}
		return err
	})
}

// setOwner writes an ownership record that names this node, and the latest term of its
// lease. One that names no term yet is first entered in the fleet's indexes.
func (m *Manager) setOwner(ctx context.Context, record *state.Sandbox, owner *chunkstore.Ownership) error {
	if m.inFleet() {
		if owner.Term == 0 && owner.State != ownedDeleted {
			if err := m.Chunks.AddHolding(ctx, holding(record, owner)); err != nil {
				return err
			}
		}
		term, _ := m.Lease.Held()
		owner.Term = cmp.Or(term, owner.Term)
	}
	return m.Chunks.SetOwner(ctx, record.ID, owner)
}

// confirm makes sure that a sandbox on offer has not been taken. If it has, this
// node forgets it and returns errNotHere. The caller holds sb.operating.
func (m *Manager) confirm(ctx context.Context, sb *sandbox) error {
	record := sb.get()
	if !record.Store.Offered {
		return nil
	}
	_, err := m.owner(ctx, record)
	return m.forgetIfMoved(sb, err)
}

// unlessMoved returns err, unless it came of this node's record being stale.
func (m *Manager) unlessMoved(ctx context.Context, sb *sandbox, err error) error {
	if moved := m.confirm(ctx, sb); errors.Is(moved, errNotHere) {
		return moved
	}
	return err
}

// claim takes a sandbox off offer, as must be done before it runs or changes. The
// caller holds sb.operating.
func (m *Manager) claim(ctx context.Context, sb *sandbox) error {
	if !sb.get().Store.Offered {
		return nil
	}
	if err := m.confirm(ctx, sb); err != nil {
		return err
	}
	if err := sb.owning.acquire(ctx); err != nil {
		return err
	}
	defer sb.owning.release()
	// Should the node die or the write fail, the pause is put on offer again.
	err := m.note(sb, func(record *state.Sandbox) {
		record.Pause.Stored = false
		record.Store.Version++
	})
	if err == nil {
		err = m.writeOwner(ctx, sb.get(), ownedRunning)
	}
	if err != nil {
		return m.forgetIfMoved(sb, err)
	}
	return m.note(sb, func(record *state.Sandbox) { record.Store.Offered = false })
}

// forgetIfMoved removes this node's copy of a sandbox, and nothing in the store,
// when err is errMoved. The caller holds sb.operating.
func (m *Manager) forgetIfMoved(sb *sandbox, err error) error {
	if !errors.Is(err, errMoved) {
		return err
	}
	if m.disown(sb); sb.get().Gone() {
		return errNotHere
	}
	next := tombstone(sb.get())
	next.Store = state.StoreStatus{}
	if err := m.commit(sb, change{record: next, events: event(api.EventMoved, errMoved.Error())}); err != nil {
		return err
	}
	sb.end()
	return errNotHere
}
