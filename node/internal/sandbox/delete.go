package sandbox

import (
	"context"
	"errors"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Delete removes a sandbox in any state, whatever is being done to it, and whether
// or not the disk is full or the store is down. The store follows later.
func (m *Manager) Delete(ctx context.Context, tenant, id string) error {
	for {
		sb, err := m.acquire(ctx, tenant, id, m.ifAbandoned)
		if err != nil {
			return err
		}
		// From here on the sandbox is of no use, so the caller may not call it off.
		sb.end()
		if err := sb.operating.acquire(m.life); err != nil {
			return err
		}
		err = m.delete(sb, "")
		sb.operating.release()
		if err == nil && sb.get().Recover {
			// Until the store knows, the death of this node would bring the sandbox back.
			limited, cancel := context.WithTimeout(m.life, deletePatience)
			_ = m.syncStore(limited, sb)
			cancel()
			if sb.moved.Load() {
				continue // it has come back already
			}
		}
		if !errors.Is(err, errNotHere) {
			return err
		}
	}
}

// deletePatience is how long a delete waits for the store.
const deletePatience = 5 * time.Second

func (m *Manager) delete(sb *sandbox, reason string) error {
	if sb.moved.Load() {
		return m.forgetIfMoved(sb, errMoved)
	}
	if sb.get().State == state.Deleted {
		return notFound(sb.id)
	}
	// If the store answers, no other node can resume the sandbox once this returns.
	ctx, cancel := context.WithTimeout(m.life, deletePatience)
	defer cancel()
	if err := m.claim(ctx, sb); errors.Is(err, errNotHere) {
		return err
	}
	sb.end()
	deletion := func() change {
		return change{record: tombstone(sb.get()), events: event(api.EventDeleted, reason), committed: crashpoint.DeleteCommitted}
	}
	err := m.commit(sb, deletion())
	if err != nil {
		// On a full disk even the record cannot be written, until the sandbox's own
		// files have made room.
		record, vm := sb.current()
		if vm != nil {
			m.stop(vm)
		}
		m.Machines.Remove(record.Machine)
		for _, snapshot := range record.Snapshots() {
			m.Library.Remove(snapshot.ID)
		}
		err = m.commit(sb, deletion())
	}
	crashpoint.Reach(crashpoint.DeleteStopped)
	return err
}

// tombstone keeps only what is needed to clear the store.
func tombstone(record *state.Sandbox) *state.Sandbox {
	return &state.Sandbox{
		Sandbox:  api.Sandbox{ID: record.ID, Tenant: record.Tenant, State: state.Deleted, Lifecycle: api.Lifecycle{Recover: record.Recover}},
		Sequence: record.Sequence, Request: record.Request, Store: record.Clone().Store,
	}
}
