package microvm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
)

// ErrBusy means that a guest has something to do, or soon will have.
var ErrBusy = errors.New("the guest is busy")

// errAsleep is for a call that needs a VMM.
var errAsleep = errors.New("the guest is asleep")

// NoSleep says why a VM can never sleep.
type NoSleep string

func (e NoSleep) Error() string { return string(e) }

const (
	// surveyPatience bounds how long a guest can have its packets held, and not sleep.
	surveyPatience = 10 * time.Second
	// leastSleep is the shortest that is worth beginning.
	leastSleep = time.Second
	// earlyBy is added to the time that a wake is expected to take.
	earlyBy = 100 * time.Millisecond
)

// Traffic changes with each piece of a call to the guest, and with each packet of its workload's. The
// node's own care of the guest leaves it alone.
func (vm *VM) Traffic() uint64 {
	if vm.Slot.Net == nil {
		return vm.passed.Load()
	}
	return vm.passed.Load() + vm.Slot.Net.Packets()
}

// Sleep saves the guest's memory and ends its VMM. Its disks, its slot and all its connections stay as
// they are, and Wanted says when to Wake it. It is for a guest that has had no Traffic since some
// reading, and whose timers may be late by slack.
//
// After an error other than ErrBusy, Resume must follow.
func (vm *VM) Sleep(ctx context.Context, traffic uint64, slack time.Duration) (err error) {
	if vm.Platform.Network != "tap" {
		return NoSleep("its connections are its VMM's, on QEMU's user networking; run the node as root")
	}
	driver, err := vm.host.DriverFor(vm.Platform)
	if err != nil {
		return NoSleep(err.Error())
	}
	ctx, cancel := vm.Slot.Process.Bind(ctx)
	defer cancel()
	n, err := vm.beginNap(driver)
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, vm.endNap(n))
		}
	}()
	// From here on nothing reaches the guest unnoticed.
	if vm.Traffic() != traffic {
		return ErrBusy
	}
	if err := vm.survey(ctx, n, slack); err != nil {
		return err
	}
	restore := vm.host.Traffic.restoreTime()
	if n.isWanted() || !n.Due.IsZero() && time.Until(n.Due) < leastSleep+2*restore {
		return ErrBusy
	}
	if err := vm.controls.do(ctx, func(m vmm.Machine) error { return vm.fallAsleep(ctx, m, n) }); err != nil {
		return vm.Slot.Process.Explain(fmt.Errorf("save the guest's memory: %w", err))
	}
	n.setAlarm(restore + time.Since(n.Since) + earlyBy)
	_ = n.prepare(ctx, vm.Slot) // Wake tries again
	return nil
}

// survey learns from the guest when it must run again.
func (vm *VM) survey(ctx context.Context, n *nap, slack time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, surveyPatience)
	defer cancel()
	var reply *connect.Response[guestv1.SleepResponse]
	asked := time.Now()
	err := vm.askAside(ctx, func(ctx context.Context, aside *Agent) (err error) {
		reply, err = aside.control.PrepareSleep(ctx, connect.NewRequest(&guestv1.SleepRequest{Clocksource: n.driver.Clocksource()}))
		return err
	})
	switch code := connect.CodeOf(err); {
	case errors.Is(err, ErrHalted), err == nil && reply.Msg.Busy:
		return ErrBusy
	case code == connect.CodeUnimplemented:
		return NoSleep("its guest agent is an earlier release's; build its template again")
	case code == connect.CodeFailedPrecondition:
		return NoSleep(fmt.Sprintf("its kernel cannot keep time by %s; build its template on one that can", n.driver.Clocksource()))
	case err != nil:
		return fmt.Errorf("ask the guest for its timers: %.200q", err.Error())
	}
	n.Connected = reply.Msg.Connected
	dueIn := func(nanos *int64, late time.Duration) {
		if nanos == nil {
			return
		}
		if due := asked.Add(time.Duration(*nanos)).Add(late); n.Due.IsZero() || due.Before(n.Due) {
			n.Due = due
		}
	}
	dueIn(reply.Msg.TimerNanos, slack)
	dueIn(reply.Msg.DeadlineNanos, 0)
	return nil
}

