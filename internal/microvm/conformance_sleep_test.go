package microvm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
)

// TestConformanceInSleep is apart from TestConformance, so that two labs can share the work.
func TestConformanceInSleep(t *testing.T) {
	host := vmmtest.NewHost(t)
	if host.Driver.Platform().Network != "tap" {
		t.Skip("a sleep needs a namespace, and so root")
	}
	conformInSleep(t, conformance{host: host, newHost: vmmtest.NewHost, linux: true}, host.Boot(t, vmmtest.Shape, vmmtest.Busybox(t)))
}

func TestTheStandInInSleep(t *testing.T) {
	host := vmmtest.NewStandIn(t)
	conformInSleep(t, conformance{host: host, newHost: vmmtest.NewStandIn}, host.Run(t, microvm.Spec{Shape: vmmtest.Shape, Dir: host.StandInDisks(t)}))
}

func conformInSleep(t *testing.T, suite conformance, booted *microvm.VM) {
	suite.template = suite.host.Capture(t, booted)
	t.Run("a guest that has booted stays whole", func(t *testing.T) { suite.sleep(t, booted) })
	t.Run("so does a clone", func(t *testing.T) { suite.sleep(t, suite.host.Restore(t, suite.template)) })
	t.Run("the clocks move on, and a timer ends it", suite.sleepTimers)
	t.Run("no byte is lost", suite.sleepTraffic)
	t.Run("a new host adopts a sleeper", suite.sleepAdoption)
}

func putToSleep(t *testing.T, vm *microvm.VM, slack time.Duration) {
	t.Helper()
	eventually(t, "the guest to sleep", func() bool {
		err := vm.Sleep(t.Context(), vm.Traffic(), slack)
		if !errors.Is(err, microvm.ErrBusy) {
			check(t, err)
		}
		return err == nil
	})
}

// wakeWhenWanted does so in the background. The function waits for that, and gives the cause.
func wakeWhenWanted(t *testing.T, vm *microvm.VM) func() microvm.WakeCause {
	wanted, woken := vm.Wanted(), make(chan error, 1)
	context.AfterFunc(wanted, func() { woken <- vm.Wake(t.Context(), "") })
	return func() microvm.WakeCause {
		t.Helper()
		select {
		case err := <-woken:
			check(t, err)
		case <-time.After(2 * time.Minute):
			t.Fatal("the guest was not wanted")
		}
		want, _ := errors.AsType[microvm.Want](context.Cause(wanted))
		return want.Cause
	}
}

func (c conformance) sleep(t *testing.T, vm *microvm.VM) {
	sums, stale := "md5sum", vm.Traffic()
	vmmtest.Shell(t, vm, "echo")
	if err := vm.Sleep(t.Context(), stale, 0); !errors.Is(err, microvm.ErrBusy) {
		t.Fatalf("a sleep after a call that its caller did not know of: %v", err)
	}
	// The first is saved beside the template's memory, the second onto the first, and the last after a capture.
	for round := range 3 {
		file := fmt.Sprint("/s", round)
		sums += " " + file + " /dev/shm" + file
		want := vmmtest.Shell(t, vm, fmt.Sprintf("head -c1000000 /dev/urandom >%s; cat %[1]s >/dev/shm%[1]s;", file)+sums)
		putToSleep(t, vm, 0)
		if used := vm.Usage().Private; !vm.Asleep() || used > 2<<20 || vm.Slot.Process.Err() != nil || vm.Wanted().Err() != nil {
			t.Fatalf("the sleeper holds %d bytes, has ended with %v, and is wanted for %v", used, vm.Slot.Process.Err(), context.Cause(vm.Wanted()))
		}
		check(t, errors.Join(vm.Halt(t.Context()), vm.Resume(t.Context())))
		woken := wakeWhenWanted(t, vm)
		expect(t, vm, sums, want)
		if cause := woken(); cause != microvm.WakeByCall {
			t.Errorf("it was woken by a %s", cause)
		}
		if round == 1 {
			s := c.host.Capture(t, vm)
			defer func() { expect(t, c.host.Restore(t, s), strings.Join(strings.Fields(sums)[:5], " "), want) }()
		}
	}
	putToSleep(t, vm, 0)
	vm.Slot.Process.KillBecause("it was no longer needed")
	if err := vm.Slot.Process.Err(); err == nil || !strings.Contains(err.Error(), "no longer needed") {
		t.Errorf("a sleeper that was killed has ended with %v", err)
	}
}

