package e2e

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
)

// compare runs two things in turn, and reports the median of each and their ratio.
func compare(b *testing.B, names [2]string, measure func(which int) time.Duration) {
	compareMany(b, 1, names, measure)
}

// compareMany is compare with several turns in each round, for what is quick and noisy.
func compareMany(b *testing.B, turns int, names [2]string, measure func(which int) time.Duration) {
	var times [2][]time.Duration
	for b.Loop() {
		for turn := range 2 * turns {
			times[turn%2] = append(times[turn%2], measure(turn%2))
		}
	}
	var medians [2]float64
	for which, all := range times {
		slices.Sort(all)
		medians[which] = all[len(all)/2].Seconds() * 1000
		b.ReportMetric(medians[which], names[which]+"-ms")
	}
	b.ReportMetric(medians[1]/medians[0], names[1]+"/"+names[0])
	b.ReportMetric(0, "ns/op")
}

// BenchmarkFirstCommand times a create and a first command in base, through the API:
// restored from the snapshot, and booted from the same template's disk.
func BenchmarkFirstCommand(b *testing.B) {
	n := withBase(b)
	compare(b, [2]string{"restore", "boot"}, func(which int) time.Duration {
		start := time.Now()
		sandbox := n.create(b, api.CreateRequest{Template: "base", Boot: which == 1})
		sandbox.expect("echo ready", "ready")
		defer sandbox.delete()
		return time.Since(start)
	})
}

// BenchmarkPause times the pause of a small and of a large sandbox, each with the same
// 32 MiB dirtied.
func BenchmarkPause(b *testing.B) {
	n := shared(b)
	names := [2]string{"256mib", "2gib"}
	for which, size := range []int64{256 << 20, 2 << 30} {
		must(n.bake(b, api.BuildRequest{Name: names[which], Size: api.Size{MemoryBytes: size}}, vmmtest.Busybox(b)))(b)
	}
	compare(b, names, func(which int) time.Duration {
		sandbox := n.create(b, api.CreateRequest{Template: names[which]})
		sandbox.sh(fmt.Sprint("yes | head -c ", 32<<20, " >/dev/shm/dirty"))
		start := time.Now()
		sandbox.pause(api.PauseRequest{})
		defer sandbox.delete()
		return time.Since(start)
	})
}

// BenchmarkDeathNotice times how long after a VMM is killed its sandbox reads as failed,
// beside a plain read of a sandbox.
func BenchmarkDeathNotice(b *testing.B) {
	n := startNode(b, "")
	compare(b, [2]string{"get", "notice"}, func(which int) time.Duration {
		sandbox := n.create(b, api.CreateRequest{})
		defer sandbox.delete()
		start := time.Now()
		if which == 1 {
			n.killVMs()
			sandbox.await(api.StateFailed)
		}
		sandbox.get()
		return time.Since(start)
	})
}
