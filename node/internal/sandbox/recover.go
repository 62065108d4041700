package sandbox

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Open takes up where the last node stopped: it adopts the VMs that records name,
// and sweeps away every VM, disk and snapshot that none does.
func Open(ctx context.Context, config Config) (*Manager, error) {
	m := &Manager{Config: config, fleet: newFleet(), sandboxes: map[string]*sandbox{}, byRequest: map[string][]*sandbox{}, stirred: map[*sandbox]bool{}}
	m.life, m.end = context.WithCancel(context.Background())
	m.Hold(config.OnHold)
	m.DB.View = m.view
	records, err := m.DB.Sandboxes()
	if err != nil {
		return nil, err
	}
	vms, err := m.adopt(ctx, records)
	if err == nil {
		err = m.sweep(records)
	}
	if err != nil {
		for _, vm := range vms {
			vm.Slot.Abandon()
		}
		return nil, err
	}
	for _, record := range records {
		vm := vms[record.ID]
		if record.State == api.StateRunning && vm == nil {
			if m.inFleet() && mayRecover(record) {
				record.LostOn = m.DB.NodeID
			}
			m.markFailed(record, api.Failure{Reason: "its VM ended while the node was stopped, as it does when the host restarts"})
			record.Store.Version++
			// If the disk is too full for this, the next start finds the same again.
			if err := errors.Join(m.DB.MeterLostVM(record), m.DB.Save([]*state.Sandbox{record}, m.stamp(record, event(api.EventFailed, record.Failure.Reason))...)); err != nil {
				m.Log.Error("cannot record a failure", "sandbox", record.ID, "error", err)
			}
		}
		sb := m.add(record, vm)
		if vm != nil {
			m.occupy(record)
			m.thawLater(sb, vm, 0) // the last node may have died in mid-capture
		}
	}
	m.work.Go(m.keepHouse)
	m.work.Go(m.guardMemory)
	if m.inFleet() {
		m.work.Go(m.keepCurrent)
	}
	return m, nil
}

// adoptTimeout allows for a VMM that is still writing the last node's capture.
const adoptTimeout = 10 * time.Minute

// adopt returns the living VMs by sandbox id.
func (m *Manager) adopt(ctx context.Context, records []*state.Sandbox) (map[string]*microvm.VM, error) {
	running := map[string]*state.Sandbox{}
	for _, record := range records {
		if record.State == api.StateRunning {
			running[record.Disks] = record
		}
	}
	slots, err := m.Host.Slots.Leftovers()
	if err != nil {
		return nil, err
	}
	limited, cancel := context.WithTimeout(ctx, adoptTimeout)
	defer cancel()
	var adopting sync.WaitGroup
	var mu sync.Mutex
	vms := map[string]*microvm.VM{}
	var failure error
	for _, slot := range slots {
		adopting.Go(func() {
			if record := running[filepath.Base(slot.MachineDir())]; record != nil && slot.Process != nil {
				vm, err := m.Host.Adopt(limited, slot, vmm.Platform(record.Platform), shapeOf(record), record.Identity)
				if err == nil {
					vm.SetFence(m.fence(record))
					// The sandbox is worth more than its network, which fails closed.
					if err := m.connect(record, slot); err != nil {
						m.Log.Error("an adopted sandbox has no egress", "sandbox", record.ID, "error", err)
					}
					if err := m.applyLimits(limited, record, vm); err != nil {
						m.Log.Error("an adopted sandbox keeps its former limits", "sandbox", record.ID, "error", err)
					}
				}
				mu.Lock()
				defer mu.Unlock()
				if err == nil {
					vms[record.ID] = vm
					return
				}
				if ctx.Err() != nil || errors.Is(err, microvm.ErrOtherVMM) {
					slot.Abandon() // the VM is not at fault, so it must not suffer
					failure = fmt.Errorf("adopt the sandbox %s: %w", record.ID, err)
					return
				}
				m.Log.Error("cannot adopt a VM", "sandbox", record.ID, "error", err)
			}
			if err := slot.Release(); err != nil {
				m.Log.Error("cannot free a slot", "slot", slot.Index, "error", err)
			}
		})
	}
	adopting.Wait()
	return vms, failure
}

func (m *Manager) sweep(records []*state.Sandbox) error {
	bakes, err := m.DB.Bakes()
	if err != nil {
		return err
	}
	machines, snapshots, formats := map[string]bool{}, map[string]bool{}, map[string]bool{}
	for _, b := range bakes {
		snapshots[b.ID], formats[b.Platform.Format] = true, true
	}
	for _, record := range records {
		machines[record.Disks] = true
		if record.State == api.StateRunning {
			formats[record.Platform.Format] = true
		}
		for _, s := range record.Snapshots() {
			snapshots[s.ID], formats[s.Platform.Format] = true, true
		}
	}
	return errors.Join(m.Disks.Sweep(machines), m.Snapshots.Sweep(snapshots), m.Host.Prune(formats))
}

// watch fails the sandbox if its VM dies.
func (m *Manager) watch(sb *sandbox, vm *microvm.VM) {
	m.work.Go(func() {
		select {
		case <-vm.Slot.Process.Done():
		case <-sb.life.Done():
		}
		for sb.life.Err() == nil && !m.fail(sb, vm) {
			time.Sleep(time.Second)
		}
	})
}

func (m *Manager) markFailed(record *state.Sandbox, failure api.Failure) {
	m.enter(record, api.StateFailed)
	failure.At = m.now()
	record.Failure = &failure
}