func (c conformance) sleepTimers(t *testing.T) {
	if !c.linux {
		t.Skip("the stand-in has no timers")
	}
	vm := c.host.Restore(t, c.template)
	// The second CPU has a timer interrupt of its own.
	check(t, vm.Resize(t.Context(), api.Size{CPUs: 2, MemoryBytes: vm.Shape().Memory}))
	const clocks, wait = "echo $(cut -d' ' -f1 /proc/uptime) $(date +%s)", 20.0
	began := time.Now()
	vmmtest.Shell(t, vm, fmt.Sprintf("taskset 2 sh -c \"$(cat <<'END'\n%s; sleep %v; %[1]s\nEND\n)\" >/clocks 2>&1 &", clocks, wait))
	putToSleep(t, vm, 0)
	if due := vm.Due().Sub(began).Seconds(); due < wait-1 || due > wait+time.Since(began).Seconds() {
		t.Errorf("it is due %.1f s after a timer of %v s was set", due, wait)
	}
	if cause := wakeWhenWanted(t, vm)(); cause != microvm.WakeByTimer {
		t.Errorf("it was woken by a %s", cause)
	}
	// A call could itself set the timer off.
	time.Sleep(time.Until(began.Add((wait + 8) * time.Second)))
	var upBefore, dateBefore, upAfter, dateAfter, upNow, dateNow float64
	output := vmmtest.Shell(t, vm, "cat /clocks; "+clocks)
	if _, err := fmt.Sscan(output, &upBefore, &dateBefore, &upAfter, &dateAfter, &upNow, &dateNow); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	t.Logf("the timer took %.2f s by the guest's clock, of which %.2f s have passed in %.2f s", upAfter-upBefore, upNow-upBefore, time.Since(began).Seconds())
	if upAfter-upBefore < wait || upAfter-upBefore > wait+3 || upNow-upBefore < wait+4 || upNow-upBefore > time.Since(began).Seconds() || float64(time.Now().Unix())-dateNow > 3 {
		t.Errorf("its uptime and date were, before the timer, after it and at %d:\n%s", time.Now().Unix(), output)
	}

	vmmtest.Shell(t, vm, "while sleep 1; do :; done >/dev/null 2>&1 &")
	for range 3 {
		if err := vm.Sleep(t.Context(), vm.Traffic(), 0); !errors.Is(err, microvm.ErrBusy) {
			t.Fatalf("a sleep with no slack, of a guest that ticks: %v", err)
		}
	}
	putToSleep(t, vm, time.Hour)
	if due := time.Until(vm.Due()); due < 58*time.Minute || due > time.Hour+time.Second {
		t.Errorf("with an hour's slack it is due in %v", due)
	}
	if console := vm.Slot.Process.Console.String(); strings.Contains(console, "stall") || strings.Contains(console, "lockup") {
		t.Errorf("the kernel has noticed:\n%s", console)
	}
}

