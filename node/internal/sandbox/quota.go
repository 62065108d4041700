package sandbox

import (
	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

func claimOf(record *state.Sandbox, count int) tenancy.Reservation {
	return tenancy.Reservation{Tenant: record.Tenant, Size: record.Size, Sandboxes: count}
}

// admit promises room, in the tenant's quota and on the node, for count VMs like
// record's. u gives it back.
func (m *Manager) admit(u *undo.Stack, record *state.Sandbox, count int) error {
	if err := m.Held(); err != nil {
		return err
	}
	// A tenant with too much stored may wake what it has, but gets nothing new.
	if record.ID == "" {
		if err := m.Tenants.CheckStorage(record.Tenant); err != nil {
			return err
		}
	}
	claim := claimOf(record, count)
	if err := m.Tenants.Admit(claim); err != nil {
		return err
	}
	u.Push(func() { m.Tenants.Release(claim) })
	if m.Gate.DiskIsLow() {
		m.evict()
	}
	if err := m.Gate.Admit(record.Size, count); err != nil {
		return err
	}
	u.Push(func() { m.Gate.Release(record.Size, count) })
	return nil
}

// occupy counts the room of a VM that already runs.
func (m *Manager) occupy(record *state.Sandbox) {
	m.Gate.Count(record.Size)
	m.Tenants.Count(claimOf(record, 1))
}

// vacate gives back the room of a VM that has stopped.
func (m *Manager) vacate(record *state.Sandbox) {
	m.Gate.Release(record.Size, 1)
	m.Tenants.Release(claimOf(record, 1))
}

func (m *Manager) countStored(record *state.Sandbox) {
	m.Tenants.CountStored(record.Subject(), record.Level().StoredBytes)
}

// save writes a change's record, if the tenant has room for the snapshots that it
// gains. A pause that the node decided on always has room: the other choices are
// to lose the sandbox, or to let it run.
func (m *Manager) save(old *state.Sandbox, c change) error {
	next := c.record
	forced := len(c.events) > 0 && c.events[0].Type == api.EventPaused && c.events[0].Reason != ""
	if bytes := next.Level().StoredBytes; bytes > old.Level().StoredBytes && !forced {
		if err := m.Tenants.AdmitStored(next.Subject(), bytes); err != nil {
			return err
		}
	}
	if err := m.DB.Save([]*state.Sandbox{next}, m.stamp(next, c.events)...); err != nil {
		m.countStored(old)
		return err
	}
	m.countStored(next)
	return nil
}
