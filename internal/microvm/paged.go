package microvm

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/kilnvm/kiln/internal/lazy"
	"github.com/kilnvm/kiln/internal/pager"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/vmm"
)

// A Pager serves partial files to VMMs, as pager.Client does.
type Pager interface {
	Warm() error
	Serve(slot *vmm.Slot, file, disk string) (mount *os.File, err error)
	Listen(func(lazy.Fault))
	Close()
}

// pagerUID is the last of the user ids that are kept for slots, counted from the first.
const pagerUID = 1<<16 - 1

func (h *Host) openPager(config HostConfig) {
	c := pager.Config{Dir: filepath.Join(config.Dir, "pager"), UID: config.FirstUID + pagerUID}
	if h.Slots.Cgroup != "" {
		c.Cgroup = h.Slots.Cgroup.Child("pager")
	}
	client, err := pager.Open(c)
	if h.noPager.Store(&err); err == nil {
		h.Pager = client
	}
}

// WarmPager reports whether a guest can start from partial files now.
func (h *Host) WarmPager() bool {
	if h.Pager == nil {
		return false
	}
	err := h.Pager.Warm()
	h.noPager.Store(&err)
	return err == nil
}

// NoPager says why the host has no pager, or why the last could not be started.
func (h *Host) NoPager() error {
	if err := h.noPager.Load(); err != nil {
		return *err
	}
	return nil
}

// Close lets go of all that the host has beside its VMs.
func (h *Host) Close() {
	if h.Pager != nil {
		h.Pager.Close()
	}
	h.Slots.Close()
}

// startMachine first has the pager serve whichever of the machine's files are partial.
func (h *Host) startMachine(ctx context.Context, place *prepared, spec Spec, machineSpec vmm.Spec) (vmm.Machine, error) {
	if spec.Partial == nil {
		return place.start(ctx, machineSpec)
	}
	machineSpec.Paged = map[string]*os.File{}
	drives := vmm.DrivesIn(spec.Dir)
	if spec.Snapshot != nil {
		drives = append(drives, vmm.Drive{File: vmm.MemoryFile, ReadOnly: true})
	}
	for _, d := range drives {
		mount, err := h.serve(place.slot, spec.Dir, d, filepath.Join(spec.Partial.Dir, d.File))
		if err != nil {
			return nil, err
		} else if mount != nil {
			defer mount.Close()
			machineSpec.Paged[d.File] = mount
		}
	}
	if mount := machineSpec.Paged[vmm.MemoryFile]; mount != nil {
		spec.Snapshot.PrefetchFirst(fmt.Sprint("/proc/self/fd/", mount.Fd()))
	} else if spec.Snapshot != nil {
		spec.Snapshot.Prefetch()
	}
	phase.End(ctx, "pager")
	machine, err := place.start(ctx, machineSpec)
	if err == nil {
		place.slot.FollowPager()
	}
	return machine, err
}

// serve returns the pager's mount for a drive whose file in dir was made from origin, or nil if that
// needs none.
func (h *Host) serve(slot *vmm.Slot, dir string, d vmm.Drive, origin string) (*os.File, error) {
	partial, disk := origin, ""
	if !d.ReadOnly {
		disk = filepath.Join(dir, d.File)
		partial = disk
	}
	if !lazy.IsPartial(partial) {
		return nil, nil
	}
	return h.Pager.Serve(slot, origin, disk)
}

// LeavePager is for a VM that was started with Spec.Partial, once all its files are whole and its
// disk is merged. It may be called at any time, and repeated.
func (vm *VM) LeavePager(ctx context.Context) error {
	ctx, cancel := vm.callContext(ctx)
	defer cancel()
	return vm.Slot.Process.Explain(vm.controls.do(ctx, func(m vmm.Machine) error {
		left, err := m.LeavePager(ctx, vm.Slot.MachineDir())
		if err != nil {
			return fmt.Errorf("give the VM its whole disks: %w", err)
		}
		return vm.Slot.Fetched(left)
	}))
}
