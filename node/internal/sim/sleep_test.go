package sim

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
)

// sleeper returns a sandbox with something in its memory and on its disk, which sleeps after some seconds.
func (w *world) sleeper(c *api.Client, after int64) guest {
	w.t.Helper()
	s, err := c.CreateSandbox(w.ctx(), api.CreateRequest{Lifecycle: api.Lifecycle{SleepAfterSeconds: after}, Placement: api.Placement{Node: api.ThisNode}})
	w.must(err)
	g := guest{w, c, s.ID}
	g.shell("echo memory >/dev/shm/f; echo disk >/f")
	return g
}

func (g guest) wantWhole() {
	g.t.Helper()
	g.want("cat /dev/shm/f /f", "memory\ndisk\n")
}

func (g guest) view() *api.Sandbox {
	s, err := g.GetSandbox(g.ctx(), g.id)
	g.must(err)
	return s
}

func (g guest) wantAsleepAfter(wait time.Duration, want bool) {
	g.t.Helper()
	if time.Sleep(wait); g.view().Asleep != want {
		g.fatalf("after %v, that it sleeps is not %v: %+v", wait, want, g.view())
	}
}

// stayBusy keeps a guest from being quiet, until stop is called.
func (g guest) stayBusy() (stop func()) {
	ctx, cancel := context.WithCancel(g.within(time.Hour))
	done := make(chan struct{})
	go func() {
		for ctx.Err() == nil {
			_ = g.try(":")
			time.Sleep(300 * time.Millisecond)
		}
		close(done)
	}()
	return func() {
		cancel()
		<-done
	}
}

func TestWhoSleepsAndWhen(t *testing.T) {
	simulate(t, lone, 1, func(w *world) {
		h := w.hosts[0]
		c := h.api()
		own, unset, never := w.sleeper(c, 10), w.sleeper(c, 0), w.sleeper(c, api.NeverSleep)
		own.wantAsleepAfter(9*time.Second, false)
		own.wantAsleepAfter(4*time.Second, true)
		unset.wantAsleepAfter(time.Hour, false)

		// The node's care of a guest's clock is no use of it.
		w.must(errorOf(c.UpdateTenant(w.ctx(), "default", api.UpdateTenantRequest{SleepAfterSeconds: new(int64(1200))})))
		unset.wantAsleepAfter(3*time.Second, true)
		if never.wantAsleepAfter(0, false); len(h.vms.VMs()) != 1 {
			w.failf("the host has the VMs %v", h.vms.VMs())
		}
		w.must(errorOf(c.UpdateSandbox(w.ctx(), own.id, api.UpdateRequest{SleepAfterSeconds: new(int64(api.NeverSleep))})))
		own.wantAsleepAfter(time.Second, false)
		own.wantWhole()
		unset.wantWhole()

		h.vms.Sleepless.Store(true)
		old := w.sleeper(c, 1)
		if old.wantAsleepAfter(time.Minute, false); !strings.Contains(old.view().SleepProblem, "earlier release") {
			w.failf("a sandbox with an old agent says %q", old.view().SleepProblem)
		}
	})
}

func TestATrickleDoesNotThrash(t *testing.T) {
	simulate(t, lone, 1, func(w *world) {
		g, sleeps := w.sleeper(w.hosts[0].api(), 1), 0
		for range 100 {
			if time.Sleep(3 * time.Second); g.view().Asleep {
				sleeps++
			}
			g.wantWhole()
		}
		if sleeps == 0 || sleeps > 15 {
			w.failf("it has slept %d times between 100 calls", sleeps)
		}
		g.wantAsleepAfter(10*time.Second, true)
	})
}

