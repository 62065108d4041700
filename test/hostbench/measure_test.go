package hostbench

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/bench"
	"github.com/kilnvm/kiln/internal/phase"
)

// background outlasts a test, so that its clean-up can call the node.
var background = context.Background()

// samples are times by the name of what took them.
type samples map[string][]time.Duration

func (s samples) time(name string, f func()) {
	start := time.Now()
	f()
	s[name] = append(s[name], time.Since(start))
}

func (s samples) addPhases(name, phases string) {
	for _, p := range phase.Parse(phases) {
		s[name+" / "+p.Name] = append(s[name+" / "+p.Name], p.Duration)
	}
}

// percentile is in milliseconds.
func (s samples) percentile(name string, p int) float64 {
	return bench.Percentile(s[name], float64(p)).Seconds() * 1000
}

func (s samples) median(name string) float64 { return s.percentile(name, 50) }

func (s samples) print() {
	fmt.Printf("\n%-28s %9s %9s %9s %7s\n", "ms", "p50", "p90", "p99", "samples")
	for _, name := range slices.Sorted(maps.Keys(s)) {
		fmt.Printf("%-28s %9.2f %9.2f %9.2f %7d\n", name, s.median(name), s.percentile(name, 90), s.percentile(name, 99), len(s[name]))
	}
}

// takeTurns runs each step once a round, in an order that changes.
func takeTurns(rounds int, steps ...func()) {
	order := rand.New(rand.NewPCG(1, 1))
	for range rounds {
		for _, turn := range order.Perm(len(steps)) {
			steps[turn]()
		}
	}
}

func report(b *testing.B, metrics map[string]float64) {
	b.ReportMetric(0, "ns/op")
	for unit, value := range metrics {
		b.ReportMetric(value, unit)
	}
}

// cpuTimes are in seconds, since the host or the process began.
type cpuTimes struct{ host, process, children float64 }

func readCPU(t testing.TB, pid int) cpuTimes {
	ticks := func(file string, fields ...int) (sum float64) {
		words := strings.Fields(string(must(os.ReadFile(file))(t)))
		for _, field := range fields {
			sum += must(strconv.ParseFloat(words[field], 64))(t)
		}
		return sum / 100
	}
	// The numbers are the fields' places, by proc(5).
	stat := fmt.Sprintf("/proc/%d/stat", pid)
	return cpuTimes{ticks("/proc/stat", 1, 2, 3, 6, 7), ticks(stat, 13, 14), ticks(stat, 15, 16)}
}

// awaitQuiet returns once the kernel has finished what the last measure left it.
func awaitQuiet(t testing.TB) {
	const window = 250 * time.Millisecond
	for range time.Minute / window {
		before := readCPU(t, os.Getpid())
		if time.Sleep(window); readCPU(t, os.Getpid()).host-before.host < window.Seconds()/4 {
			return
		}
	}
	t.Log("the host is busy with other work")
}
