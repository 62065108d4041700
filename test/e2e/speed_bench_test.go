package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/bench"
	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/internal/network"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm/firecracker"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/baseline"
)

// asShipped has the default slots, pool and size, and lets a small host admit many.
const asShipped = `
[pool]
[sandbox]
start_timeout = "10m"
[admission]
cpu_overcommit = 100
memory_overcommit = 100
disk_overcommit = 1000
memory_reserve = "256MiB"
disk_reserve = "256MiB"
`

// baseNode starts a node of the benchmark's own, and returns base's snapshot too.
func baseNode(b *testing.B, config string) (*testNode, *snapshot.Snapshot) {
	n := newNode(b, config)
	n.start(b)
	if _, stderr, status := n.kiln(b, "", "template", "base"); status != 0 {
		b.Fatal(stderr)
	}
	return n, must(snapshot.Open(must(filepath.Glob(filepath.Join(n.dataDir, "snapshots", "*")))(b)[0]))(b)
}

func needFirecracker(t testing.TB, why string) {
	if vmmtest.VMM() != firecracker.Name {
		t.Skip("this is for Firecracker: " + why)
	}
}

func baselines(b *testing.B, s *snapshot.Snapshot) []bench.Baseline {
	if vmmtest.VMM() != firecracker.Name {
		host := vmmtest.NewHost(b)
		return []bench.Baseline{baseline.Bare{Slots: host.Slots, Driver: host.Driver}.Floor(s)}
	}
	jails := must(os.MkdirTemp("", "j"))(b)
	b.Cleanup(func() { check(b, os.RemoveAll(jails)) })
	return []bench.Baseline{bareVMM(b).Floor(s), baseline.Stock(s, must(hostinfo.FindFirecracker(""))(b), jails)}
}

// BenchmarkNode prints `kiln bench`'s table, with the baselines taking turns with the
// node, and reports the ratios. KILN_BENCH_SAMPLES and KILN_BENCH_ONLY are its flags.
func BenchmarkNode(b *testing.B) {
	n, s := baseNode(b, asShipped)
	options := bench.Options{Samples: 20, Only: strings.FieldsFunc(os.Getenv("KILN_BENCH_ONLY"), func(r rune) bool { return r == ',' }), Baselines: baselines(b, s)}
	if samples := os.Getenv("KILN_BENCH_SAMPLES"); samples != "" {
		options.Samples = must(strconv.Atoi(samples))(b)
	}
	var report *bench.Report
	for b.Loop() {
		if report == nil { // one run has all the samples
			report = must(bench.Run(b.Context(), n.Client, options))(b)
		}
	}
	fmt.Println()
	check(b, report.Print(os.Stdout))
	check(b, report.Judge(0))

	first, floor := report.Find("first-command"), report.Find("first-command-floor")
	for name, pair := range map[string][2]float64{
		"first/floor":   {first.P50, floor.P50},
		"first/stock":   {first.P50, report.Find("first-command-stock").P50},
		"pool/floor":    {report.Find("first-command-pool").P50, floor.P50},
		"p90/p50":       {first.P90, first.P50},
		"burst50/floor": {report.Find("burst-50").Rate, report.Find("burst-50-floor").Rate},
		"floor-p90/p50": {floor.P90, floor.P50},
		"resumed/first": {report.Find("first-command-resume-at-once").P50, first.P50},
	} {
		if pair[0] > 0 && pair[1] > 0 {
			b.ReportMetric(pair[0]/pair[1], name)
		}
	}
	b.ReportMetric(0, "ns/op")
}

// withoutPool is asShipped for benchmarks that must know each VM.
var withoutPool = strings.Replace(asShipped, "[pool]", "[pool]\nbase_min = 0\nbase_max = 0", 1)

// BenchmarkExec times a command through the node, and straight to the same guest.
func BenchmarkExec(b *testing.B) {
	n, _ := baseNode(b, withoutPool)
	sandbox := n.create(b, api.CreateRequest{Template: api.DefaultTemplate})
	ns := must(network.Of(n.vmPIDs()[0]))(b)
	defer ns.Close()
	n.stop(syscall.SIGTERM)
	token := must(baseline.Token(filepath.Join(n.dataDir, "kiln.db"), sandbox.ID))(b)
	n.start(b)
	n.awaitSpares(b)
	guest := baseline.Connect(ns.DialAgent, token)
	defer guest.Close()
	compareMany(b, 20, [2]string{"straight", "node"}, func(which int) time.Duration {
		time.Sleep(200 * time.Millisecond) // the guest tidies up after each command
		return timed(func() {
			if which == 0 {
				check(b, guest.Run(b.Context()))
			} else {
				sandbox.firstCommand()
			}
		})
	})
}

// BenchmarkForkOf20 times it against its parts: a checkpoint, and 20 creates at once.
func BenchmarkForkOf20(b *testing.B) {
	const count = 20
	n, _ := baseNode(b, withoutPool)
	parent := n.create(b, api.CreateRequest{Template: api.DefaultTemplate})
	compare(b, [2]string{"parts", "fork"}, func(which int) (took time.Duration) {
		parent.expect("echo ready", "ready")
		n.awaitSpares(b)
		made := make([]box, count)
		if which == 1 {
			took = timed(func() { made = parent.fork(count) })
		} else {
			var checkpoint *api.Checkpoint
			took = timed(func() { checkpoint = parent.checkpoint(api.CheckpointRequest{}) })
			check(b, n.DeleteCheckpoint(b.Context(), parent.ID, checkpoint.ID)) // before it is uploaded
			took += timed(func() {
				var creating sync.WaitGroup
				for i := range made {
					creating.Go(func() { made[i] = n.create(b, api.CreateRequest{Template: api.DefaultTemplate}) })
				}
				creating.Wait()
			})
		}
		for _, sandbox := range made {
			sandbox.delete()
		}
		return took
	})
}

// BenchmarkGenerations times the pause of a new sandbox, and of one that has been paused
// and resumed at least 19 times. Each has just written the same 8 MiB.
func BenchmarkGenerations(b *testing.B) {
	n, _ := baseNode(b, withoutPool)
	live := func(sandbox box) time.Duration {
		sandbox.sh("head -c 4M /dev/urandom >/dev/shm/data && cp /dev/shm/data /var/tmp/data")
		n.awaitSpares(b)
		defer sandbox.resume()
		return timed(func() { sandbox.pause(api.PauseRequest{}) })
	}
	old := n.create(b, api.CreateRequest{Template: api.DefaultTemplate})
	for range 19 {
		live(old)
	}
	compare(b, [2]string{"first", "twentieth"}, func(which int) time.Duration {
		if which == 1 {
			return live(old)
		}
		young := n.create(b, api.CreateRequest{Template: api.DefaultTemplate})
		defer young.delete()
		return live(young)
	})
}
