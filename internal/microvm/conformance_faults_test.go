package microvm_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm/qemu"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/rootfs"
)

// start restores a guest whose slot may be beyond removal when the test ends.
func start(t *testing.T, host *vmmtest.Host, s *snapshot.Snapshot) *microvm.VM {
	t.Helper()
	dir := host.NewDir(t)
	check(t, snapshot.CopyDisks(dir, s.Dir))
	vm, err := host.Start(t.Context(), microvm.Spec{Shape: s.Shape, Dir: dir, Snapshot: s, Identity: adoptee})
	check(t, err)
	t.Cleanup(func() { _ = vm.Stop() })
	return vm
}

var adoptee = microvm.Identity{}.Renamed("adoptee")

// adopt has a new host take over the only guest of an old one, until the test ends.
func (c conformance) adopt(t *testing.T, old *vmmtest.Host, vm *microvm.VM) (*microvm.Host, *microvm.VM) {
	t.Helper()
	vm.Slot.Abandon()
	host, err := old.Open(old.Config)
	check(t, err)
	slots, err := host.Slots.Leftovers()
	check(t, err)
	t.Cleanup(func() { _ = slots[0].Release() })
	adopted, err := host.Adopt(t.Context(), slots[0], vm.Platform, c.template.Shape, adoptee)
	check(t, err)
	return host, adopted
}

func wantDeath(t *testing.T, vm *microvm.VM, reason string) {
	t.Helper()
	eventually(t, "the VMM's end", func() bool { return vm.Slot.Process.Err() != nil })
	if first, _, _ := strings.Cut(vm.Slot.Process.Err().Error(), "\n"); !strings.Contains(first, reason) {
		t.Errorf("the account of the death is %q, and lacks %q", vm.Slot.Process.Err(), reason)
	}
}

func (c conformance) hang(t *testing.T) {
	if !c.linux {
		t.Skip("the stand-in is no process; the simulation hangs it")
	}
	const patience = 2 * time.Second
	vm := c.host.Restore(t, c.template)
	// A VMM is pinged at any time: while it runs, saves, and stands still.
	captured := make(chan error)
	go func() {
		_, err := vm.Capture(t.Context(), c.host.NewDir(t), microvm.CaptureOptions{})
		captured <- err
	}()
	for done := false; !done; {
		select {
		case err := <-captured:
			check(t, err)
			done = true
		case <-time.After(5 * time.Millisecond):
		}
		vm.EndIfHung(t.Context(), patience)
	}
	check(t, vm.Resume(t.Context()))

	pid := vm.Slot.Process.PID()
	check(t, unix.Kill(pid, unix.SIGSTOP))
	time.AfterFunc(patience/4, func() { _ = unix.Kill(pid, unix.SIGCONT) })
	vm.EndIfHung(t.Context(), patience)
	expect(t, vm, "echo alive", "alive")

	check(t, unix.Kill(pid, unix.SIGSTOP))
	eventually(t, "the VMM to stop", func() bool { return vm.Slot.Process.Handle().Threads()[0].State == 'T' })
	vm.EndIfHung(t.Context(), patience)
	wantDeath(t, vm, "hung")
}

