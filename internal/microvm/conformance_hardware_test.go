package microvm_test

import (
	"errors"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/duplex"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/rootfs"
)

// memoryOf is in MiB, less what the kernel keeps for itself from its boot.
func (c conformance) memoryOf(t *testing.T, vm *microvm.VM) int {
	t.Helper()
	script := "free"
	if c.linux {
		script = "awk '/MemTotal/ {print int($2/1024)}' /proc/meminfo"
	}
	mib, err := strconv.Atoi(vmmtest.Shell(t, vm, script))
	check(t, err)
	return mib
}

func (c conformance) resize(t *testing.T) {
	vm := c.host.Restore(t, c.template)
	atBoot := c.memoryOf(t, vm)
	has := func(vm *microvm.VM, cpus, added int) {
		t.Helper()
		expect(t, vm, "nproc; cat /dev/shm/f;"+c.onLinux("kill -0 $(cat /pid)"), strconv.Itoa(cpus)+"\nmemory")
		if got := c.memoryOf(t, vm) - atBoot; got != added || vm.Shape().Memory != int64(256+added)<<20 {
			t.Fatalf("the guest has %d MiB more, not %d, and the shape %+v", got, added, vm.Shape())
		}
	}
	has(vm, 1, 0)
	check(t, vm.Resize(t.Context(), api.Size{CPUs: 1, MemoryBytes: 1 << 30}))
	check(t, vm.Resize(t.Context(), api.Size{CPUs: 3, MemoryBytes: 1 << 30}))
	check(t, vm.Resize(t.Context(), api.Size{CPUs: 3, MemoryBytes: 1 << 30, DiskBytes: 50 << 30}))
	check(t, vm.Resize(t.Context(), api.Size{CPUs: 3, MemoryBytes: 1 << 30, DiskBytes: 50 << 30}))
	has(vm, 3, 768)
	var disk syscall.Stat_t
	if check(t, syscall.Stat(filepath.Join(vm.Slot.MachineDir(), vmm.DiskFile), &disk)); disk.Blocks*512 > 16<<20 {
		t.Errorf("an empty disk takes %d bytes once it has grown", disk.Blocks*512)
	}
	if c.linux {
		// Neither would have fitted before.
		vmmtest.Shell(t, vm, "dd if=/dev/zero of=/dev/shm/large bs=1M count=260 2>/dev/null; echo end >>/dev/shm/large; [ $(df -m / | awk 'END {print $2}') -gt 48000 ]")
	}

	clone := c.host.Restore(t, c.host.Capture(t, vm))
	has(clone, 3, 768)
	if c.linux {
		if _, refused := errors.AsType[microvm.GuestRefusal](clone.Resize(t.Context(), api.Size{CPUs: 3, MemoryBytes: 256 << 20})); !refused {
			t.Error("the guest has given up memory that was in use")
		}
		has(clone, 3, 768)
		expect(t, clone, "tail -c4 /dev/shm/large; rm /dev/shm/large", "end")
	}
	check(t, clone.Resize(t.Context(), api.Size{CPUs: 2, MemoryBytes: 384 << 20}))
	has(clone, 2, 128)
	has(c.host.Restore(t, c.host.Capture(t, clone)), 2, 128)
}

// load gives a guest a copy of a volume.
func load(t *testing.T, vm *microvm.VM, bay int, file string, request *guestv1.MountRequest) {
	t.Helper()
	check(t, snapshot.CopyDisk(vm.Slot.MachineDir(), vmm.Bays[bay], file))
	check(t, vm.Load(t.Context(), vmm.Bays[bay], file))
	request.Volumes = []*guestv1.Volume{{Path: "/v" + strconv.Itoa(bay), Index: uint32(bay), ReadOnly: vmm.Bays[bay].ReadOnly}}
	check(t, vm.Mount(t.Context(), request))
}

func (c conformance) blank(t *testing.T) string {
	t.Helper()
	file := filepath.Join(c.host.NewDir(t), "blank")
	check(t, rootfs.Blank(t.Context(), file, 1<<30))
	check(t, os.Chmod(file, 0o644))
	return file
}

