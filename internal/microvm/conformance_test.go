package microvm_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/internal/vmm/firecracker"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
)

// TestConformance is what every VMM must do. It runs on the one that this
// machine offers: QEMU, or Firecracker with KVM or in the lab.
func TestConformance(t *testing.T) {
	host := vmmtest.NewHost(t)
	conform(t, conformance{host: host, newHost: vmmtest.NewHost, linux: true}, host.Boot(t, vmmtest.Shape, vmmtest.Busybox(t)))
}

// TestTheStandIn holds the simulation's VMM to all of that which needs no kernel.
func TestTheStandIn(t *testing.T) {
	host := vmmtest.NewStandIn(t)
	conform(t, conformance{host: host, newHost: vmmtest.NewStandIn}, host.Run(t, microvm.Spec{Shape: vmmtest.Shape, Dir: host.StandInDisks(t)}))
}

func conform(t *testing.T, suite conformance, booted *microvm.VM) {
	host := suite.host
	t.Logf("platform: %+v", host.Driver.Platform())
	// /dev/shm is memory and /disk is the private disk.
	vmmtest.Shell(t, booted, "echo memory >/dev/shm/f; echo disk >/disk;"+suite.onLinux("sleep 9999 & echo $! >/pid"))
	template := host.Capture(t, booted)

	suite.template = template
	t.Run("the source goes on without changing its snapshot", func(t *testing.T) {
		vmmtest.Shell(t, booted, "echo later >/dev/shm/f; echo later >/disk; sync")
		expect(t, host.Restore(t, template), "cat /dev/shm/f /disk;"+suite.onLinux("kill -0 $(cat /pid)"), "memory\ndisk")
	})
	t.Run("clones are apart", suite.clonesAreApart)
	t.Run("captures of clones", suite.generations)
	t.Run("what a start touches is recorded and passed on", suite.first)
	t.Run("guests start before their files are there", suite.paged)
	t.Run("a failed capture spoils nothing", suite.failedCapture)
	t.Run("a disk snapshot boots", suite.diskOnly)
	t.Run("a new host adopts a running guest", suite.adoption)
	t.Run("death is noticed", suite.death)
	t.Run("a hang is noticed", suite.hang)
	t.Run("a trim frees what was deleted", suite.trim)
	t.Run("the page cache is reclaimed", suite.reclaim)
	t.Run("freed memory becomes holes", suite.holes)
	t.Run("a halted restore waits to be somebody", suite.haltedRestore)
	t.Run("a new disk limit holds", suite.diskLimit)
	t.Run("the clock follows the host's", suite.clock)
	t.Run("a guest grows and shrinks", suite.resize)
	t.Run("bays take volumes", suite.bays)
	t.Run("one guest shares a volume with others", suite.share)
	t.Run("the allowance", suite.allowance)
	t.Run("a full disk loses no write unnoticed", suite.fullDisk)
	t.Run("a failed disk is noticed", suite.failedDisk)
	t.Run("bad starts leave nothing", suite.badStarts)
	t.Run("another platform is refused", suite.otherPlatform)
	t.Run("confinement", suite.confinement)
}

type conformance struct {
	host     *vmmtest.Host
	newHost  func(testing.TB) *vmmtest.Host
	template *snapshot.Snapshot
	linux    bool // the guest is no stand-in
}

// onLinux returns the part of a script, or of its output, that only a real guest has.
func (c conformance) onLinux(text string) string {
	if !c.linux {
		return ""
	}
	return text
}

