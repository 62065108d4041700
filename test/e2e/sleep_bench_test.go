package e2e

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/bench"
	"github.com/kilnvm/kiln/internal/retry"
)

var sleepy = api.Lifecycle{SleepAfterSeconds: 1}

// BenchmarkSleeperMemory reports what the whole host cannot reclaim, for each of some sleepers that have 256 MiB
// in use: one that has filled that, and its forks. It also reports what two sleeps of the first write to the disk.
func BenchmarkSleeperMemory(b *testing.B) {
	const sleepers = 16
	n, _ := baseNode(b, fewSpares)
	unreclaimable := func() (kib float64) {
		time.Sleep(15 * time.Second) // for vacant slots to go
		for _, kind := range strings.Fields("AnonPages Shmem SUnreclaim KernelStack PageTables SecPageTables Percpu VmallocUsed") {
			kib += counter(b, "/proc/meminfo", kind)
		}
		return kib
	}
	first := n.create(b, api.CreateRequest{Template: api.DefaultTemplate, Lifecycle: sleepy})
	first.awaitAsleep()
	first.delete()
	before := unreclaimable()
	first = n.create(b, api.CreateRequest{Template: api.DefaultTemplate, Lifecycle: sleepy})
	first.sh(`python3 -c "
import os, signal
held = os.urandom(1 << 20) * 256
os.fork() and os._exit(0)
os.close(1); os.close(2); signal.pause()"`)
	awake := n.guestMemory(b)
	var written [2]float64
	for i := range written {
		before := counter(b, "/proc/vmstat", "pgpgout")
		first.nap()
		written[i] = counter(b, "/proc/vmstat", "pgpgout") - before
		first.sh("true")
	}
	all := []box{first}
	for len(all) < sleepers {
		all = append(all, first.fork(5)...)
		for _, sandbox := range all {
			sandbox.awaitAsleep()
		}
	}
	each := (unreclaimable() - before) / sleepers
	for b.Loop() {
	}
	b.ReportMetric(float64(awake)/(1<<20), "awake-MiB")
	b.ReportMetric(written[0]/1024, "first-sleep-MiB")
	b.ReportMetric(written[1]/1024, "next-sleep-MiB")
	b.ReportMetric(each/1024, "asleep-MiB")
	b.ReportMetric(0, "ns/op")
}

// BenchmarkWake times a byte to a sleeper's program and back, on a connection that the program has made. It
// is measured against a resume with no standby, from a warm cache, until the same program has answered.
func BenchmarkWake(b *testing.B) {
	w := newWorld(b)
	remote, n := w.listen(b, "203.0.113.10:7"), w.startNode(b, "")
	sleeper, paused := n.create(b, api.CreateRequest{Lifecycle: sleepy}), n.create(b, api.CreateRequest{})
	sleeper.start(api.ExecRequest{Shell: "nc 203.0.113.10 7 -e cat"})
	conn := must(remote.Accept())(b)
	defer conn.Close()
	cat := paused.start(api.ExecRequest{Shell: "cat", Stdin: true})
	var resumes, wakes []time.Duration
	compareMany(b, 3, [2]string{"resume", "wake"}, func(which int) time.Duration {
		if which == 0 {
			sleeper.awaitAsleep()
			paused.pause(api.PauseRequest{Wait: api.DurabilityStored})
			n.awaitSpares(b)
			time.Sleep(2 * time.Second)
			return timed(func() {
				resumes = append(resumes, timed(func() { paused.resume() }))
				check(b, n.Input(b.Context(), paused.ID, cat.ID, strings.NewReader("x"), false))
			})
		}
		sleeper.nap()
		n.awaitSpares(b)
		time.Sleep(2 * time.Second)
		wakes = append(wakes, timed(func() {
			must(conn.Write([]byte{1}))(b)
			must(io.ReadFull(conn, make([]byte, 1)))(b)
		}))
		return wakes[len(wakes)-1]
	})
	b.ReportMetric(float64(bench.Percentile(wakes, 50))/float64(bench.Percentile(resumes, 50)), "wake/resume-alone")
}

// BenchmarkAgents counts the agents that finish on each of two nodes, side by side, which have the same memory to
// promise. Each agent works, waits for nine tenths of its life, and works again. New ones wait for room.
func BenchmarkAgents(b *testing.B) {
	const (
		work, wait = 6 * time.Second, 108 * time.Second
		rampUp     = 150 * time.Second
		counted    = 2 * (2*work + wait + 5*time.Second)
		// That leaves room for three.
		config = "[admission]\nmemory = '2GiB'\nmemory_reserve = '512MiB'\nmemory_overcommit = 0.25\ncpu_overcommit = 100\ndisk_overcommit = 1000\ndisk_reserve = '256MiB'\n"
	)
	nodes := []*testNode{startNode(b, config), startNode(b, config)}
	var finished [2]atomic.Int64
	var promised [2][]float64
	began := time.Now()
	running, cancel := context.WithTimeout(b.Context(), rampUp+counted)
	defer cancel()
	var group sync.WaitGroup
	for which, sleepAfter := range []int64{api.NeverSleep, 1} {
		n := nodes[which]
		live := func(id string) error {
			agent, err := bench.StartAgent(running, n.Client, id, 4<<20)
			if err != nil {
				return err
			}
			return errors.Join(agent.Work(running, work), retry.Sleep(running, wait), agent.Work(running, work), n.DeleteSandbox(running, id))
		}
		group.Go(func() {
			for running.Err() == nil {
				sandbox, err := n.CreateSandbox(running, api.CreateRequest{Template: busybox, WaitForRoomSeconds: 3600, Lifecycle: api.Lifecycle{SleepAfterSeconds: sleepAfter}})
				group.Go(func() {
					if err == nil {
						err = live(sandbox.ID)
					}
					if err != nil && running.Err() == nil {
						b.Error(err)
						cancel()
					} else if err == nil && time.Since(began) > rampUp {
						finished[which].Add(1)
					}
				})
			}
		})
		group.Go(func() {
			for retry.Sleep(running, time.Second) == nil {
				if described, err := n.Node(running); err == nil && time.Since(began) > rampUp {
					promised[which] = append(promised[which], float64(described.Capacity.Memory.Reserved>>20))
				}
			}
		})
	}
	group.Wait()
	for b.Loop() {
	}
	for which, name := range []string{"awake", "asleep"} {
		b.ReportMetric(float64(finished[which].Load()), name+"-agents")
		b.ReportMetric(bench.Percentile(promised[which], 50), name+"-median-MiB")
		b.ReportMetric(slices.Max(promised[which]), name+"-peak-MiB")
	}
	b.ReportMetric(float64(finished[1].Load())/float64(finished[0].Load()), "asleep/awake")
	b.ReportMetric(0, "ns/op")
}
