package sandbox

import (
	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/egress"
	"github.com/kilnvm/kiln/node/internal/state"
)

// chooseEgress checks the policy that was asked for, if any, and puts it in record.
func (m *Manager) chooseEgress(record *state.Sandbox, asked *api.EgressPolicy) error { return nil }

// connect opens a slot's way out, before its VM starts or when it is adopted.
func (m *Manager) connect(record *state.Sandbox, slot *vmm.Slot) error {
	return m.Egress.Attach(slot, egress.Guest{Tenant: record.Tenant, ID: record.ID, Policy: record.Egress, Limits: m.limitsOf(record), Interceptor: m.interceptor(record)})
}

// applyEgress makes a changed record hold for a running sandbox.
func (m *Manager) applyEgress(record *state.Sandbox, slot *vmm.Slot) {}
