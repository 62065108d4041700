package e2e

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/bench"
	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/baseline"
)

// fewSpares is for benchmarks that start one VM at a time, and must know each.
var fewSpares = strings.Replace(withoutPool, "[pool]", "[pool]\nslots = 2", 1)

func (b box) firstCommand() {
	b.t.Helper()
	equal(b.t, "the output", must(b.exec(api.ExecRequest{Command: bench.Command}))(b.t).Stdout, bench.Output)
}

// pauseFolder pauses a sandbox, and opens the snapshot that this has added.
func (n *testNode) pauseFolder(t testing.TB, b box) *snapshot.Snapshot {
	list := func() []string { return must(filepath.Glob(filepath.Join(n.dataDir, "snapshots", "*")))(t) }
	before := list()
	b.pause(api.PauseRequest{})
	return must(snapshot.Open(slices.DeleteFunc(list(), func(dir string) bool { return slices.Contains(before, dir) })[0]))(t)
}

func bareVMM(b *testing.B) baseline.Bare {
	needFirecracker(b, "it is measured against the bare VMM")
	return baseline.Bare{Slots: vmmtest.NewHost(b).Slots, Firecracker: must(hostinfo.FindFirecracker(""))(b).Path, Copied: true}
}

// BenchmarkPauseAndFloor times the pause of a sandbox that has run one command, against the bare VMM's
// diff snapshot and one flush.
func BenchmarkPauseAndFloor(b *testing.B) {
	bare := bareVMM(b)
	n, base := baseNode(b, fewSpares)
	compareMany(b, 2, [2]string{"floor", "node"}, func(which int) time.Duration {
		if n.awaitSpares(b); which == 0 {
			vm := must(bare.Prepare(base))(b)
			defer vm.End()
			check(b, vm.Run(b.Context(), true))
			time.Sleep(time.Second)
			return timed(func() { check(b, vm.Pause(b.Context())) })
		}
		sandbox := n.create(b, api.CreateRequest{Template: api.DefaultTemplate})
		defer sandbox.delete()
		sandbox.firstCommand()
		n.awaitSpares(b)
		time.Sleep(time.Second)
		return timed(func() { b.Log(sandbox.pause(api.PauseRequest{}).Phases) })
	})
}

// BenchmarkLaterResume times a resume with no standby, until a first command has ended, against the
// bare VMM's of the same pause. A restore that is not timed has warmed the cache for both.
func BenchmarkLaterResume(b *testing.B) {
	bare := bareVMM(b)
	n, _ := baseNode(b, strings.Replace(fewSpares, "[pool]", "[pool]\n"+noStandby, 1))
	var sandbox box
	compareMany(b, 2, [2]string{"floor", "node"}, func(which int) (took time.Duration) {
		if which == 1 {
			defer sandbox.delete()
			return timed(func() {
				sandbox.resume()
				sandbox.firstCommand()
			})
		}
		sandbox = n.create(b, api.CreateRequest{Template: api.DefaultTemplate})
		sandbox.firstCommand()
		pause := n.pauseFolder(b, sandbox)
		pause.Prefetch()
		n.awaitSpares(b)
		for range 2 {
			vm := must(bare.Prepare(pause))(b)
			took = timed(func() { check(b, vm.Run(b.Context(), false)) })
			vm.End()
			time.Sleep(time.Second)
		}
		return took
	})
}

// inUse holds 128 MiB, and reads a byte of each page whenever somebody opens /tmp/sweep.
const inUse = `
import os
held = b'x' * (128 << 20)
os.mkfifo('/tmp/sweep')
print('full', flush=True)
while True:
    with open('/tmp/sweep', 'w') as f:
        print(held[::4096].count(b'x'), file=f)
    os.unlink('/tmp/sweep')
    os.mkfifo('/tmp/sweep')
`

// BenchmarkWorkload has a guest with 128 MiB in use. It reports the host's memory for each of 20 idle
// forks, and the major faults of a cold resume that reads it all: with the pause's own working set,
// over those with its template's.
func BenchmarkWorkload(b *testing.B) {
	needFirecracker(b, "QEMU reads all memory back")
	const forks = 20
	n, base := baseNode(b, fewSpares)
	parent := n.create(b, api.CreateRequest{Template: api.DefaultTemplate})
	process := parent.start(api.ExecRequest{Command: []string{"python3", "-c", inUse}})
	for event, err := range n.Output(b.Context(), parent.ID, process.ID, 0, true) {
		if check(b, err); event.Type == api.EventStdout {
			break
		}
	}
	used := func() float64 {
		n.awaitSpares(b)
		time.Sleep(20 * time.Second)
		return float64(must(n.Node(b.Context()))(b).Capacity.Memory.Used) / (1 << 20)
	}
	before, children := used(), parent.fork(forks)
	for _, child := range children {
		child.firstCommand()
	}
	each := (used() - before) / forks
	for _, child := range children {
		child.delete()
	}

	own, host := n.pauseFolder(b, parent), vmmtest.NewHost(b)
	check(b, n.DropCache(b.Context(), parent.ID))
	inherited := *own
	inherited.WorkingSet = base.WorkingSet
	var faults [2]float64
	for which, s := range []*snapshot.Snapshot{&inherited, own} {
		check(b, s.DropCache())
		vm, taken := restoreCold(b, host, s)
		equal(b, "the pages that were read", strings.TrimSpace(vmmtest.Shell(b, vm, "cat /tmp/sweep")), "32768")
		faults[which] = taken()
		check(b, vm.Stop())
	}
	for b.Loop() {
	}
	b.ReportMetric(each, "MiB/fork")
	b.ReportMetric(faults[0], "faults-inherited")
	b.ReportMetric(faults[1]/faults[0], "faults-ratio")
	b.ReportMetric(0, "ns/op")
}
