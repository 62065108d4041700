package sandbox

import (
	"context"
	"errors"
	"time"

	"github.com/kilnvm/kiln/api"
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

// tombstone keeps only what is needed to clear the store.
func tombstone(record *state.Sandbox) *state.Sandbox {
	return &state.Sandbox{
		Sandbox:  api.Sandbox{ID: record.ID, Tenant: record.Tenant, State: state.Deleted, Lifecycle: api.Lifecycle{Recover: record.Recover}},
		Sequence: record.Sequence, Request: record.Request, Store: record.Clone().Store,
	}
}
