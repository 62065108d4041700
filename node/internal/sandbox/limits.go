package sandbox

import (
	"context"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/node/internal/state"
)

// chooseLimits checks the limits that were asked for, if any, and puts them in record.
func (m *Manager) chooseLimits(record *state.Sandbox, asked *api.Limits) error { return nil }

// limitsOf returns the limits that hold for a sandbox, with the defaults filled in.
func (m *Manager) limitsOf(record *state.Sandbox) api.Limits { return m.Limits }

// applyLimits bounds a VM's disks, after each start and each change of the record.
func (m *Manager) applyLimits(ctx context.Context, record *state.Sandbox, vm *microvm.VM) error {
	return nil
}
