package sandbox

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
)

// dueForTenant returns what its tenant's standing asks of a sandbox, if anything,
// and whether that takes the place of the sandbox's own deadlines.
func (m *Manager) dueForTenant(sb *sandbox, record *state.Sandbox, tenant state.Tenant) (do func(context.Context) error, overrides bool) {
	switch {
	case !tenant.Suspended || record.State == state.Deleted:
		return nil, false
	case record.State == api.StateRunning:
		return func(ctx context.Context) error { return m.pause(ctx, sb, false, "its tenant is suspended") }, true
	default:
		return m.clearDate(sb, record), true
	}
}

// CountOf tallies one tenant's sandboxes by state.
func (m *Manager) CountOf(tenant string) map[api.State]int {
	count := map[api.State]int{api.StateRunning: 0, api.StatePaused: 0, api.StateFailed: 0}
	for _, sb := range m.all() {
		if record := sb.get(); record.Tenant == tenant && record.State != state.Deleted {
			count[record.State]++
		}
	}
	return count
}

// Purge deletes a tenant's sandboxes. It leaves what they have in the store to the
// caller, and so works without the store and without the tenant's key. Once it has
// succeeded, none of them writes there again.
func (m *Manager) Purge(ctx context.Context, tenant string) error {
	var group errgroup.Group
	group.SetLimit(16)
	for _, sb := range m.all() {
		if sb.get().Tenant == tenant {
			sb.end()
			group.Go(func() error { return m.purge(ctx, sb) })
		}
	}
	return group.Wait()
}

func (m *Manager) purge(ctx context.Context, sb *sandbox) error {
	err := m.exclusively(ctx, sb, func(context.Context, *sandbox) error { return m.delete(sb, "its tenant was deleted") })
	if sb.get().State != state.Deleted {
		return errors.Join(errors.New("cannot delete the sandbox "+sb.id), err)
	}
	if err := sb.storing.acquire(ctx); err != nil {
		return err
	}
	defer sb.storing.release()
	return m.progress(ctx, sb, func(record *state.Sandbox) { record.Store = state.StoreStatus{} })
}
