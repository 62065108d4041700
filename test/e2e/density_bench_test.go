package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/kernel"
	"github.com/kilnvm/kiln/test/baseline"
)

// counter reads a number from one of the kernel's tables of names and values.
func counter(t testing.TB, path, name string) float64 {
	t.Helper()
	match := regexp.MustCompile(`(?m)^` + name + `:?\s+(\d+)`).FindSubmatch(must(os.ReadFile(path))(t))
	if match == nil {
		t.Fatalf("%s has no %s", path, name)
	}
	return must(strconv.ParseFloat(string(match[1]), 64))(t)
}

// BenchmarkMemoryReturn reports how much of a freed 256 MiB is back on the host 30 s later.
func BenchmarkMemoryReturn(b *testing.B) {
	needFirecracker(b, "QEMU's guests have no balloon")
	n, _ := baseNode(b, withoutPool)
	sandbox := n.create(b, api.CreateRequest{Template: api.DefaultTemplate})
	sandbox.sh("python3 -c pass")
	held := func() float64 { return counter(b, fmt.Sprintf("/proc/%d/status", n.vmPIDs()[0]), "RssAnon") }
	before := held()
	process := sandbox.start(api.ExecRequest{Stdin: true, Command: []string{"python3", "-uc", "held = b'x' * (256 << 20); print('full'); input()"}})
	for event, err := range n.Output(b.Context(), sandbox.ID, process.ID, 0, true) {
		if check(b, err); event.Type == api.EventStdout {
			break
		}
	}
	full := held()
	check(b, n.Input(b.Context(), sandbox.ID, process.ID, strings.NewReader("\n"), true))
	time.Sleep(30 * time.Second)
	after := held()
	for b.Loop() {
	}
	b.ReportMetric((full-before)/1024, "taken-MiB")
	b.ReportMetric((full-after)/(full-before), "returned")
	b.ReportMetric(0, "ns/op")
}

// BenchmarkIdle reports how often the timer wakes a guest that has nothing to do.
func BenchmarkIdle(b *testing.B) {
	const seconds = 30
	n, _ := baseNode(b, fewSpares)
	sandbox := n.create(b, api.CreateRequest{Template: api.DefaultTemplate})
	var before, after float64
	must(fmt.Sscan(sandbox.sh(fmt.Sprintf(`for wait in 10 %d; do sleep $wait; awk '/LOC/ { print $2 }' /proc/interrupts; done`, seconds)), &before, &after))(b)
	for b.Loop() {
	}
	b.ReportMetric((after-before)/seconds, "wakes/s")
	b.ReportMetric(0, "ns/op")
}

// BenchmarkManyPaused compares a node with 10,000 paused sandboxes with one that has
// 100. The one that is not being timed is stopped, so that only its own chores slow each.
func BenchmarkManyPaused(b *testing.B) {
	var nodes [2]*testNode
	for which, count := range []int{100, 10_000} {
		n := newNode(b, "")
		n.start(b)
		n.bakeBusybox(b)
		model := must(n.CreateSandbox(b.Context(), api.CreateRequest{Template: busybox}))(b)
		must(n.Pause(b.Context(), model.ID, api.PauseRequest{Wait: api.DurabilityStored}))(b)
		n.stop(syscall.SIGTERM)
		check(b, baseline.Multiply(filepath.Join(n.dataDir, "kiln.db"), model.ID, count))
		n.start(b)
		defer n.stop(syscall.SIGKILL) // or its clean-up would delete them one by one
		nodes[which] = n
	}
	on := func(measure func(*testing.B, *testNode) time.Duration) func(*testing.B) {
		return func(b *testing.B) {
			compareMany(b, 3, [2]string{"100", "10000"}, func(which int) time.Duration {
				defer nodes[1-which].freeze(b)()
				nodes[which].awaitSpares(b)
				time.Sleep(300 * time.Millisecond) // for the timers that came due while it was stopped
				return measure(b, nodes[which])
			})
		}
	}
	b.Run("create", on(func(b *testing.B, n *testNode) time.Duration {
		var sandbox box
		defer func() { sandbox.delete() }()
		return timed(func() { sandbox = n.create(b, api.CreateRequest{}) })
	}))
	b.Run("list", on(func(b *testing.B, n *testNode) time.Duration {
		return timed(func() {
			equal(b, "the page's length", len(must(n.ListSandboxes(b.Context(), api.ListOptions{}))(b).Sandboxes), 100)
		})
	}))
}

