package launch

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/sandbox/access"
	"github.com/kilnvm/kiln/node/internal/state"
)

// adoptTimeout allows for a VMM that is still writing the last node's capture.
const adoptTimeout = 10 * time.Minute

// Adopt takes over the VMs that the last node left, and returns them by their sandboxes' ids.
// It ends those that belong to none of running, which is by the name of each one's disks.
func (l *Launcher) Adopt(ctx context.Context, running map[string]access.Guest) (map[string]*microvm.VM, error) {
	slots, err := l.Host.Slots.Leftovers()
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
			if g, ok := running[filepath.Base(slot.MachineDir())]; ok && l.Host.HasGuest(slot) {
				vm, err := l.adopt(limited, g, slot)
				mu.Lock()
				defer mu.Unlock()
				if err == nil {
					vms[g.Record.ID] = vm
					return
				}
				if ctx.Err() != nil || errors.Is(err, microvm.ErrNotNow) {
					slot.Abandon() // the VM is not at fault, so it must not suffer
					failure = fmt.Errorf("adopt the sandbox %s: %w", g.Record.ID, err)
					return
				}
				l.Log.Error("cannot adopt a VM", "sandbox", g.Record.ID, "error", err)
			}
			if err := slot.Release(); err != nil {
				l.Log.Error("cannot free a slot", "slot", slot.Index, "error", err)
			}
		})
	}
	adopting.Wait()
	return vms, failure
}

func (l *Launcher) adopt(ctx context.Context, g access.Guest, slot *vmm.Slot) (*microvm.VM, error) {
	record := g.Record
	vm, err := l.Host.Adopt(ctx, slot, vmm.Platform(record.Platform), shapeOf(record), record.Identity)
	if err != nil {
		return nil, err
	}
	vm.SetFence(g.Fence)
	// The sandbox is worth more than its network, which fails closed.
	if err := l.connect(g, slot); err != nil {
		l.Log.Error("an adopted sandbox has no egress", "sandbox", record.ID, "error", err)
	}
	// The VMM may be waiting for a block. Its limits are seen to once it answers.
	if slot.Fetching() {
		l.Access.LimitPorts(record, vm)
	} else if err := l.Access.ApplyLimits(ctx, record, vm); err != nil {
		l.Log.Error("an adopted sandbox keeps its former limits", "sandbox", record.ID, "error", err)
	}
	return vm, nil
}

// Sweep removes the disks and snapshots that no sandbox, bake or volume needs, and goes on fetching what
// those that stay still lack. vms are those that Adopt has returned.
func (l *Launcher) Sweep(records []*state.Sandbox, bakes []state.Bake, vms map[string]*microvm.VM) error {
	disks, snapshots := map[string]bool{}, map[string]bool{}
	for _, b := range bakes {
		snapshots[b.ID] = true
	}
	for _, id := range l.Volumes.Contents() {
		snapshots[id] = true
	}
	for _, record := range records {
		if record.Disks != "" {
			l.Disks.Adopt(record.Disks, vms[record.ID])
			defer l.Disks.Follow(record.Disks, vms[record.ID])
		}
		disks[record.Disks], snapshots[record.Store.Base] = true, true
		for _, s := range record.Snapshots() {
			snapshots[s.ID] = true
		}
	}
	return errors.Join(l.Disks.Sweep(disks), l.Snapshots.Sweep(snapshots))
}
