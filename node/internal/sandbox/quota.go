package sandbox

import (
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/state"
)

// admit promises room for count VMs like record's, which u gives back.
func (m *Manager) admit(u *undo.Stack, record *state.Sandbox, count int) error {
	if m.Gate.DiskIsLow() {
		m.evict()
	}
	if err := m.Gate.Admit(record.Size, count); err != nil {
		return err
	}
	u.Push(func() { m.Gate.Release(record.Size, count) })
	return nil
}
