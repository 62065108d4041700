package hostbench

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
)

const (
	// clients is how many call at once, where many do.
	clients = 32
	// rest lets the kernel finish one sample's work before the next begins.
	rest = 20 * time.Millisecond
)

func setting(t testing.TB, name, usual string) int {
	return must(strconv.Atoi(cmp.Or(os.Getenv(name), usual)))(t)
}

// timeCreate takes a sample on a settled node.
func (s *subject) timeCreate(t testing.TB, took samples, name string, pool bool) {
	s.settle(t, rest)
	var sandbox *api.Sandbox
	took.time(name, func() { sandbox = s.create(t, pool) })
	if pool != (sandbox.StartedFrom == api.StartedFromPool) {
		t.Fatalf("%s started from a %s", name, sandbox.StartedFrom)
	}
	took.addPhases(name, sandbox.Phases)
	s.delete(t, sandbox.ID)
}

// BenchmarkCreate times a create against the least that it could be: one authenticated call, and one
// durable commit.
func BenchmarkCreate(b *testing.B) {
	h, took := newHost(b), samples{}
	subjects, db := h.subjects(b), h.openDB(b)
	now := subjects[0]
	known := now.create(b, false)
	steps := []func(){func() {
		now.settle(b, rest)
		took.time("floor", func() {
			must(now.GetSandbox(background, known.ID))(b)
			check(b, db.Update(putRecord(known.ID)))
		})
	}}
	for _, s := range subjects {
		steps = append(steps,
			func() { s.timeCreate(b, took, s.name+": spare", false) },
			func() { s.timeCreate(b, took, s.name+": pool", true) })
	}
	takeTurns(100, steps...)
	took.print()
	report(b, map[string]float64{"spare/floor": took.median("now: spare") / took.median("floor"), "pool/floor": took.median("now: pool") / took.median("floor")})
}

// BenchmarkDroppedSYN times a create whose guest loses the first packet, against one that does not.
func BenchmarkDroppedSYN(b *testing.B) {
	took := samples{}
	var steps []func()
	for _, s := range newHost(b).subjects(b) {
		steps = append(steps, func() { s.timeCreate(b, took, s.name+": heard", false) }, func() {
			defer s.dropSYNs(b)()
			s.timeCreate(b, took, s.name+": dropped", false)
		})
	}
	takeTurns(9, steps...)
	took.print()
	report(b, map[string]float64{"ms-more": took.median("now: dropped") - took.median("now: heard")})
}

// dropSYNs has each guest that starts from now on lose its first SYN.
func (s *subject) dropSYNs(t testing.TB) (stop func()) {
	marker := must(filepath.Glob(filepath.Join(s.dataDir, "vmm", "*", "firecracker")))(t)[0] + ".drop-syn"
	check(t, os.WriteFile(marker, nil, 0o600))
	return func() { check(t, os.Remove(marker)) }
}

// BenchmarkRate has many clients create and delete sandboxes, for KILN_BENCH_SECONDS.
func BenchmarkRate(b *testing.B) {
	h, span := newHost(b), time.Duration(setting(b, "KILN_BENCH_SECONDS", "60"))*time.Second
	subjects, db := h.subjects(b), h.openDB(b)
	fmt.Printf("\n%-8s %9s   CPU in ms for each, of: %5s %5s %9s\n", "", "a second", "host", "node", "stand-in")
	sustain := func(name string, pid int, newCycle func() func() error) (rate float64) {
		cycles := make([]func() error, clients)
		for i := range cycles {
			cycles[i] = newCycle()
		}
		var done atomic.Int64
		var running errgroup.Group
		start, before := time.Now(), readCPU(b, pid)
		for _, cycle := range cycles {
			running.Go(func() (err error) {
				for ; err == nil && time.Since(start) < span; done.Add(1) {
					err = cycle()
				}
				return err
			})
		}
		check(b, running.Wait())
		rate = float64(done.Load()) / time.Since(start).Seconds()
		awaitQuiet(b)
		after, each := readCPU(b, pid), 1000/float64(done.Load())
		fmt.Printf("%-8s %9.0f %31.2f %5.2f %9.2f\n", name, rate, (after.host-before.host)*each, (after.process-before.process)*each, (after.children-before.children)*each)
		return rate
	}
	awaitQuiet(b)
	profiles := map[string]string{}
	rates := map[string]float64{"bare": sustain("bare", os.Getpid(), func() func() error { return h.bareCycle(b, db) })}
	for _, s := range subjects {
		s.settle(b, rest)
		awaitQuiet(b)
		profile := s.profile(b, span)
		rates[s.name] = sustain(s.name, s.pid, func() func() error { return s.cycle })
		profiles[s.name] = profile()
	}
	fmt.Println("\nms for which each holds the lock of")
	times := serialTimes(b, profiles["now"], rates["now"]*span.Seconds())
	for _, lock := range slices.Sorted(maps.Keys(times)) {
		fmt.Printf("%-22s %.2f\n", lock, times[lock])
	}
	metrics := map[string]float64{"now/bare": rates["now"] / rates["bare"]}
	if rates["before"] > 0 {
		metrics["now/before"] = rates["now"] / rates["before"]
	}
	report(b, metrics)
}