// fallAsleep is a capture of the memory alone. The mark comes last, and from then on only a new VMM may
// run the guest.
func (vm *VM) fallAsleep(ctx context.Context, m vmm.Machine, n *nap) error {
	dir := sleepDir(vm.Slot)
	err := os.MkdirAll(dir, 0o700)
	for _, earlier := range []string{snapshot.ManifestFile, vmm.StateFile, vmm.AddedFile} {
		err = errors.Join(err, os.RemoveAll(filepath.Join(dir, earlier)))
	}
	if err != nil {
		return err
	}
	n.Since = time.Now()
	manifest := vm.manifest()
	pages, err := vm.save(ctx, m, dir)
	if err = cmp.Or(err, vm.Slot.DiskError()); err != nil {
		return err
	}
	if err := n.driver.CanSleep(dir, n.Since); err != nil {
		return NoSleep(err.Error())
	}
	vm.describeMemory(&manifest, pages)
	if n.saved, err = snapshot.Describe(dir, manifest); err != nil {
		return err
	}
	crashpoint.Reach(crashpoint.SleepSaved)
	if err := n.writeMark(dir); err != nil {
		return err
	}
	crashpoint.Reach(crashpoint.SleepMarked)
	vm.controls.setMachine(nil)
	return nil
}

// Asleep reports that the guest has no VMM, between Sleep and Wake.
func (vm *VM) Asleep() bool { return vm.controls.machine() == nil }

// Wanted returns a context that ends once a sleeping guest should run, with a Want as its cause. It has
// ended if the guest does not sleep.
func (vm *VM) Wanted() context.Context {
	if n := vm.nap.Load(); n != nil {
		return n.wanted
	}
	ended, end := context.WithCancel(context.Background())
	end()
	return ended
}

// Want is for a caller that needs a sleeping guest awake.
func (vm *VM) Want() {
	if n := vm.nap.Load(); n != nil {
		n.want(WakeByCall)
	}
}

// AwaitWake wants a guest that sleeps, or is about to, and waits until it runs.
func (vm *VM) AwaitWake(ctx context.Context) error {
	for n := vm.nap.Load(); n != nil; n = vm.nap.Load() {
		n.want(WakeByCall)
		select {
		case <-n.over:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// AsleepSince is for a guest that is Asleep.
func (vm *VM) AsleepSince() time.Time { return vm.nap.Load().Since }

// Due is when a sleeping guest must run again, though nothing is sent to it. It is zero if never.
func (vm *VM) Due() time.Time {
	if n := vm.nap.Load(); n != nil {
		return n.Due
	}
	return time.Time{}
}

// Wake gives a sleeping guest a VMM again, in tenant's turn. If it fails, the guest is either still
// Asleep, or else Resume must follow.
func (vm *VM) Wake(ctx context.Context, tenant string) error {
	h, n, limit := vm.host, vm.nap.Load(), vm.Shape().DiskLimit
	defer h.Traffic.Begin()()
	spec := Spec{Shape: n.saved.Shape, Dir: vm.Slot.MachineDir(), Snapshot: n.saved, Tenant: tenant, Halted: true, asleep: n.Since}
	done, err := h.awaitRestore(ctx, spec)
	if err != nil {
		return err
	}
	defer done()
	ctx, cancel := vm.callContext(ctx)
	defer cancel()
	began := time.Now()
	if err := vm.reload(ctx, n, spec); err != nil {
		n.start = nil
		return errors.Join(fmt.Errorf("load the guest's memory: %w", err), vm.Slot.DropVMM())
	}
	defer vm.endNap(n) //nolint:errcheck // the guest has failed in some other way too
	vm.reshape(func(s *vmm.Shape) { s.DiskLimit = n.saved.Shape.DiskLimit })
	if err := errors.Join(vm.LimitDisks(ctx, limit), vm.unhalt(ctx)); err != nil {
		return vm.Slot.Process.Explain(err)
	}
	err = vm.askAside(ctx, func(ctx context.Context, aside *Agent) error {
		// The guest's answer shows that its taps carry packets. One that is cut off must first
		// drop the connections that it has.
		if err := aside.preconnect(ctx); err != nil {
			return err
		}
		if !vm.cutOff {
			h.Traffic.scaleLinger(time.Since(began))
			if err := vm.endNap(n); err != nil {
				return err
			}
		}
		return vm.wake(ctx, aside, vm.identity.Token, keepClock)
	})
	return vm.Slot.Process.Explain(err)
}

// reload leaves the guest halted in a new VMM, which a later node would adopt like any other.
func (vm *VM) reload(ctx context.Context, n *nap, spec Spec) error {
	// An idle VMM is the first thing that a host short of memory kills.
	if n.start == nil || !vm.Slot.Process.Alive() {
		if err := n.prepare(ctx, vm.Slot); err != nil {
			return err
		}
	}
	machine, _, err := vm.host.load(ctx, &prepared{vm.Slot, n.start}, n.driver, spec)
	if err != nil {
		return err
	}
	crashpoint.Reach(crashpoint.WakeLoaded)
	if err := os.Remove(filepath.Join(n.saved.Dir, markFile)); err != nil {
		return err
	}
	vm.controls.setMachine(machine)
	vm.Slot.Process.Woken()
	return nil
}