func expect(t *testing.T, vm *microvm.VM, script, want string) {
	t.Helper()
	if got := vmmtest.Shell(t, vm, script); got != want {
		t.Errorf("%s printed %q, want %q", script, got, want)
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (c conformance) clonesAreApart(t *testing.T) {
	a, b := c.host.Restore(t, c.template), c.host.Restore(t, c.template)
	const unique = "head -c16 /dev/urandom >/dev/shm/r; md5sum /dev/shm/r; hostname; cat /proc/sys/kernel/random/boot_id"
	other := strings.Split(vmmtest.Shell(t, b, unique), "\n")
	for i, line := range strings.Split(vmmtest.Shell(t, a, unique), "\n") {
		if line == other[i] {
			t.Errorf("both clones printed %q", line)
		}
	}
	vmmtest.Shell(t, a, "echo a >/dev/shm/f; echo a >/disk; sync")
	expect(t, b, "echo 3 >/proc/sys/vm/drop_caches; cat /dev/shm/f /disk", "memory\ndisk")
	expect(t, a, "cat /dev/shm/f /disk;"+c.onLinux("ls /sys/class/net"), "a\na"+c.onLinux("\neth0\nlo"))
}

// generations changes memory before each capture, of a guest that was restored
// and of one that has been captured before.
func (c conformance) generations(t *testing.T) {
	s, sums := c.template, "md5sum"
	for generation := range 2 {
		vm := c.host.Restore(t, s)
		for round := range 2 {
			file := fmt.Sprintf("/g%d%d", generation, round)
			vmmtest.Shell(t, vm, fmt.Sprintf("head -c1000000 /dev/urandom >%s; cat %[1]s >/dev/shm%[1]s", file))
			sums += " " + file + " /dev/shm" + file
			s = c.host.Capture(t, vm)
		}
		want := vmmtest.Shell(t, vm, sums)
		check(t, vm.Stop())
		expect(t, c.host.Restore(t, s), "echo 3 >/proc/sys/vm/drop_caches;"+sums, want)
	}
}

func (c conformance) haltedRestore(t *testing.T) {
	dir := c.host.NewDir(t)
	check(t, snapshot.CopyDisks(dir, c.template.Dir))
	vm, err := c.host.Start(t.Context(), microvm.Spec{Shape: c.template.Shape, Dir: dir, Snapshot: c.template, Halted: true})
	check(t, err)
	defer func() { check(t, vm.Stop()) }()
	silence, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	if response, err := vm.Request(silence, http.MethodGet, protocol.HealthRoute, nil, nil); err == nil && response.Body.Close() == nil && c.linux {
		t.Error("the guest runs")
	}
	check(t, vm.Assume(t.Context(), microvm.Identity{}.Renamed("late")))
	expect(t, vm, "hostname; cat /dev/shm/f", "late\nmemory")
}

func (c conformance) failedCapture(t *testing.T) {
	vm := c.host.Restore(t, c.template)
	want := vmmtest.Shell(t, vm, "head -c2000000 /dev/urandom >/dev/shm/r; md5sum /dev/shm/r")
	// Each obstacle fails the capture at another step, some after the VMM has
	// cleared its record of dirty pages.
	for _, obstacle := range []string{vmm.StateFile, vmm.MemoryFile, vmm.DiskFile} {
		dir := c.host.NewDir(t)
		check(t, os.Mkdir(filepath.Join(dir, obstacle), 0o700))
		if _, err := vm.Capture(t.Context(), dir, microvm.CaptureOptions{}); err == nil {
			t.Fatalf("a capture succeeded with a folder in the place of %s", obstacle)
		}
		check(t, vm.Resume(t.Context()))
		check(t, os.RemoveAll(dir))
	}
	expect(t, c.host.Restore(t, c.host.Capture(t, vm)), "md5sum /dev/shm/r", want)
}

func (c conformance) diskOnly(t *testing.T) {
	vm := c.host.Restore(t, c.template)
	vmmtest.Shell(t, vm, "echo unsynced >/late")
	seal, err := vm.Capture(t.Context(), c.host.NewDir(t), microvm.CaptureOptions{DiskOnly: true})
	check(t, err)
	s, err := seal()
	check(t, err)
	if s.HasMemory() {
		t.Error("a snapshot of the disk has memory")
	}
	dir := c.host.NewDir(t)
	check(t, snapshot.CopyDisks(dir, s.Dir))
	expect(t, c.host.Run(t, microvm.Spec{Shape: s.Shape, Dir: dir}), "cat /late /disk; ls /dev/shm", "unsynced\ndisk")
}

func (c conformance) adoption(t *testing.T) {
	// A host of its own, so that the other guests are not leftovers too.
	first := c.newHost(t)
	dir, identity := first.NewDir(t), microvm.Identity{}.Renamed("adopted")
	check(t, snapshot.CopyDisks(dir, c.template.Dir))
	vm, err := first.Start(t.Context(), microvm.Spec{Shape: c.template.Shape, Dir: dir, Snapshot: c.template, Identity: identity})
	check(t, err)
	// With nobody reading it, a flood on the console must not stall the guest.
	lines := 16000
	if vm.Platform.VMM == firecracker.Name {
		lines = 2000 // each character takes the lab milliseconds, so the pipe is made small instead
		pipe, err := os.OpenFile(filepath.Join(vm.Slot.Dir, "output"), os.O_RDWR, 0)
		check(t, err)
		_, err = unix.FcntlInt(pipe.Fd(), unix.F_SETPIPE_SZ, 4096)
		check(t, errors.Join(err, pipe.Close()))
	}
	vmmtest.Shell(t, vm, c.onLinux(fmt.Sprintf("(until [ -e /go ]; do sleep 0.1; done; seq %d >/dev/console; touch /flooded) >/dev/null 2>&1 &", lines)))
	vmmtest.Shell(t, vm, "echo >/go")
	_, captureErr := vm.Capture(t.Context(), first.NewDir(t), microvm.CaptureOptions{})
	vm.Slot.Abandon() // frozen, as by a node that died in mid-capture

	second, err := first.Open(first.Config)
	check(t, err)
	slots, err := second.Slots.Leftovers()
	check(t, err)
	if len(slots) != 1 || slots[0].Process == nil || slots[0].MachineDir() != dir {
		t.Fatalf("found the slots %+v, want the one of %s", slots, dir)
	}
	defer func() { check(t, slots[0].Release()) }()
	check(t, captureErr)
	adopted, err := second.Adopt(t.Context(), slots[0], vm.Platform, c.template.Shape, identity)
	check(t, err)
	check(t, adopted.Resume(t.Context()))
	expect(t, adopted, c.onLinux("until [ -e /flooded ]; do sleep 0.1; done;")+"hostname; echo adopted >/since", "adopted")
	if size := len(adopted.Slot.Process.Console.String()); size == 0 && c.linux || size > 64<<10 {
		t.Errorf("the console holds %d bytes, want some and at most 64 KiB", size)
	}
	expect(t, c.host.Restore(t, first.Capture(t, adopted)), "cat /since"+c.onLinux(" /flooded"), "adopted")
}

func (c conformance) death(t *testing.T) {
	vm := c.host.Restore(t, c.template)
	if c.linux {
		vmmtest.Shell(t, vm, "(sleep 1; echo last words >/dev/console; sleep 1; reboot -f) >/dev/null 2>&1 &")
	} else {
		vmmtest.Shell(t, vm, "echo last words >/dev/console; reboot")
	}
	select {
	case <-vm.Slot.Process.Done():
	case <-time.After(2 * time.Minute):
		t.Fatal("the VMM outlived its guest")
	}
	if err := vm.Slot.Process.Err(); !strings.Contains(err.Error(), "guest stopped") || !strings.Contains(err.Error(), "last words") {
		t.Errorf("the account of the death is %q", err)
	}
}

func (c conformance) badStarts(t *testing.T) {
	if !c.linux {
		t.Skip("the stand-in reads no kernel and no image")
	}
	host := vmmtest.NewHost(t)
	elf, err := os.ReadFile(filepath.Join(c.template.Dir, vmm.KernelFile))
	check(t, err)
	// The headers are whole and most of the code is an endless loop.
	hangs := append([]byte{}, elf...)
	for i := 2<<20 + 4096; i < 10<<20; i += 2 {
		hangs[i], hangs[i+1] = 0xeb, 0xfe
	}
	for _, test := range []struct {
		name, file string
		content    []byte
		timeout    time.Duration
		want       string
	}{
		{"not a kernel", vmm.KernelFile, []byte("text"), 0, "kernel"},
		{"a kernel that hangs", vmm.KernelFile, hangs, 3 * time.Second, "guest"},
		{"not a file system", vmm.BaseFile, make([]byte, 1<<20), 0, "the guest agent gave up"},
	} {
		t.Run(test.name, func(t *testing.T) {
			dir := host.NewDir(t)
			check(t, snapshot.CopyDisks(dir, c.template.Dir))
			check(t, os.Remove(filepath.Join(dir, test.file)))
			check(t, os.WriteFile(filepath.Join(dir, test.file), test.content, 0o644))
			vm, err := host.Start(t.Context(), microvm.Spec{Shape: c.template.Shape, Dir: dir, Timeout: test.timeout})
			if err == nil {
				t.Fatalf("the guest started (stop: %v)", vm.Stop())
			}
			if !strings.Contains(strings.ToLower(err.Error()), test.want) {
				t.Errorf("the error does not say %q: %v", test.want, err)
			}
			if left, _ := filepath.Glob(filepath.Join(host.Dir, "slots", "*", "*")); len(left) > 0 {
				t.Errorf("%v are left", left)
			}
		})
	}
}

func (c conformance) otherPlatform(t *testing.T) {
	host, foreign := c.host, *c.template
	foreign.Platform.CPU = "another"
	_, err := host.Start(t.Context(), microvm.Spec{Shape: foreign.Shape, Dir: host.NewDir(t), Snapshot: &foreign})
	if mismatch, ok := errors.AsType[microvm.MismatchError](err); !ok || !strings.Contains(string(mismatch), `CPU "another"`) {
		t.Errorf("a snapshot of another CPU gave %v", err)
	}
}

func (c conformance) confinement(t *testing.T) {
	if c.host.Driver.Platform().VMM != firecracker.Name {
		t.Skip("only Firecracker is jailed; `make test-lab` runs this")
	}
	a, b := c.host.Restore(t, c.template), c.host.Restore(t, c.template)
	proc := "/proc/" + strconv.Itoa(a.Slot.Process.PID())
	read := func(path string) string {
		content, err := os.ReadFile(path)
		check(t, err)
		return string(content)
	}
	if a.Slot.UID == 0 || a.Slot.UID == b.Slot.UID {
		t.Errorf("the two VMMs have the user ids %d and %d", a.Slot.UID, b.Slot.UID)
	}
	for file, want := range map[string][]string{
		proc + "/status":  {fmt.Sprintf("Uid:\t%d\t%[1]d\t%[1]d\t%[1]d", a.Slot.UID), "CapEff:\t0000000000000000"},
		proc + "/cgroup":  {"/" + filepath.Base(string(a.Slot.Cgroup)) + "\n"},
		proc + "/net/dev": {"control0", "workload0"},
		filepath.Join(string(a.Slot.Cgroup), "memory.max"): {strconv.FormatInt(vmm.Allowance(c.template.Shape.Memory, c.host.Driver.Overhead()), 10)},
		filepath.Join(string(a.Slot.Cgroup), "cpu.max"):    {"200000 100000"},
	} {
		for _, text := range want {
			if content := read(file); !strings.Contains(content, text) {
				t.Errorf("%s lacks %q:\n%s", file, text, content)
			}
		}
	}
	if _, err := os.Stat(proc + "/root/etc"); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the VMM sees the host's /etc (%v)", err)
	}
	timer := func(pid int) bool {
		return strings.HasPrefix(read(fmt.Sprintf("/proc/%d/comm", pid)), "kvm-pit/")
	}
	for start := time.Now(); !slices.ContainsFunc(a.Slot.Cgroup.Processes(), timer); time.Sleep(100 * time.Millisecond) {
		if time.Since(start) > time.Minute {
			t.Fatal("the guest's timer thread is outside its cgroup")
		}
	}
	check(t, a.Stop())
}
