package microvm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
)

// CaptureOptions says what kind of snapshot to take.
type CaptureOptions struct {
	// DiskOnly leaves out the memory.
	DiskOnly bool
	// VolumesOnly leaves out all but the writable volumes, and lets the workload run until they are copied.
	// Nothing can start from such a snapshot.
	VolumesOnly bool
	// Template has the guest forget its finished processes first.
	Template bool
	// Scratch spares the flushes, for a snapshot that no record will name.
	Scratch bool
	// Patience, if set, is how long the guest has to freeze its workload and sync its disk. The
	// capture then goes on without that, as it does for a guest that is halted. It loses
	// nothing, but its disk alone is as after a power cut.
	Patience time.Duration
}

// Capture writes a snapshot into dir, an empty folder. Whether or not it
// succeeds, the guest is left frozen: Resume or Stop must follow.
//
// The snapshot is whole once the returned function has flushed it, which need
// not keep the guest waiting.
func (vm *VM) Capture(ctx context.Context, dir string, options CaptureOptions) (seal func() (*snapshot.Snapshot, error), err error) {
	ctx, cancel := vm.Slot.Process.Bind(ctx)
	defer cancel()
	quiet, err := vm.quiesce(ctx, options)
	if err != nil {
		return nil, err
	}
	options.DiskOnly = options.DiskOnly || options.VolumesOnly
	phase.End(ctx, "quiesce")
	manifest := vm.manifest()
	manifest.Unsynced = !quiet
	var pages vmm.Pages
	if options.DiskOnly {
		err = vm.Halt(ctx)
	} else {
		err = vm.controls.do(ctx, func(m vmm.Machine) (err error) {
			pages, err = vm.save(ctx, m, dir)
			return err
		})
	}
	if err != nil {
		return nil, vm.Slot.Process.Explain(err)
	}
	phase.End(ctx, "vmm")
	// The page cache in the memory image matches the disk of this instant only.
	copyDisks := snapshot.CopyDisks
	if options.VolumesOnly {
		copyDisks = snapshot.CopyVolumes
	}
	if err := copyDisks(dir, vm.Slot.MachineDir()); err != nil {
		return nil, err
	}
	phase.End(ctx, "disks")
	return func() (*snapshot.Snapshot, error) {
		if !options.DiskOnly {
			vm.describeMemory(&manifest, pages)
		}
		finish := snapshot.Seal
		if options.Scratch {
			finish = snapshot.Describe
		}
		s, err := finish(dir, manifest)
		if failure := vm.Slot.DiskError(); failure != nil {
			return nil, fmt.Errorf("the guest's disk failed: %w", failure)
		}
		return s, err
	}, nil
}

func (vm *VM) manifest() snapshot.Manifest {
	return snapshot.Manifest{Taken: time.Now().UTC(), Shape: vm.Shape(), Platform: vm.Platform}
}

// save stops the CPUs, and writes the memory and the device state.
func (vm *VM) save(ctx context.Context, m vmm.Machine, dir string) (pages vmm.Pages, err error) {
	vm.controls.setHalted(true)
	err = vm.Slot.Saving(func() (err error) {
		pages, err = m.Save(ctx, dir)
		return err
	})
	return pages, err
}

// describeMemory adds to a manifest what a restore of the saved memory needs, and what speeds it up.
func (vm *VM) describeMemory(manifest *snapshot.Manifest, pages vmm.Pages) {
	origin := vm.origin()
	manifest.Token = vm.identity.Token
	manifest.WorkingSet = origin.WorkingSet.After(pages, manifest.Shape.BootMemory()+manifest.Shape.Hardware.Region)
	// The kernel and the agent stay where they are. What was read of the disks is now in memory.
	if first := origin.First[vmm.MemoryFile]; first != nil {
		manifest.First = map[string]snapshot.WorkingSet{vmm.MemoryFile: first}
	}
}

// origin describes the snapshot that the VM was restored from. It is empty if there is none.
func (vm *VM) origin() snapshot.Manifest {
	s, err := snapshot.Open(vm.Slot.Dir)
	if err != nil {
		return snapshot.Manifest{}
	}
	return s.Manifest
}

// Quiesce has the guest freeze its workload and write out its disks, as it does for a capture.
func (vm *VM) Quiesce(ctx context.Context) error {
	ctx, cancel := vm.Slot.Process.Bind(ctx)
	defer cancel()
	_, err := vm.quiesce(ctx, CaptureOptions{DiskOnly: true})
	return err
}

// quiesce reports whether the guest has done as it was asked.
func (vm *VM) quiesce(ctx context.Context, options CaptureOptions) (quiet bool, err error) {
	limited, cancel := context.WithTimeout(ctx, cmp.Or(options.Patience, DefaultStartTimeout))
	defer cancel()
	err = vm.ask(limited, func(ctx context.Context) error {
		_, err := vm.control.Quiesce(ctx, connect.NewRequest(&guestv1.QuiesceRequest{Template: options.Template, VolumesOnly: options.VolumesOnly}))
		return err
	})
	needless := !options.DiskOnly && (options.Patience > 0 || errors.Is(err, ErrHalted))
	if err == nil || needless && ctx.Err() == nil {
		return err == nil, nil
	}
	return false, vm.Slot.Process.Explain(fmt.Errorf("quiesce the guest: %w", err))
}
