package microvm_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/lazy"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
)

// A feeder plays the node for a partial copy of a snapshot.
type feeder struct {
	*snapshot.Snapshot
	t       *testing.T
	host    *vmmtest.Host
	whole   *snapshot.Snapshot
	names   map[uint64]string
	writers map[string]*lazy.Writer
	// While withheld, faults are only counted.
	withheld atomic.Bool
	refused  atomic.Int64
}

func (c conformance) feed(t *testing.T, whole *snapshot.Snapshot) *feeder {
	f := &feeder{t: t, host: c.newHost(t), whole: whole, names: map[uint64]string{}, writers: map[string]*lazy.Writer{}}
	if f.host.Pager == nil {
		t.Skipf("this host has no pager: %v", f.host.NoPager())
	}
	dir := f.host.NewDir(t)
	for _, name := range append(whole.Files(true), snapshot.ManifestFile) {
		if name != vmm.BaseFile && name != vmm.DiskFile && name != vmm.MemoryFile {
			check(t, vmm.Link(dir, whole.Dir, name))
			continue
		}
		source, err := os.Open(filepath.Join(whole.Dir, name))
		check(t, err)
		data, err := sparse.Data(source)
		check(t, err)
		check(t, source.Close())
		f.writers[name], err = lazy.Create(filepath.Join(dir, name), whole.Sizes[name], data)
		check(t, err)
		info, err := os.Stat(filepath.Join(dir, name))
		check(t, err)
		f.names[lazy.Inode(info)] = name
	}
	var err error
	f.Snapshot, err = snapshot.Open(dir)
	check(t, err)
	f.WorkingSet = snapshot.WorkingSet{{256, 16}}
	f.put(vmm.MemoryFile, f.FirstRanges(vmm.MemoryFile)...)
	f.host.Pager.Listen(func(fault lazy.Fault) {
		if f.withheld.Load() {
			f.refused.Add(1)
		} else {
			f.put(f.names[fault.Inode], fault.Range)
		}
	})
	return f
}

func (f *feeder) put(name string, ranges ...sparse.Range) {
	source, err := os.Open(filepath.Join(f.whole.Dir, name))
	if err != nil {
		return // the test is over
	}
	defer source.Close()
	for _, r := range ranges {
		for _, absent := range f.writers[name].Absent(r) {
			data := make([]byte, absent.Len())
			if _, err = source.ReadAt(data, absent.Start); err == nil {
				err = f.writers[name].Put(absent.Start, data, nil, 0)
			}
			if err != nil {
				f.t.Error(err)
			}
		}
	}
}

func (f *feeder) start() *microvm.VM {
	dir := f.host.NewDir(f.t)
	check(f.t, vmm.Link(dir, f.Dir, vmm.SharedFiles...))
	check(f.t, lazy.CreateOverlay(filepath.Join(dir, vmm.DiskFile), f.Sizes[vmm.DiskFile]))
	return f.host.Run(f.t, microvm.Spec{Shape: f.Shape, Dir: dir, Snapshot: f.Snapshot, Partial: f.Snapshot})
}

// stall has a guest read a file of which no block comes, and returns what waits for the output.
func (f *feeder) stall(vm *microvm.VM, path string) (output func() string) {
	vmmtest.Shell(f.t, vm, "md5sum </dev/null")
	f.withheld.Store(true)
	f.refused.Store(0)
	var running sync.WaitGroup
	var printed strings.Builder
	running.Go(func() {
		_, _ = vm.Run(f.t.Context(), &guestv1.Command{Argv: []string{"/bin/sh", "-c", "md5sum <" + path}}, &printed)
	})
	eventually(f.t, "the guest to ask again for a block", func() bool { return f.refused.Load() > 2 })
	return func() string {
		running.Wait()
		return strings.TrimSpace(printed.String())
	}
}

// memoryOf returns the device from which a VMM has mapped its memory file.
func (f *feeder) memoryOf(vm *microvm.VM) string {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", vm.Slot.Process.PID()))
	check(f.t, err)
	for line := range strings.Lines(string(maps)) {
		var span, permissions, offset, device string
		var inode uint64
		if _, _ = fmt.Sscan(line, &span, &permissions, &offset, &device, &inode); f.names[inode] == vmm.MemoryFile {
			return device
		}
	}
	return ""
}

