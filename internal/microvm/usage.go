package microvm

import (
	"os"
	"path/filepath"

	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
)

// Usage is what a VM takes of its host. All of it is measured from outside the guest.
type Usage struct {
	vmm.Usage
	// Disk is how many bytes its private disk and its writable volumes hold, with those that they share by reflink.
	Disk int64
	// Capture is the most that the host's disk would lose if the VM were now swapped for a
	// snapshot. Scratch is what that needs beside it, only while it lasts.
	Capture, Scratch int64
}

// ChangedSince is about the most that a capture would have, in bytes, that the snapshot in dir
// lacks. It is known only if the VM was restored from that snapshot.
func (vm *VM) ChangedSince(dir string) (bytes int64, known bool) {
	origin, err := os.Stat(filepath.Join(vm.Slot.Dir, snapshot.ManifestFile))
	other, otherErr := os.Stat(filepath.Join(dir, snapshot.ManifestFile))
	u := vm.Usage()
	return u.Private + min(u.Written, u.Disk), err == nil && otherErr == nil && os.SameFile(origin, other)
}

// Usage may be called at any time, and waits for nothing.
func (vm *VM) Usage() Usage {
	u, memory := Usage{Usage: vm.Slot.Process.Usage()}, vm.Shape().Memory
	u.Disk = sparse.Allocated(vmm.WritableFiles(vm.Slot.MachineDir(), vm.Slot.Drives())...)
	// In mid-capture the files are of no use for an estimate, and the last one holds.
	if c := vm.controls; c.turn.TryAcquire(1) {
		if m := c.machine(); m != nil {
			vm.saveSize.Store(new(m.SaveSize(memory, u.Usage)))
		} else {
			// Its capture takes the place of what the sleep has saved.
			saved := sleepDir(vm.Slot)
			vm.saveSize.Store(&vmm.SaveSize{Written: vmm.StateSize, Cloned: sparse.Allocated(filepath.Join(saved, vmm.MemoryFile), filepath.Join(saved, vmm.StateFile))})
		}
		c.turn.Release(1)
	}
	size := vm.saveSize.Load()
	if size == nil {
		size = &vmm.SaveSize{Written: u.Private}
	}
	if u.Capture, u.Scratch = size.Written, size.Cloned; !vm.host.Reflink {
		u.Capture = min(size.Written+size.Cloned, max(size.Written, memory))
		u.Scratch = u.Capture + u.Disk
	}
	return u
}
