package sandbox

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/sandbox/pressure"
	"github.com/kilnvm/kiln/node/internal/sandbox/sleep"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A sleeping sandbox is a running one whose VM has no VMM. Its record does not change, so a sleep
// writes nothing to the database or the store.

// A guest that was busy after all is tried again after busyRest, and one whose sleep has failed after failedRest.
const busyRest, failedRest = 2 * time.Second, time.Minute

// rest is how a sandbox's VM stands to sleep.
type rest struct {
	watch sleep.Watch
	loan  *sleep.Loan // set exactly while it sleeps
	since time.Time
	// wakings tells apart the VMMs that it has had.
	wakings int
	// problem is why its last sleep or wake has failed, and lasting that no sleep will work.
	problem string
	lasting bool
	// checkpointed means that it has done nothing since its last rolling checkpoint, if it sleeps.
	checkpointed bool
}

func (r *recorder) sleepPolicy(record *state.Sandbox) sleep.Policy {
	return sleep.PolicyOf(record.Lifecycle, r.room.tenants.Record(record.Tenant).SleepAfterSeconds)
}

// A drowse is what the guard learns of a guest that is awake.
type drowse struct {
	// due means that it has been quiet for as long as its tenant asks, and willing that it has been so
	// for long enough if room is short.
	due, willing, asked bool
}

// observe takes a look at a running sandbox, on the guard's behalf.
func (l lifecycle) observe(now time.Time, sb *sandbox, record *state.Sandbox, vm *microvm.VM, cpu time.Duration) (d drowse) {
	policy := l.sleepPolicy(record)
	sb.mu.Lock()
	defer sb.mu.Unlock()
	r := &sb.rest
	if sb.vm != vm || policy.Never || r.lasting || record.Serves {
		return d
	}
	if sb.chores.sleep.running { // and so its VMM works on that
		return drowse{willing: true}
	}
	r.watch.Observe(now, cpu, vm.Traffic)
	if record.Pressure != nil || record.Resizing || sb.halted == vm || sb.pausing || sb.moving.Load() != nil {
		return d
	}
	return drowse{due: policy.Asked() && r.watch.Quiet(now, policy.After), willing: r.watch.Quiet(now, policy.WhenShort()), asked: policy.Asked()}
}

// lull starts a sleep, in its tenant's turn.
func (l lifecycle) lull(sb *sandbox) {
	sb.start(&sb.chores.sleep, func() error {
		done, err := l.sleeping.Wait(sb.life, sb.get().Tenant)
		if err != nil {
			return nil //nolint:nilerr // the sandbox has gone
		}
		defer done()
		return l.exclusively(sb.life, sb, l.trySleep)
	})
}

// trySleep notes the outcome of a sleep.
func (l lifecycle) trySleep(ctx context.Context, sb *sandbox) error {
	_, vm := sb.current()
	if vm == nil || vm.Asleep() {
		return nil
	}
	err := l.sleep(ctx, sb)
	if err == nil || ctx.Err() != nil {
		return nil
	}
	busy := errors.Is(err, microvm.ErrBusy)
	_, lasting := errors.AsType[microvm.NoSleep](err)
	if !busy {
		l.thaw(sb, vm)
		l.log.Warn("the sandbox cannot sleep", "sandbox", sb.id, "error", err)
	}
	sb.locked(func() {
		r, now := &sb.rest, time.Now()
		if r.watch.Saw(now, vm.Traffic()); busy {
			r.watch.PutOff(now.Add(busyRest))
			return
		}
		r.watch.PutOff(now.Add(failedRest))
		r.problem, r.lasting = "it cannot sleep: "+err.Error(), lasting
	})
	return nil
}

// sleep gives a quiet sandbox's memory back to the host. The caller holds sb.operating.
func (l lifecycle) sleep(ctx context.Context, sb *sandbox) error {
	record, vm := sb.current()
	var traffic uint64
	var verdict pressure.Verdict
	sb.locked(func() { traffic, verdict = sb.rest.watch.Traffic, sb.restraint.verdict })
	policy, usage := l.sleepPolicy(record), vm.Usage()
	unsettled, _, _ := l.launcher.Disks.Progress(record.Disks)
	if wanted := policy.Asked() || verdict.Sleep && !policy.Never; !wanted || unsettled || verdict.Action != "" || vm.Halted() || l.room.held() != nil {
		return microvm.ErrBusy
	}
	if err := l.launcher.Access.HoldNewFormats(); err != nil {
		return err
	}
	// Only a sleep in the place of a pause may have the room that is kept for those.
	var release func()
	var err error
	if most := usage.Capture + min(usage.Scratch, record.MemoryBytes); verdict.Sleep {
		release, err = l.launcher.Snapshots.ReserveForPause(ctx, "", most)
	} else {
		release, err = l.launcher.Snapshots.Reserve("", most)
	}
	if err != nil {
		return err
	}
	defer release()
	if err := vm.Sleep(ctx, traffic, policy.Slack); err != nil {
		return err
	}
	l.fellAsleep(sb, vm, usage.Private)
	return nil
}

// fellAsleep lends out the room of a VM that has no VMM, which had so much memory of its own.
func (l lifecycle) fellAsleep(sb *sandbox, vm *microvm.VM, used int64) {
	record, since := sb.get(), vm.AsleepSince()
	loan := &sleep.Loan{
		Tenant: record.Tenant, OfQuota: l.sleepPolicy(record).Asked(),
		Needs: admission.Needs{CPUs: float64(record.CPUs), Promised: float64(record.MemoryBytes), Used: float64(used)},
	}
	l.room.sleepers.Lend(loan)
	l.db.MeterSleep(record.Subject(), time.Since(since))
	sb.locked(func() {
		r := &sb.rest
		r.loan, r.since, r.problem, sb.restraint.verdict = loan, since, "", pressure.Verdict{}
		r.checkpointed = r.checkpointed && r.watch.OnErrand(since)
	})
	l.log.Debug("the sandbox sleeps", "sandbox", sb.id, "took", time.Since(since))
	l.tasks.Go(func() { l.wakeWhenWanted(sb, vm, loan) })
}

func (sb *sandbox) loan() *sleep.Loan {
	sb.mu.Lock()
	defer sb.mu.Unlock()
	return sb.rest.loan
}

// endSleep takes a sleeper's room back, if it has not got that yet. It is for a VM that has woken, or is
// to be given up.
func (r *recorder) endSleep(sb *sandbox) {
	if loan := sb.loan(); loan != nil {
		r.room.sleepers.Take(loan)
		r.db.MeterWake(sb.get().Subject())
		sb.locked(func() { sb.rest.loan = nil })
	}
}

// describeSleep fills in a view of the sandbox.
func (r *recorder) describeSleep(sb *sandbox, view *api.Sandbox) {
	sb.mu.Lock()
	loan, problem := sb.rest.loan, sb.rest.problem
	sb.mu.Unlock()
	if view.State != api.StateRunning {
		return
	}
	if view.Asleep, view.SleepProblem = loan != nil, problem; loan != nil {
		if refusal := r.room.sleepers.Refusal(loan); refusal != nil {
			view.SleepProblem = cmp.Or(problem, "it waits to wake: "+refusal.Error())
		}
	}
}