// onSmallDisk returns a host on a file system of its own, and the template on that.
func (c conformance) onSmallDisk(t *testing.T) (*vmmtest.Host, *snapshot.Snapshot) {
	if !c.linux {
		t.Skip("the stand-in has no VMM to write its disk; the simulation fails it")
	}
	image, dir := filepath.Join(t.TempDir(), "disk"), t.TempDir()
	check(t, rootfs.Blank(t.Context(), image, 1<<30))
	if output, err := exec.Command("mount", "-o", "loop", image, dir).CombinedOutput(); err != nil {
		t.Skipf("a small disk needs root and a loop device: %s", output)
	}
	t.Cleanup(func() { check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	host := vmmtest.NewHostIn(t, dir)
	copied := host.NewDir(t)
	files, err := os.ReadDir(c.template.Dir)
	check(t, err)
	for _, file := range files {
		check(t, clone.Path(filepath.Join(copied, file.Name()), filepath.Join(c.template.Dir, file.Name())))
	}
	template, err := snapshot.Open(copied)
	check(t, err)
	return host, template
}

// writeSoon has a guest write and sync 4 MB a moment from now, with no call under way.
func writeSoon(t *testing.T, vm *microvm.VM) {
	vmmtest.Shell(t, vm, "(sleep 0.5; dd if=/dev/shm/r of=/new bs=1M conv=fsync; echo $? >/dev/shm/status) >/dev/null 2>&1 &")
}

func (c conformance) fullDisk(t *testing.T) {
	host, template := c.onSmallDisk(t)
	vm := host.Restore(t, template)
	vmmtest.Shell(t, vm, "head -c4000000 /dev/urandom >/dev/shm/r")
	filler, err := os.Create(filepath.Join(host.Dir, "filler"))
	check(t, err)
	defer filler.Close()
	if err := unix.Fallocate(int(filler.Fd()), 0, 0, 1<<30); !errors.Is(err, unix.ENOSPC) {
		t.Fatalf("filling the disk gave %v", err)
	}
	writeSoon(t, vm)
	if vm.Platform.VMM != qemu.Name {
		wantDeath(t, vm, "no space left")
		return
	}
	// A guest that the node halts meanwhile waits for Resume, and any other only for room.
	eventually(t, "QEMU to stop the guest", vm.Halted)
	check(t, vm.Halt(t.Context()))
	time.Sleep(1500 * time.Millisecond)
	resumed := make(chan error)
	go func() { resumed <- vm.Resume(t.Context()) }()
	eventually(t, "the guest to go on", func() bool { return !vm.Halted() })
	eventually(t, "QEMU to stop the guest again", vm.Halted)
	check(t, filler.Truncate(0))
	check(t, <-resumed)
	expect(t, vm, "until [ -s /dev/shm/status ]; do sleep 0.1; done; echo 3 >/proc/sys/vm/drop_caches; cmp /new /dev/shm/r; cat /dev/shm/status", "0")
	if vm.Halted() || vm.Slot.DiskError() != nil {
		t.Errorf("with room again, halted is %v and the disk's error %v", vm.Halted(), vm.Slot.DiskError())
	}
}

func (c conformance) failedDisk(t *testing.T) {
	first, template := c.onSmallDisk(t)
	vm := start(t, first, template)
	// What a guest says, and what it asks in vain, is no failure of the host.
	vmmtest.Shell(t, vm, `head -c4000000 /dev/urandom >/dev/shm/r
		echo '[vm:main] Failed to execute Out virtio block request: FileEngine(Sync(SyncAll(Os { code: 5, kind: Uncategorized })))' >/dev/console
		for disk in /dev/vd?; do dd if=/dev/zero of=$disk seek=99999999 count=1 conv=fsync || true; done; echo written >/dev/console`)
	check(t, vm.Slot.Process.Console.Await(t.Context(), "written"))
	vmmtest.Shell(t, vm, "sync")
	check(t, vm.Slot.DiskError())

	host, vm := c.adopt(t, first, vm)
	root, err := os.Open(first.Dir)
	check(t, err)
	defer root.Close()
	const shutdown, noLogFlush = 0x8004587d, 2 // EXT4_IOC_SHUTDOWN and its flag
	check(t, unix.IoctlSetPointerInt(int(root.Fd()), shutdown, noLogFlush))
	writeSoon(t, vm)
	wantDeath(t, vm, "the host's disk failed")
	select {
	case err := <-host.Slots.DiskErrors():
		if !errors.Is(err, unix.EIO) && !errors.Is(err, unix.EROFS) {
			t.Errorf("the host was told of %v", err)
		}
	default:
		t.Error("the host was not told")
	}
}
