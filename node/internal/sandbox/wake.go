package sandbox

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/sandbox/sleep"
)

const (
	// roomPatience is how long an operation on a sleeper waits for the room to wake it.
	roomPatience = 30 * time.Second
	// hopelessAfter is how long a guest's memory may fail to load, before the node gives it up.
	hopelessAfter = 5 * time.Minute
)

// wakeWhenWanted sees one sleep to its end. It waits for room with no lock held, so that the sandbox can
// be paused or deleted meanwhile.
func (l lifecycle) wakeWhenWanted(sb *sandbox, vm *microvm.VM, loan *sleep.Loan) {
	life, cancel := vm.Bind(sb.life)
	defer cancel()
	select {
	case <-vm.Wanted().Done():
	case <-life.Done():
	}
	var failing time.Time
	for backoff := (retry.Backoff{Next: 10 * time.Millisecond, Max: time.Second}); life.Err() == nil && sb.loan() == loan; _ = backoff.Wait(life) {
		if sb.owner.Fence() != nil || l.room.sleepers.Await(life, loan) != nil {
			continue
		}
		err := l.exclusively(life, sb, func(ctx context.Context, sb *sandbox) error {
			if sb.loan() != loan {
				return nil
			}
			return l.wake(ctx, sb)
		})
		if err == nil || life.Err() != nil {
			return
		}
		if failing.IsZero() {
			failing = time.Now()
			l.log.Error("cannot wake a sandbox; trying again", "sandbox", sb.id, "error", err)
		} else if time.Since(failing) > hopelessAfter {
			vm.Slot.Process.TerminateBecause("it could not be woken: " + err.Error())
		}
	}
}

// awaitRoom gets a sleeper its room back. The caller holds sb.operating, as for all steps below.
func (l lifecycle) awaitRoom(ctx context.Context, sb *sandbox) error {
	loan := sb.loan()
	if loan == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, roomPatience)
	defer cancel()
	return l.room.sleepers.Await(ctx, loan)
}

// wake does nothing to a sandbox that does not sleep.
func (l lifecycle) wake(ctx context.Context, sb *sandbox) error {
	record, vm := sb.current()
	if sb.loan() == nil {
		return nil
	}
	vm.Want()
	want, _ := errors.AsType[microvm.Want](context.Cause(vm.Wanted()))
	if err := l.awaitRoom(ctx, sb); err != nil {
		return err
	}
	err := vm.Wake(ctx, record.Tenant)
	if vm.Asleep() {
		sb.locked(func() { sb.rest.problem = "it cannot wake: " + err.Error() })
		return problem.From(err, api.CodeStartFailed)
	}
	l.woke(string(want.Cause), time.Since(want.At))
	cpu := vm.Usage().CPU
	sb.locked(func() {
		r := &sb.rest
		r.watch.Woke(time.Now(), want.At.Sub(r.since), cpu)
		r.wakings, r.problem, r.checkpointed, sb.halted = r.wakings+1, "", false, nil
	})
	if l.endSleep(sb); err != nil {
		l.thaw(sb, vm)
	}
	return nil
}

// wakeToStop is wake with no wait for room, which the sandbox is about to give back. If a tenant has asked
// for that, it is done only within its quota, or a pause that fails would be a way past that.
func (l lifecycle) wakeToStop(ctx context.Context, sb *sandbox, asked bool) error {
	if loan := sb.loan(); loan != nil && (!asked || !l.room.tenants.IsOverQuota(loan.Tenant)) {
		l.room.sleepers.Take(loan)
	}
	return l.wake(ctx, sb)
}

// awaitWake gives a call to a sleeper a clear error, if the room for its wake does not come.
func (m *Manager) awaitWake(ctx context.Context, session *Session) error {
	loan := session.sandbox.loan()
	if loan == nil {
		return nil
	}
	waiting, cancel := context.WithTimeout(ctx, max(m.wakePatience, roomPatience))
	defer cancel()
	waiting, _ = session.vm.Bind(waiting) // which ends with its parent
	if session.vm.AwaitWake(waiting) == nil {
		return nil
	}
	if refusal := m.steps.room.sleepers.Refusal(loan); refusal != nil {
		return cmp.Or(ctx.Err(), admission.TimedOut(refusal))
	}
	return nil // the call itself finds out
}