func TestASleepIsCountedApartAndWritesNothing(t *testing.T) {
	simulate(t, lone, 1, func(w *world) {
		h := w.hosts[0]
		g, began := w.sleeper(h.api(), 5), time.Now()
		h.onCommit(func() error { return errors.New("no commit is needed") })
		g.wantAsleepAfter(10*time.Second, true)
		g.wantWhole()
		g.wantAsleepAfter(10*time.Second, true)
		h.onCommit(nil)
		time.Sleep(10 * time.Minute)
		h.stop()
		time.Sleep(10 * time.Minute)
		h.start()
		w.awaitReady()
		g.wantAsleepAfter(10*time.Minute, true)
		usage, err := g.Usage(w.ctx(), api.UsageOptions{Sandbox: g.id})
		w.must(err)
		total := usage.Total
		if total.CPUSeconds < 10 || total.CPUSeconds > 16 || math.Abs(total.CPUSeconds+total.AsleepSeconds-time.Since(began).Seconds()) > 1 ||
			math.Abs(total.AsleepMemoryByteSeconds/total.AsleepSeconds-128<<20) > 1 {
			w.failf("after %v its usage is %+v", time.Since(began), total)
		}
	})
}

func TestASleeperOutlastsItsNodeButNotItsHost(t *testing.T) {
	for _, point := range []crashpoint.Point{crashpoint.SleepSaved, crashpoint.SleepMarked, crashpoint.WakeLoaded} {
		t.Run(string(point), func(t *testing.T) {
			simulate(t, lone, 1, func(w *world) {
				h, reached := w.hosts[0], make(chan struct{}, 1)
				w.onPoint(func(p crashpoint.Point) {
					if p == point {
						w.onPoint(nil)
						reached <- struct{}{}
					}
				})
				g := w.sleeper(h.api(), 1)
				time.AfterFunc(10*time.Second, func() { _ = g.try(":") })
				<-reached
				h.crash()
				h.start()
				w.awaitReady()
				time.Sleep(time.Minute)
				g.wantWhole()

				g.wantAsleepAfter(time.Minute, true)
				h.cutPower()
				h.start()
				w.awaitReady()
				g.await("failed")
				w.must(errorOf(g.Resume(w.ctx(), g.id, api.ResumeRequest{Boot: true})))
				g.want("cat /f", "disk\n")
			})
		})
	}
}

func TestAWakeThatFailsLosesNothing(t *testing.T) {
	simulate(t, lone, 1, func(w *world) {
		h := w.hosts[0]
		g := w.sleeper(h.api(), 1)
		g.wantAsleepAfter(10*time.Second, true)
		h.vms.Refusal.Store(new(errors.New("too many open files")))
		call := w.meanwhile(func(context.Context) error { return g.try(":") })
		if problem := g.view().SleepProblem; !strings.Contains(problem, "too many open files") {
			w.failf("its problem is %q", problem)
		}
		h.vms.Refusal.Store(nil)
		w.must(call())
		g.wantWhole()
	})
}

func TestSleepersMakeRoomForEachOther(t *testing.T) {
	simulate(t, lone, 1, func(w *world) {
		w.withRoomFor(2)
		h := w.hosts[0]
		var all []guest
		for range 6 {
			all = append(all, w.sleeper(h.api(), 30))
			all[len(all)-1].wantAsleepAfter(35*time.Second, true)
		}
		// Each finds the room taken by two that would stay awake for long.
		for _, g := range all {
			g.wantWhole()
			time.Sleep(time.Second)
			if n, _ := h.api().Node(w.ctx()); n.Capacity.CPU.Reserved > 2 {
				w.failf("%d CPUs are promised", n.Capacity.CPU.Reserved)
			}
		}
		// With none to put to sleep, a wake goes ahead.
		for _, g := range all {
			g.wantWhole()
			defer g.stayBusy()()
		}
	})
}

func TestRoomIsKeptForWakesByTheirRate(t *testing.T) {
	simulate(t, lone, 1, func(w *world) {
		w.withRoomFor(20)
		h := w.hosts[0]
		wantKept := func(least, most int64) {
			t.Helper()
			n, err := h.api().Node(w.ctx())
			if w.must(err); 20-n.Capacity.CPU.Admissible-n.Capacity.CPU.Reserved < least || 20-n.Capacity.CPU.Admissible-n.Capacity.CPU.Reserved > most {
				w.failf("the node has %+v, and should keep %d to %d", n.Capacity.CPU, least, most)
			}
		}
		var all []guest
		for range 12 {
			all = append(all, w.sleeper(h.api(), 1))
		}
		time.Sleep(10 * time.Second)
		wantKept(0, 0)
		for i := range 180 {
			all[i%len(all)].wantWhole()
			time.Sleep(time.Second)
		}
		wantKept(4, 5)
		time.Sleep(5 * time.Minute)
		wantKept(0, 0)
	})
}

