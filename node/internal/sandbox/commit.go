package sandbox

import (
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A change is one step of a sandbox's life.
type change struct {
	// record is the sandbox's next: a changed clone of its present one.
	record *state.Sandbox
	// vm replaces the sandbox's VM, if it is set. The old VM also goes when record
	// no longer says running.
	vm *microvm.VM
	// amend, if set, changes the record that relaunch makes.
	amend  func(*state.Sandbox)
	events []api.Event
	// committed is reached when the record is saved and nothing is yet removed.
	committed crashpoint.Point
}

// commit saves a change, and then removes whatever the new record no longer names.
// After an error nothing has changed. The caller holds sb.operating.
func (m *Manager) commit(sb *sandbox, c change) error {
	old, oldVM := sb.current()
	next := c.record
	next.Store.Version++
	if next.Stopped() {
		next.ExpiresAt = state.Never
	}
	dropped := drop(old, next)
	if m.PrivateStore {
		retireBase(&next.Store) // no upload will build on it
	}
	if err := m.save(old, c); err != nil {
		return err
	}
	crashpoint.Reach(c.committed)

	vm := c.vm
	if vm == nil && next.State == api.StateRunning {
		vm = oldVM
	}
	sb.mu.Lock()
	sb.record, sb.vm = next, vm
	if c.vm != nil {
		sb.lastUse, sb.chores.lastRolling, sb.owed = m.Now(), m.Now(), false
	}
	sb.upload.cancelUnlessIn(next)
	sb.mu.Unlock()
	m.stir(sb)

	if c.vm != nil {
		m.watch(sb, c.vm)
	}
	if oldVM != nil && oldVM != vm {
		m.stop(oldVM)
		if vm == nil {
			m.vacate(old)
		}
	}
	if old.Disks != next.Disks {
		m.Disks.Remove(old.Disks)
	}
	for _, id := range dropped {
		m.Snapshots.Remove(id)
	}
	if next.Gone() {
		m.remove(sb)
	}
	return nil
}

// drop finds the snapshots that next has lost, and notes in it what the store must
// lose too.
func drop(old, next *state.Sandbox) (ids []string) {
	status := &next.Store
	for _, snapshot := range old.Snapshots() {
		if next.Snapshot(snapshot.ID) != nil {
			continue
		}
		ids = append(ids, snapshot.ID)
		if snapshot == old.Pause && snapshot.Uploaded {
			retireBase(status)
			status.Base = snapshot.ID
		} else if status.Begun {
			status.Dropped = append(status.Dropped, snapshot.ID)
		}
	}
	if next.State == state.Deleted {
		retireBase(status)
	}
	return ids
}

func retireBase(status *state.StoreStatus) {
	if status.Base != "" {
		status.Base, status.Dropped = "", append(status.Dropped, status.Base)
	}
}

// note saves a change that concerns only the store's progress. The caller holds
// sb.operating.
func (m *Manager) note(sb *sandbox, edit func(*state.Sandbox), events ...api.Event) error {
	next := sb.get().Clone()
	edit(next)
	if err := m.DB.Save([]*state.Sandbox{next}, m.stamp(next, events)...); err != nil {
		return err
	}
	sb.mu.Lock()
	sb.record = next
	sb.mu.Unlock()
	m.stir(sb)
	if next.Gone() {
		m.remove(sb)
	}
	return nil
}

// stamp fills in what the events have in common, and logs them.
func (m *Manager) stamp(record *state.Sandbox, events []api.Event) []api.Event {
	for i := range events {
		e := &events[i]
		e.Time, e.Sandbox = m.now(), record.ID
		if record.State != state.Deleted {
			e.State = record.View().State
		}
		attributes := []any{"sandbox", record.ID, "tenant", record.Tenant}
		if e.Reason != "" {
			attributes = append(attributes, "reason", e.Reason)
		}
		m.Log.Info(e.Type, attributes...)
		m.Happened(e.Type)
	}
	return events
}

func event(kind, reason string) []api.Event { return []api.Event{{Type: kind, Reason: reason}} }

func (m *Manager) now() time.Time { return m.Now().UTC() }

// enter puts a record into a state, and restarts its clock.
func (m *Manager) enter(record *state.Sandbox, s api.State) {
	record.State, record.Failure, record.ExpiresAt = s, nil, time.Time{}
	switch {
	case s != api.StateRunning:
		record.ExpiresAt = state.Never
	case record.TimeoutSeconds > 0:
		record.ExpiresAt = m.now().Add(seconds(record.TimeoutSeconds))
	}
}

func seconds(n int64) time.Duration { return time.Duration(n) * time.Second }

func (m *Manager) stop(vm *microvm.VM) {
	if err := vm.Stop(); err != nil {
		m.Log.Error("cannot free a slot", "slot", vm.Slot.Index, "error", err)
	}
}
