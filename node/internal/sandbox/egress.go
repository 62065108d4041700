package sandbox

import (
	"context"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/network/egress"
	"github.com/kilnvm/kiln/node/internal/network/egress/policy"
	"github.com/kilnvm/kiln/node/internal/state"
)

// chooseEgress checks the policy that was asked for, if any, and puts it in record.
func (m *Manager) chooseEgress(record *state.Sandbox, asked *api.EgressPolicy) error {
	if asked == nil {
		return nil
	}
	if err := m.Egress.Validate(asked); err != nil {
		return err
	}
	chosen := *asked
	chosen.Mode = policy.ModeOf(asked)
	// Whoever adds only a deny rule does not mean to open the sandbox.
	if was := policy.ModeOf(record.Egress); asked.Mode == "" && chosen.Mode == api.EgressOpen && was != api.EgressOpen {
		return api.Errorf(api.CodeInvalidRequest, "egress: a new policy replaces the whole of the old one, whose mode is %s; repeat its allow rules, or state a mode", was)
	}
	plain := chosen.Mode == api.EgressClosed || chosen.Mode == api.EgressOpen && len(chosen.Deny) == 0 && !chosen.Strict
	if !plain && !m.hasEgress() {
		return api.Errorf(api.CodeInvalidRequest, "egress: %s; leave the policy out, or make it closed", noEgress)
	}
	record.Egress = &chosen
	return nil
}

const noEgress = "this node cannot make network namespaces, so its sandboxes reach nothing (`kiln doctor` says why)"

func (m *Manager) hasEgress() bool { return m.Host.Driver.Platform().Network != "user" }

// connect opens a slot's way out, before its VM starts or when it is adopted.
func (m *Manager) connect(record *state.Sandbox, slot *vmm.Slot) error {
	return m.Egress.Attach(slot, egress.Guest{
		Tenant: record.Tenant, ID: record.ID, Policy: record.Egress, Limits: m.limitsOf(record), Interceptor: m.interceptor(record), Fence: m.fence(record),
		Names: record.Names,
	})
}

// names returns what the record of a capture needs as Names, which takes them to the
// sandbox's next VM, to its forks and to other nodes.
func (m *Manager) names(sb *sandbox) []string {
	record, vm := sb.current()
	if vm == nil {
		return record.Names
	}
	return m.Egress.Names(vm.Slot)
}

// applyEgress makes a changed record hold for a running sandbox.
func (m *Manager) applyEgress(record *state.Sandbox, slot *vmm.Slot) {
	if err := m.Egress.Update(slot, record.Egress, m.limitsOf(record)); err != nil {
		m.Log.Error("cannot change an egress policy", "sandbox", record.ID, "error", err)
	}
}

// CheckEgress asks a sandbox's policy about a destination, or with no id the default one.
func (m *Manager) CheckEgress(ctx context.Context, tenant, id, destination string) (api.EgressVerdict, error) {
	var asked *api.EgressPolicy
	if id != "" {
		record, err := m.lookup(ctx, tenant, id)
		if err != nil {
			return api.EgressVerdict{}, err
		}
		asked = record.Egress
	}
	if !m.hasEgress() {
		return api.EgressVerdict{Reason: noEgress}, nil
	}
	return m.Egress.Check(ctx, asked, destination)
}