// sleepTraffic sends at random moments, and so also while the guest is falling asleep or waking.
func (c conformance) sleepTraffic(t *testing.T) {
	if !c.linux {
		t.Skip("the stand-in has no connections")
	}
	rounds := 8
	if os.Getenv("KILN_TEST_SOAK") != "" {
		rounds = 200
	}
	vm := c.host.Restore(t, c.template)
	diversion, err := vm.Slot.Net.Divert()
	check(t, err)
	defer diversion.Close()
	vmmtest.Shell(t, vm, "(nc -l -p 7000 -e cat & nc 203.0.113.30 7 -e cat &) >/dev/null 2>&1")
	outbound, err := diversion.TCP.Accept()
	check(t, err)
	var inbound net.Conn
	eventually(t, "the guest to listen", func() bool {
		inbound, err = vm.Ports.Dial(t.Context(), 7000)
		return err == nil
	})

	done, stop := context.WithCancel(t.Context())
	var echoes sync.WaitGroup
	defer echoes.Wait()
	defer stop()
	cycle := make(chan time.Duration, 1) // how long the last sleep took to begin
	cycle <- time.Second
	for seed, conn := range []net.Conn{inbound, outbound} {
		echoes.Go(func() {
			defer conn.Close()
			source := rand.NewChaCha8([32]byte{byte(seed)})
			for random := rand.New(source); done.Err() == nil; {
				pause := <-cycle
				cycle <- pause
				time.Sleep(time.Duration(random.Int64N(int64(4 * pause))))
				sent := make([]byte, 1+random.IntN(1<<random.IntN(18)))
				_, _ = source.Read(sent)
				_ = conn.SetDeadline(time.Now().Add(2 * time.Minute))
				go conn.Write(sent) //nolint:errcheck // the read fails too
				echoed := make([]byte, len(sent))
				if _, err := io.ReadFull(conn, echoed); err != nil || !bytes.Equal(sent, echoed) {
					t.Errorf("connection %d did not echo %d bytes: %v", seed, len(sent), err)
					return
				}
			}
		})
	}
	for round, during := 0, 0; round < rounds && !t.Failed(); round++ {
		began := time.Now()
		for err = microvm.ErrBusy; errors.Is(err, microvm.ErrBusy) && !t.Failed(); {
			began = time.Now()
			err = vm.Sleep(t.Context(), vm.Traffic(), 0)
		}
		check(t, err)
		<-cycle
		if cycle <- time.Since(began); vm.Wanted().Err() != nil {
			during++
		}
		if wakeWhenWanted(t, vm)(); round == rounds-1 {
			t.Logf("%d of %d sleeps were wanted before they had begun", during, rounds)
		}
	}
}

func (c conformance) sleepAdoption(t *testing.T) {
	first := c.newHost(t)
	dir, identity := first.NewDir(t), microvm.Identity{}.Renamed("adopted")
	check(t, snapshot.CopyDisks(dir, c.template.Dir))
	vm, err := first.Start(t.Context(), microvm.Spec{Shape: c.template.Shape, Dir: dir, Snapshot: c.template, Identity: identity})
	check(t, err)
	vmmtest.Shell(t, vm, "echo kept >/dev/shm/f;"+c.onLinux("sleep 9999 >/dev/null 2>&1 &"))
	putToSleep(t, vm, 0)
	due := vm.Due()
	vm.Slot.Abandon()

	second, err := first.Open(first.Config)
	check(t, err)
	slots, err := second.Slots.Leftovers()
	check(t, err)
	// A host that cannot make the slot ready must leave the guest for the next.
	slots[0].Cgroup = "/dev/null/absent"
	if _, err := second.Adopt(t.Context(), slots[0], vm.Platform, c.template.Shape, identity); !errors.Is(err, microvm.ErrNotNow) {
		t.Fatalf("an adoption with no cgroup gave %v", err)
	}
	slots[0].Abandon()

	second, err = first.Open(first.Config)
	check(t, err)
	slots, err = second.Slots.Leftovers()
	check(t, err)
	defer func() { check(t, slots[0].Release()) }()
	adopted, err := second.Adopt(t.Context(), slots[0], vm.Platform, c.template.Shape, identity)
	check(t, err)
	if !adopted.Asleep() || !adopted.Due().Equal(due) || due.IsZero() == c.linux || adopted.Wanted().Err() != nil {
		t.Fatalf("it was due at %v, is so at %v, and is wanted for %v", due, adopted.Due(), context.Cause(adopted.Wanted()))
	}
	woken := wakeWhenWanted(t, adopted)
	expect(t, adopted, "cat /dev/shm/f", "kept")
	woken()

	putToSleep(t, adopted, 0)
	adopted.Slot.Process.Kill()
	third, err := first.Open(first.Config)
	check(t, err)
	third.BootID = "another"
	if found, err := third.Slots.Leftovers(); err != nil || len(found) != 1 || third.HasGuest(found[0]) {
		t.Errorf("a sleep, which is not flushed, is trusted after the host's restart: %v", err)
	}
}
