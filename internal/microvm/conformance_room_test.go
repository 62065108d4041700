package microvm_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/internal/vmm/firecracker"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
)

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for start := time.Now(); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Since(start) > 2*time.Minute {
			t.Fatalf("waited in vain for %s", what)
		}
	}
}

func (c conformance) trim(t *testing.T) {
	vm := c.host.Restore(t, c.template)
	// Deleted blocks lie between kept ones, in more extents than the kernel lists at once, and
	// a writer is at work throughout.
	want := vmmtest.Shell(t, vm, "head -c8000000 /dev/urandom >/gone; head -c500000 /dev/urandom >/kept;"+c.onLinux(`
		mkdir /small; cd /small; for i in $(seq 1000 3199); do echo $i >$i; done; sync; rm *[02468]; cat *9 | md5sum; touch /log
		(until [ -e /stop ]; do cat /kept >>/log; sync; sleep 0.2; done; touch /stopped) >/dev/null 2>&1 &`)+"sync; md5sum /kept")
	before := vm.Usage().Disk - c.sizeOf(t, vm, "/log")
	vmmtest.Shell(t, vm, "rm /gone")
	check(t, vm.Trim(t.Context()))
	frozen := c.host.Capture(t, vm) // as by a node that has died in between
	vmmtest.Shell(t, vm, c.onLinux("touch /stop; until [ -e /stopped ]; do sleep 0.1; done;")+"sync")
	if freed := before - vm.Usage().Disk + c.sizeOf(t, vm, "/log"); c.linux && freed < 10_000_000 {
		t.Errorf("12.5 MB were deleted, and the disk's file has lost %d bytes", freed)
	}
	reread := "echo thawed >/new; sync; echo 3 >/proc/sys/vm/drop_caches;" + c.onLinux("cat /small/*9 | md5sum;") + "md5sum /kept"
	expect(t, vm, reread, want)
	expect(t, vm, c.onLinux(`for i in $(seq $(($(wc -c </log) / 500000))); do cat /kept; done | cmp - /log`), "")
	expect(t, c.host.Restore(t, frozen), reread, want)

	check(t, vm.Halt(t.Context()))
	if err := vm.Trim(t.Context()); !errors.Is(err, microvm.ErrHalted) {
		t.Errorf("the trim of a halted guest gave %v", err)
	}
}

// sizeOf is zero for a stand-in.
func (c conformance) sizeOf(t *testing.T, vm *microvm.VM, path string) int64 {
	size, _ := strconv.ParseInt(vmmtest.Shell(t, vm, c.onLinux("wc -c <"+path)), 10, 64)
	return size
}

func (c conformance) reclaim(t *testing.T) {
	vm := c.host.Restore(t, c.template)
	if vm.Platform.VMM != firecracker.Name {
		check(t, vm.Reclaim(t.Context()))
		t.Skip("only Firecracker gives memory back; `make test-lab` runs this")
	}
	vmmtest.Shell(t, vm, "echo kept >/dev/shm/f; dd if=/dev/zero of=/cached bs=1M count=64 conv=fsync")
	before := vm.Usage().Private
	check(t, vm.Reclaim(t.Context()))
	eventually(t, "half of the cache to come back", func() bool { return vm.Usage().Private < before-32<<20 })
	expect(t, vm, "cat /dev/shm/f; wc -c </cached", fmt.Sprint("kept\n", 64<<20))
}

// holes frees memory that is dirty, and memory that is as it was in the snapshot.
func (c conformance) holes(t *testing.T) {
	if c.template.Platform.VMM != firecracker.Name {
		t.Skip("only Firecracker gives memory back; `make test-lab` runs this")
	}
	const size = 32 << 20
	data := func(s *snapshot.Snapshot) int64 { return sparse.Allocated(filepath.Join(s.Dir, vmm.MemoryFile)) }
	dirty := c.host.Restore(t, c.template)
	want := vmmtest.Shell(t, dirty, fmt.Sprint("head -c 999999 /dev/urandom >/dev/shm/kept; dd if=/dev/zero of=/dev/shm/freed count=1 bs=", size, " 2>/dev/null; md5sum /dev/shm/kept"))
	full := c.host.Capture(t, dirty)
	var working int64
	for _, run := range full.WorkingSet {
		working += int64(run[1]) << 16
	}
	if working < size {
		t.Errorf("a guest that has touched %d bytes has a working set of %d", size, working)
	}
	for _, vm := range []*microvm.VM{dirty, c.host.Restore(t, full)} {
		vmmtest.Shell(t, vm, "rm /dev/shm/freed")
		var freed *snapshot.Snapshot
		eventually(t, "half of it to become holes", func() bool {
			time.Sleep(2 * time.Second) // which is how often a guest reports
			freed = c.host.Capture(t, vm)
			return data(freed) < data(full)-size/2
		})
		expect(t, c.host.Restore(t, freed), "md5sum /dev/shm/kept", want)
	}
}

func (c conformance) allowance(t *testing.T) {
	if c.host.Slots.Cgroup == "" {
		t.Skip("it needs real guests and cgroup v2; `make test-lab` runs this")
	}
	host := c.newHost(t)
	vm := start(t, host, c.template)
	want := func(when, file string, value int64) {
		t.Helper()
		content, err := os.ReadFile(filepath.Join(string(vm.Slot.Cgroup), file))
		if check(t, err); !strings.HasSuffix(" "+string(content), fmt.Sprintln("", value)) {
			t.Errorf("%s, %s is %q, want %d", when, file, content, value)
		}
	}
	allowance := vmm.Allowance(c.template.Shape.Memory, host.Driver.Overhead())
	want("at the start", "io.weight", 1000)
	check(t, vm.Slot.Saving(func() error { want("in a capture", "memory.max", 2*allowance); return nil }))
	want("after a capture", "memory.max", allowance)

	check(t, vm.Slot.Cgroup.Set("memory.max", c.template.Shape.Memory+host.Driver.Overhead())) // as release 1 left it
	c.adopt(t, host, vm)
	want("after an adoption", "memory.max", allowance)
}
