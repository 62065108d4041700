package microvm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/size"
	"github.com/kilnvm/kiln/internal/vmm"
)

// A GuestRefusal is a guest's reason for not doing what it was asked. It may say anything.
type GuestRefusal string

func (r GuestRefusal) Error() string { return string(r) }

func asRefusal(err error) error {
	if refusal, ok := errors.AsType[*connect.Error](err); ok && connect.IsWireError(err) {
		return GuestRefusal(fmt.Sprintf("%.500s", refusal.Message()))
	}
	return err
}

// givingBack is how long a guest that is to shrink may go without giving back any memory.
const givingBack = 5 * time.Second

// Resize gives a running guest a size that its hardware holds. It leaves the private disk alone if
// that is an old one, or is to have no bytes. It may be repeated, also by a later node.
//
// After a failure the VM may have anything between the two sizes, and the host allows it the larger.
func (vm *VM) Resize(ctx context.Context, to api.Size) error {
	ctx, cancel := vm.callContext(ctx)
	defer cancel()
	if vm.Shape().Hardware.OldDisk {
		to.DiskBytes = 0
	}
	return vm.Slot.Process.Explain(vm.resize(ctx, to.CPUs, to.MemoryBytes, to.DiskBytes))
}

func (vm *VM) resize(ctx context.Context, cpus int, memory, disk int64) error {
	was := vm.Shape()
	added := was.Hardware.Added(memory)
	if err := vm.allow(max(cpus, was.CPUs), max(memory, was.Memory)); err != nil {
		return err
	}
	err := vm.controls.do(ctx, func(m vmm.Machine) error {
		if disk > 0 {
			if err := GrowDisk(vm.Slot.MachineDir(), disk); err != nil {
				return err
			}
			if err := m.Regrown(ctx, disk); err != nil {
				return err
			}
		}
		if memory >= was.Memory && added > 0 {
			return m.AddMemory(ctx, added)
		}
		return nil
	})
	if err == nil {
		err = vm.tellSize(ctx, cpus, added, disk)
	}
	if err != nil {
		return err
	}
	if memory < was.Memory {
		if err := vm.takeBack(ctx, added); err != nil {
			return err
		}
	}
	return vm.allow(cpus, memory)
}

// allow sets the host's own limits, which hold whatever the guest does.
func (vm *VM) allow(cpus int, memory int64) error {
	vm.reshape(func(s *vmm.Shape) { s.CPUs, s.Memory = cpus, memory })
	vm.Slot.CountPlace(vm.Shape())
	return vm.Slot.Limit(vm.Shape(), vm.host.Driver.Overhead())
}

// GrowDisk makes the private disk in a folder at least so large, and leaves its file system as it is.
func GrowDisk(dir string, size int64) error {
	path := filepath.Join(dir, vmm.DiskFile)
	if info, err := os.Stat(path); err != nil || info.Size() >= size {
		return err
	}
	// A file system that is larger than its disk cannot be mounted.
	return errors.Join(os.Truncate(path, size), durable.Sync(path))
}

func (vm *VM) tellSize(ctx context.Context, cpus int, added, disk int64) error {
	return vm.ask(ctx, func(ctx context.Context) error {
		_, err := vm.control.SetSize(ctx, connect.NewRequest(&guestv1.SizeRequest{Cpus: uint32(cpus), AddedMemory: added, Disk: disk}))
		return asRefusal(err)
	})
}

// takeBack asks the guest to keep only so much added memory, and waits for the VMM's word that it has.
func (vm *VM) takeBack(ctx context.Context, added int64) error {
	err := vm.controls.do(ctx, func(m vmm.Machine) error { return m.AddMemory(ctx, added) })
	least, has := vm.Shape().Hardware.Region, int64(0)
	for progress := time.Now(); err == nil; err = retry.Sleep(ctx, 10*time.Millisecond) {
		err = vm.controls.do(ctx, func(m vmm.Machine) (err error) {
			has, err = m.AddedMemory(ctx)
			return err
		})
		switch {
		case err != nil || has <= added:
			return err
		case has < least || vm.Slot.Fetching(): // its kernel may be waiting for the store
			least, progress = min(least, has), time.Now()
		case time.Since(progress) > givingBack:
			return GuestRefusal("its kernel cannot do with less than " + size.Format(vm.Shape().Hardware.BootMemory+least) + " of memory")
		}
	}
	return err
}

// Fit is Resize for a guest that has just started. It asks nothing of one that has the size.
func (vm *VM) Fit(ctx context.Context, to api.Size, booted bool) error {
	shape := vm.Shape()
	if shape.Hardware.Fixed() {
		return nil
	}
	info, err := os.Stat(filepath.Join(vm.Slot.MachineDir(), vmm.DiskFile))
	if err != nil {
		return err
	}
	// The file system of a disk that is booted may have missed its last growth.
	if to.DiskBytes <= info.Size() && !booted {
		to.DiskBytes = 0
	}
	if to == (api.Size{CPUs: shape.CPUs, MemoryBytes: shape.Memory}) {
		return nil
	}
	defer phase.End(ctx, "resize")
	if err := vm.Resize(ctx, to); err != nil {
		return fmt.Errorf("give the guest its size: %w", err)
	}
	return nil
}