// pagerOf finds the process that holds a slot's pipe.
func pagerOf(t *testing.T, vm *microvm.VM) int {
	pipe, err := os.Stat(filepath.Join(vm.Slot.Dir, "pager"))
	check(t, err)
	outputs, _ := filepath.Glob("/proc/[0-9]*/fd/1")
	at := slices.IndexFunc(outputs, func(path string) bool {
		info, err := os.Stat(path)
		return err == nil && os.SameFile(info, pipe)
	})
	var pid int
	_, err = fmt.Sscanf(outputs[at], "/proc/%d/", &pid)
	check(t, err)
	return pid
}

func (c conformance) paged(t *testing.T) {
	if !c.linux {
		t.Skip("the simulation tries the stand-in's pager")
	}
	// QEMU reads all the memory of a snapshot whose guest was itself restored.
	source := c.host.Boot(t, vmmtest.Shape, vmmtest.Busybox(t))
	sum := vmmtest.Shell(t, source, "echo memory >/dev/shm/f; echo disk >/disk; head -c 4000000 /dev/urandom | tee /one /two /three /dev/shm/one | md5sum; sync; echo 3 >/proc/sys/vm/drop_caches")
	f := c.feed(t, c.host.Capture(t, source))
	check(t, source.Stop())

	vm, doomed := f.start(), f.start()
	expect(t, vm, "cat /dev/shm/f /disk; echo mine >/disk; sync", "memory\ndisk")
	expect(t, doomed, "cat /disk", "disk")
	if f.writers[vmm.MemoryFile].Remaining() == 0 || f.writers[vmm.DiskFile].Remaining() < 8e6 {
		t.Error("the guests have asked for far more than they touch")
	}

	if one, other := f.memoryOf(vm), f.memoryOf(doomed); one == "" || one != other {
		t.Errorf("the guests map their memory from %q and %q, and so share no page", one, other)
	}

	// A VMM that waits can be killed, and no other signal fails its wait.
	for path, doomed := range map[string]*microvm.VM{"/one": doomed, "/dev/shm/one": f.start()} {
		output := f.stall(doomed, path)
		check(t, doomed.Stop())
		output()
		f.withheld.Store(false)
	}
	output := f.stall(vm, "/two")
	for _, thread := range vm.Slot.Process.Handle().Threads() {
		check(t, unix.Tgkill(vm.Slot.Process.PID(), thread.ID, unix.SIGSTOP))
	}
	asked := f.refused.Load()
	eventually(t, "the wait to outlast a signal", func() bool { return f.refused.Load() > asked+1 })
	check(t, unix.Kill(vm.Slot.Process.PID(), unix.SIGCONT))
	if f.withheld.Store(false); output() != sum {
		t.Errorf("after a wait the guest has read %q, want %q", output(), sum)
	}

	// This one stays on the pager, which is killed below.
	orphan := f.start()
	vmmtest.Shell(t, orphan, "echo synced >/disk; sync")

	for name, w := range f.writers {
		f.put(name, w.All())
		check(t, w.Finish(filepath.Join(f.Dir, name)))
	}
	eventually(t, "the pager to merge the disk", func() bool { return !lazy.IsPartial(filepath.Join(vm.Slot.MachineDir(), vmm.DiskFile)) })
	check(t, vm.LeavePager(t.Context()))
	check(t, vm.LeavePager(t.Context()))
	expect(t, vm, "echo later >>/disk; sync; echo 3 >/proc/sys/vm/drop_caches; cat /disk; md5sum </three", "mine\nlater\n"+sum)
	captured := f.host.Capture(t, vm)
	expect(t, f.host.Restore(t, captured), "echo 3 >/proc/sys/vm/drop_caches; cat /dev/shm/f /disk; md5sum </one; dmesg | grep -ci 'i/o error' || true", "memory\nmine\nlater\n"+sum+"\n0")

	check(t, unix.Kill(pagerOf(t, orphan), unix.SIGKILL))
	wantDeath(t, orphan, "pager")
	dir := orphan.Slot.MachineDir()
	check(t, orphan.Stop())
	check(t, lazy.MergeDisk(t.Context(), filepath.Join(dir, vmm.DiskFile), filepath.Join(f.Dir, vmm.DiskFile)))
	again := f.host.NewDir(t)
	check(t, snapshot.CopyDisks(again, dir))
	expect(t, f.host.Run(t, microvm.Spec{Shape: f.Shape, Dir: again}), "cat /disk; md5sum </three", "synced\n"+sum)
}
