package microvm

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/internal/vmm/qemu"
)

// Trim gives the host back the blocks of the private disk that the guest has freed. The guest
// first writes out all that it has cached. Whether or not Trim succeeds, the guest's writers
// are left waiting: Resume or Stop must follow. With release 1's agent it does nothing.
func (vm *VM) Trim(ctx context.Context) error {
	ctx, cancel := vm.callContext(ctx)
	defer cancel()
	var free []*guestv1.Extent
	err := vm.ask(ctx, func(ctx context.Context) error {
		reply, err := vm.control.FreezeDisk(ctx, connect.NewRequest(&guestv1.FreezeDiskRequest{WakeStamp: vm.wakeStamp}))
		if err == nil {
			free = reply.Msg.Free
		}
		return unlessOldAgent(err)
	})
	if err == nil && len(free) > 0 {
		err = punch(ctx, filepath.Join(vm.Slot.MachineDir(), vmm.DiskFile), free)
	}
	if err != nil {
		return vm.Slot.Process.Explain(fmt.Errorf("trim the disk: %w", err))
	}
	return nil
}

// punch takes a guest's word for what is free, since a lie harms only its own disk.
func punch(ctx context.Context, path string, free []*guestv1.Extent) error {
	disk, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer disk.Close()
	info, err := disk.Stat()
	if err != nil {
		return err
	}
	if len(free) > protocol.MaxFreeExtents {
		return fmt.Errorf("the guest lists %d free extents, and may list %d", len(free), protocol.MaxFreeExtents)
	}
	for _, e := range free {
		if e.Offset < 0 || e.Length <= 0 || e.Length > info.Size()-e.Offset {
			return fmt.Errorf("the guest lists %d free bytes at %d, on a disk of %d", e.Length, e.Offset, info.Size())
		}
	}
	for _, e := range free {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := sparse.Punch(disk, e.Offset, e.Length); err != nil {
			return err
		}
	}
	return nil
}

// Reclaim has the guest drop its clean page cache, which the host gets back within some seconds.
// It may be called at any time. It does nothing with release 1's agent, or on QEMU, which has no
// balloon.
func (vm *VM) Reclaim(ctx context.Context) error {
	if vm.Platform.VMM == qemu.Name {
		return nil
	}
	ctx, cancel := vm.callContext(ctx)
	defer cancel()
	err := vm.ask(ctx, func(ctx context.Context) error {
		_, err := vm.control.Reclaim(ctx, connect.NewRequest(&guestv1.ReclaimRequest{}))
		return unlessOldAgent(err)
	})
	if err != nil {
		return vm.Slot.Process.Explain(fmt.Errorf("reclaim the guest's memory: %w", err))
	}
	return nil
}

func unlessOldAgent(err error) error {
	if connect.CodeOf(err) == connect.CodeUnimplemented {
		return nil
	}
	return err
}