func (c conformance) bays(t *testing.T) {
	writer, blank := c.host.Restore(t, c.template), c.blank(t)
	load(t, writer, 4, blank, &guestv1.MountRequest{})
	load(t, writer, 7, blank, &guestv1.MountRequest{})
	expect(t, writer, "ls /v4; echo four >/v4/f; echo seven >/v7/f", "")
	saved := c.host.Capture(t, writer)
	vmmtest.Shell(t, writer, "echo later >/v4/f")
	expect(t, c.host.Restore(t, saved), "cat /v4/f /v7/f; echo new >/v7/f; cat /v7/f", "four\nseven\nnew")

	seal, err := writer.Capture(t.Context(), c.host.NewDir(t), microvm.CaptureOptions{VolumesOnly: true})
	check(t, errors.Join(err, writer.Resume(t.Context())))
	volumes, err := seal()
	check(t, err)
	if files := volumes.Files(true); len(files) != 2 {
		t.Errorf("a capture of the volumes has %v", files)
	}
	reader := c.host.Restore(t, c.template)
	load(t, reader, 0, filepath.Join(saved.Dir, vmm.Bays[7].File), &guestv1.MountRequest{})
	load(t, reader, 3, filepath.Join(volumes.Dir, vmm.Bays[4].File), &guestv1.MountRequest{})
	expect(t, c.host.Restore(t, c.host.Capture(t, reader)), "cat /v0/f /v3/f", "seven\nlater")
	if c.linux {
		// Root cannot write to a read-only bay, nor to an empty one for the host to keep.
		vmmtest.Shell(t, reader, "! mount -o remount,rw /v0 && for d in /dev/vd?; do [ $(blockdev --getsize64 $d) = 268435456 ] || "+
			"{ blockdev --setrw $d; dd if=/dev/zero of=$d bs=4k count=1 conv=fsync; }; done 2>/dev/null; true")
		again := c.host.Restore(t, c.template)
		load(t, again, 1, filepath.Join(saved.Dir, vmm.Bays[7].File), &guestv1.MountRequest{})
		expect(t, again, "cat /v1/f", "seven")
	}
}

func (c conformance) share(t *testing.T) {
	server := c.host.Restore(t, c.template)
	if !c.linux || server.Slot.Net == nil {
		t.Skip("this needs a real guest, and root for its namespace")
	}
	load(t, server, protocol.ReadOnlyBays, c.blank(t), &guestv1.MountRequest{Enter: true, Share: true})
	// Each is told that it may write. Only the node knows better.
	connect := func(vm *microvm.VM, readOnly bool) {
		listener, err := vm.Slot.Net.ListenForShare(0)
		check(t, err)
		vm.Slot.Connect(listener)
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				go relay(t, conn, server, readOnly)
			}
		}()
	}
	client := func(readOnly bool) *microvm.VM {
		vm := c.host.Restore(t, c.template)
		connect(vm, readOnly)
		check(t, vm.Mount(t.Context(), &guestv1.MountRequest{Volumes: []*guestv1.Volume{{Path: "/s", Shared: true}}}))
		return vm
	}
	a, b, reader := client(false), client(false), client(true)
	vmmtest.Shell(t, b, "[ ! -e /s/f ]")
	vmmtest.Shell(t, a, "echo one >/s/f")
	expect(t, b, "cat /s/f; echo two >/s/f", "one")
	expect(t, a, "cat /s/f", "two")
	expect(t, reader, "(echo three >/s/f || rm /s/f || mkdir /s/d || chmod 0 /s/f) 2>/dev/null; ls /s; cat /s/f", "f\ntwo")
	vmmtest.Shell(t, a, "mkfifo /in; (exec 3<>/in; exec cat /in >/s/open) >/dev/null 2>&1 & echo before >/in")
	clone := c.host.Restore(t, c.host.Capture(t, a))
	connect(clone, false)
	vmmtest.Shell(t, clone, "echo after >/in; until grep -q after /s/open; do sleep 0.1; done; sync")
	expect(t, b, "cat /s/open", "before\nafter")
}

func relay(t *testing.T, conn net.Conn, server *microvm.VM, readOnly bool) {
	far, err := server.DialShare(t.Context(), readOnly)
	if err != nil {
		duplex.Reset(conn)
		return
	}
	duplex.Join(t.Context(), conn, far)
}