// BenchmarkKernels compares the tuned kernel with the stock one: the time to boot, and
// the data in a snapshot's memory.
func BenchmarkKernels(b *testing.B) {
	host, tuned := vmmtest.NewHost(b), kernel.Tuned(kernel.Options{})
	if tuned == nil {
		b.Skip("there is no tuned kernel; `kiln kernel build` makes it")
	}
	var disks [2]string
	for which, k := range []*kernel.Kernel{must(kernel.Stock(b.Context(), kernel.Options{}))(b), tuned} {
		disks[which] = host.DisksWith(b, vmmtest.Busybox(b), k)
	}
	var sizes [2]int64
	compare(b, [2]string{"stock", "tuned"}, func(which int) time.Duration {
		spec := microvm.Spec{Shape: vmm.Shape{CPUs: 1, Memory: 512 << 20}, Dir: host.NewDir(b)}
		check(b, snapshot.CopyDisks(spec.Dir, disks[which]))
		var vm *microvm.VM
		took := timed(func() { vm = host.Run(b, spec) })
		sizes[which] = dataIn(b, filepath.Join(host.Capture(b, vm).Dir, vmm.MemoryFile))
		check(b, vm.Stop())
		return took
	})
	b.ReportMetric(float64(sizes[1])/(1<<20), "tuned-MiB")
	b.ReportMetric(float64(sizes[1])/float64(sizes[0]), "size-ratio")
}

// dataIn counts the bytes of a file that are not in holes.
func dataIn(t testing.TB, path string) (total int64) {
	f := must(os.Open(path))(t)
	defer f.Close()
	for offset := int64(0); ; {
		start, end, err := sparse.NextData(f, offset)
		if check(t, err); start == end {
			return total
		}
		total, offset = total+end-start, end
	}
}

// BenchmarkPrefetch restores base and runs a command with the memory file out of the
// page cache, with and without its working set.
func BenchmarkPrefetch(b *testing.B) {
	n, with := baseNode(b, withoutPool)
	n.stop(syscall.SIGTERM)
	host, without := vmmtest.NewHost(b), *with
	without.WorkingSet = nil
	var faults [2]float64
	compare(b, [2]string{"without", "with"}, func(which int) time.Duration {
		check(b, with.DropCache())
		var vm *microvm.VM
		var taken func() float64
		took := timed(func() {
			vm, taken = restoreCold(b, host, []*snapshot.Snapshot{&without, with}[which])
			vmmtest.Shell(b, vm, "echo ready")
		})
		faults[which] += taken()
		check(b, vm.Stop())
		return took
	})
	b.ReportMetric(faults[0]/float64(b.N), "faults-without")
	b.ReportMetric(faults[1]/faults[0], "faults-ratio")
}

// restoreCold restores a snapshot whose cache the caller has dropped. faults counts the major ones since
// the slot was ready, and so not those of starting the VMM, which a spare slot has behind it.
func restoreCold(t testing.TB, host *vmmtest.Host, s *snapshot.Snapshot) (vm *microvm.VM, faults func() float64) {
	var before float64
	spec := microvm.Spec{Shape: s.Shape, Dir: host.NewDir(t), Snapshot: s, Prepare: func(slot *vmm.Slot) error {
		if slot.Process != nil {
			before = majorFaults(t, slot)
		}
		return nil
	}}
	check(t, snapshot.CopyDisks(spec.Dir, s.Dir))
	vm = host.Run(t, spec)
	return vm, func() float64 { return majorFaults(t, vm.Slot) - before }
}

// majorFaults prefers the cgroup's count, which includes those that KVM's own threads take.
func majorFaults(t testing.TB, slot *vmm.Slot) float64 {
	if slot.Cgroup != "" {
		return counter(t, string(slot.Cgroup)+"/memory.stat", "pgmajfault")
	}
	_, stat, _ := strings.Cut(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/stat", slot.Process.PID())))(t)), ") ")
	return must(strconv.ParseFloat(strings.Fields(stat)[9], 64))(t)
}