func TestNoWakeExceedsAQuota(t *testing.T) {
	simulate(t, lone, 1, func(w *world) {
		c := w.tenantWith("acme", api.Holdings{CPUs: 1})
		first := w.sleeper(c, 1)
		first.wantAsleepAfter(10*time.Second, true)
		second := w.sleeper(c, 1)
		second.wantAsleepAfter(10*time.Second, true)
		third := w.sleeper(c, 600)
		stop := third.stayBusy()
		w.wantCode("a call", first.try(":"), api.CodeQuotaExceeded)
		w.wantCode("a checkpoint", errorOf(c.CreateCheckpoint(w.ctx(), first.id, api.CheckpointRequest{})), api.CodeQuotaExceeded)
		if problem := first.view().SleepProblem; !strings.Contains(problem, "quota") {
			w.failf("its problem is %q", problem)
		}
		w.must(errorOf(c.Pause(w.ctx(), second.id, api.PauseRequest{})))
		stop()
		first.wantWhole()
		third.wantAsleepAfter(0, true)
		for _, g := range []guest{first, second, third} {
			w.must(c.DeleteSandbox(w.ctx(), g.id))
		}
		if tenant, _ := w.hosts[0].api().GetTenant(w.ctx(), "acme"); tenant.Used.CPUs != 0 || tenant.Used.MemoryBytes != 0 {
			w.failf("with no sandbox the tenant holds %+v", tenant.Used)
		}
	})
}

func TestQuietGuestsSleepBeforeAnyIsPaused(t *testing.T) {
	for name, c := range map[string]struct {
		after     int64
		sleepless bool
		want      string
	}{"unasked": {0, false, "running true"}, "opted out": {api.NeverSleep, false, "paused false"}, "an old agent": {0, true, "paused false"}} {
		t.Run(name, func(t *testing.T) {
			smallReserves(t, lone, func(w *world, h *host, noisy, _ guest) {
				h.vms.Sleepless.Store(c.sleepless)
				large := w.sleeper(noisy.Client, c.after)
				large.shell("head -c400000 /dev/urandom >/dev/shm/large")
				noisy.shell("head -c200000 /dev/urandom >/dev/shm/large")
				defer noisy.stayBusy()()
				time.Sleep(time.Minute)
				h.memory.set(600_000+memoryReserve*2/3, 0)
				time.Sleep(3 * time.Second)
				if got := fmt.Sprint(large.view().State, " ", large.view().Asleep); got != c.want || noisy.status() != "running" {
					w.failf("the quiet one is %s, and the busy one %s", got, noisy.status())
				}
				h.memory.set(memoryTotal, 0)
				large.wantWhole()
			})
		})
	}
}

func TestASleeperNeedsOneRollingCheckpoint(t *testing.T) {
	simulate(t, lone, 1, func(w *world) {
		g := w.sleeper(w.hosts[0].api(), 1)
		w.must(errorOf(g.UpdateSandbox(w.ctx(), g.id, api.UpdateRequest{CheckpointIntervalSeconds: new(int64(30))})))
		for want := 1; want <= 2; want++ {
			g.wantAsleepAfter(10*time.Minute, true)
			if all, err := g.ListCheckpoints(w.ctx(), g.id); err != nil || len(all) > want+1 || time.Since(all[len(all)-1].CreatedAt) > 10*time.Minute || time.Since(all[len(all)-1].CreatedAt) < 9*time.Minute {
				w.failf("it has the checkpoints %+v (%v)", all, err)
			}
			g.shell("echo more >/g")
		}
	})
}

func TestASleeperMoves(t *testing.T) {
	simulate(t, pair, 1, func(w *world) {
		from, to := w.hosts[0], w.hosts[1]
		g := w.sleeper(from.api(), 1)
		g.wantAsleepAfter(10*time.Second, true)
		w.must(from.api().Drain(w.ctx(), from.id, nil))
		if g.wantAsleepAfter(time.Minute, true); g.view().Node != to.id {
			w.failf("it is on %s", g.view().Node)
		}
		g.wantWhole()
	})
}