func (s *subject) cycle() error {
	sandbox, err := s.CreateSandbox(background, api.CreateRequest{})
	if err != nil {
		return err
	}
	return s.DeleteSandbox(background, sandbox.ID)
}

// BenchmarkCrowd compares a node that runs KILN_BENCH_CROWD sandboxes with the same node running 30,
// before and after.
func BenchmarkCrowd(b *testing.B) {
	const few = 30
	s, took, many := newHost(b).subject(b), samples{}, setting(b, "KILN_BENCH_CROWD", "3000")
	measure := func(count int, name string, rounds int) {
		ids := make([]string, count)
		for i := range ids {
			ids[i] = s.create(b, true).ID
			s.exec(b, ids[i]) // a first command takes longer
		}
		awaitQuiet(b)
		if count == many {
			defer s.profile(b, 10*time.Second)()
		}
		takeTurns(rounds, func() { s.timeCreate(b, took, "create: "+name, false) }, func() {
			s.settle(b, rest/4)
			id := ids[rand.N(count)]
			s.exec(b, id) // since one that has been idle has no connection
			time.Sleep(rest / 4)
			took.time("exec: "+name, func() { s.exec(b, id) })
		}, func() {
			s.settle(b, rest/4)
			took.time("list: "+name, func() { must(s.ListSandboxes(background, api.ListOptions{Limit: few}))(b) })
		})
		s.clear(b)
	}
	measure(few, "few", 150)
	measure(many, "many", 300)
	measure(few, "few", 150)
	took.print()
	metrics := map[string]float64{}
	for _, name := range []string{"create", "exec", "list"} {
		for _, p := range []int{50, 99} {
			metrics[fmt.Sprint(name, "-p", p)] = took.percentile(name+": many", p) / took.percentile(name+": few", p)
		}
	}
	report(b, metrics)
}

// BenchmarkPause times the pause of a sandbox that has run one command, and its resume.
func BenchmarkPause(b *testing.B) {
	h := newHost(b)
	h.compareWithBefore(b, "pause", 40, func(s *subject, took samples) {
		took["the stand-in alone"] = append(took["the stand-in alone"], h.barePause(b, s))
		id := s.create(b, false).ID
		s.exec(b, id)
		s.settle(b, 3*rest)
		took.time(s.name+": pause", func() { took.addPhases(s.name+": pause", must(s.Pause(background, id, api.PauseRequest{}))(b).Phases) })
		took.time(s.name+": resume", func() { must(s.Resume(background, id, api.ResumeRequest{}))(b) })
		s.delete(b, id)
	})
}

// BenchmarkFork times a fork of 100.
func BenchmarkFork(b *testing.B) {
	newHost(b).compareWithBefore(b, "fork", 7, func(s *subject, took samples) {
		id := s.create(b, false).ID
		s.exec(b, id)
		s.settle(b, 0)
		awaitQuiet(b)
		took.time(s.name+": fork", func() { must(s.Fork(background, id, api.ForkRequest{Count: 100}))(b) })
		s.clear(b)
	})
}

func (h host) compareWithBefore(b *testing.B, name string, rounds int, sample func(*subject, samples)) {
	took := samples{}
	var steps []func()
	for _, s := range h.subjects(b) {
		steps = append(steps, func() { sample(s, took) })
	}
	takeTurns(rounds, steps...)
	took.print()
	metrics := map[string]float64{"ms": took.median("now: " + name)}
	if len(steps) > 1 {
		metrics["now/before"] = metrics["ms"] / took.median("before: "+name)
	}
	report(b, metrics)
}
