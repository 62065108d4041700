package sandbox

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/fair"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/sandbox/clock"
	"github.com/kilnvm/kiln/node/internal/sandbox/expiry"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
)

const (
	// tick is how often deadlines are looked at. They are in the records, since timers
	// would not outlast a restart.
	tick = 250 * time.Millisecond
	// restingPerTick gives each of 10,000 paused sandboxes a look every 25 s.
	restingPerTick = 100
	// storeAfter spares the store a pause that is resumed at once, and a sandbox that is
	// deleted at once.
	storeAfter = 2 * time.Second
	// recordsAtOnce bounds the ownership records that one job reads or writes at a time.
	recordsAtOnce = 8
)

// A housekeeper does what the clock, the store and the lease ask of sandboxes.
type housekeeper struct {
	steps    lifecycle
	uploader *uploader
	expiry   expiry.Policy
	clock    *clock.Clock
	// recordAll has the store told of each sandbox that lasts, so that one which is lost with
	// its node can be told from one that never was.
	recordAll bool

	// Tenants take turns at the uploads that nobody is waiting for, and at the writes of records.
	uploads, records *fair.Turns
}

// run looks at each tick at the sandboxes that run, are ahead of the store or have just
// changed. The rest have only deadlines of days, and take turns, so that a tick costs the
// same however many are paused.
func (k *housekeeper) run() {
	k.uploads, k.records = fair.NewTurns(snapshots.TransfersAtOnce()/2), fair.NewTurns(recordsAtOnce)
	table := k.steps.table
	var resting []*sandbox
	for retry.Sleep(k.steps.tasks.life, tick) == nil {
		k.clock.Read() // so that a jump is dated closely
		if k.steps.room.held() != nil {
			continue
		}
		if len(resting) == 0 {
			resting = table.all()
		}
		for range min(len(resting), restingPerTick) {
			table.markChanged(resting[0])
			resting = resting[1:]
		}
		for _, sb := range table.takeChanged() {
			if k.visit(sb) {
				table.markChanged(sb)
			}
		}
	}
}

// visit starts the chores that are due, and reports whether to look again soon.
func (k *housekeeper) visit(sb *sandbox) bool {
	life := k.steps.tasks.life
	k.visitFence(sb)
	due := k.due(sb) != nil
	if due {
		sb.start(&sb.chores.lifecycle, func() error { return k.steps.exclusively(sb.life, sb, k.doDue) })
	}
	record := sb.get()
	unrecorded := k.recordAll && !record.Store.Begun && record.State != state.Deleted
	if unrecorded && k.steps.now().Sub(record.CreatedAt).Abs() > storeAfter {
		sb.start(&sb.chores.store, func() error { return k.uploader.begin(life, sb) })
	}
	if k.uploader.volumesAreDue(sb) {
		sb.start(&sb.chores.save, func() error {
			done, err := k.uploads.Wait(life, record.Tenant)
			if err != nil {
				return err
			}
			defer done()
			return k.uploader.saveVolumes(sb.life, sb)
		})
	}
	behind := k.uploader.isBehind(record) || sb.owner.IsTaken()
	if next := k.uploader.next(record); behind && (next == nil || k.steps.now().Sub(next.Taken) > storeAfter) {
		turns := k.uploads
		if next == nil {
			turns = k.records // which wait for no snapshot
		}
		sb.start(&sb.chores.store, func() error {
			done, err := turns.Wait(life, record.Tenant)
			if err != nil {
				return err
			}
			defer done()
			return k.uploader.sync(life, sb)
		})
	}
	return due || behind || unrecorded || record.State == api.StateRunning
}

// visitFence stops a guest whose fence has shut, and lets it go on once that can be opened.
func (k *housekeeper) visitFence(sb *sandbox) {
	var vm, halted *microvm.VM
	sb.locked(func() { vm, halted = sb.vm, sb.halted })
	shut := sb.owner.Fence() != nil
	if _, held := k.steps.owner.Term(); vm == nil || halted != vm && !shut || halted == vm && !held {
		return
	}
	if shut {
		k.steps.launcher.Access.Egress.Cut(vm.Slot)
	}
	sb.start(&sb.chores.fence, func() error {
		if err := k.steps.exclusively(k.steps.tasks.life, sb, k.steps.followFence); !errors.Is(err, errNoLease) && !errors.Is(err, errNoFleet) {
			return err
		}
		return nil
	})
}

// doDue decides anew, since the sandbox may have changed while the lock was awaited.
func (k *housekeeper) doDue(ctx context.Context, sb *sandbox) error {
	if do := k.due(sb); do != nil {
		return do(ctx)
	}
	return nil
}

// due returns the step that a sandbox's deadlines or its tenant's standing now ask for, if any.
func (k *housekeeper) due(sb *sandbox) func(context.Context) error {
	sb.mu.Lock()
	defer sb.mu.Unlock()
	l, record, now := k.steps, sb.record, k.clock.Read()
	if sb.owner.IsTaken() || sb.moving.Load() != nil {
		return nil
	}
	tenant, running := l.room.tenants.Record(record.Tenant), record.State == api.StateRunning
	expired := k.expiry.DeadlineOf(record, tenant).Passed(now)
	passed := func(since time.Time, limit int64) bool {
		return running && limit > 0 && l.now().Sub(since) >= seconds(limit)
	}
	switch {
	case record.Serves && record.State != state.Deleted && (!running || sb.calls == 0 && l.now().Sub(sb.lastUse) >= serverIdle):
		return func(context.Context) error {
			_, err := l.retireServer(sb, "it was idle")
			return err
		}
	case tenant.Suspended && running:
		return func(ctx context.Context) error { return l.pause(ctx, sb, pause{reason: "its tenant is suspended"}) }
	case tenant.Suspended:
		return k.clearDate(sb, record)
	case expired && running && (record.OnTimeout == api.OnTimeoutPause || record.OnTimeout == api.OnTimeoutPauseDisk):
		// A guest that is held cannot sync its disk, so its memory is kept.
		p := pause{diskOnly: record.OnTimeout == api.OnTimeoutPauseDisk && !sb.restraint.verdict.Halt, reason: expiry.TimedOut}
		return func(ctx context.Context) error { return l.pause(ctx, sb, p) }
	case expired && running:
		return func(context.Context) error { return l.delete(sb, expiry.TimedOut) }
	case expired:
		return func(context.Context) error { return l.delete(sb, expiry.RetentionEnded) }
	case record.LostOn != "" || sb.mustRun && record.PausedWithHost():
		return func(ctx context.Context) error { return l.recover(ctx, sb, &undo.Stack{}) }
	case running && sb.owner.Fence() != nil:
		return nil
	case running && record.Resizing && !sb.restraint.verdict.Halt:
		return func(ctx context.Context) error { return l.finishResize(ctx, sb) }
	case sb.calls == 0 && passed(sb.lastUse, record.IdleSeconds):
		return func(ctx context.Context) error { return k.pauseIdle(ctx, sb) }
	}
	if doomed := k.expiry.Thin(record, now.Since); doomed != nil {
		return func(context.Context) error { return l.deleteCheckpoints(sb, doomed, "thinned with age") }
	}
	// A recovery can use only what is stored, so a backlog would make it lose more.
	unchanged := sb.rest.loan != nil && sb.rest.checkpointed
	if passed(sb.chores.lastRolling, record.CheckpointIntervalSeconds) && !unchanged && (!record.Recover || k.uploader.next(record) == nil) {
		return func(ctx context.Context) error { return k.roll(ctx, sb) }
	}
	return k.clearDate(sb, record)
}

// roll takes a rolling checkpoint. A sleeper that has no timer needs no other until something wakes it.
func (k *housekeeper) roll(ctx context.Context, sb *sandbox) error {
	_, vm := sb.current()
	still := vm.Asleep() && vm.Due().IsZero()
	err := k.steps.checkpoint(ctx, sb, &state.Checkpoint{Rolling: true})
	sb.locked(func() { sb.chores.lastRolling, sb.rest.checkpointed = k.steps.now(), still && err == nil })
	return err
}

// clearDate returns the step that puts state.Never in a record that has another date.
func (k *housekeeper) clearDate(sb *sandbox, record *state.Sandbox) func(context.Context) error {
	if !record.Stopped() || record.ExpiresAt.Equal(state.Never) {
		return nil
	}
	return func(context.Context) error { return k.steps.commit(sb, change{record: sb.get().Clone()}) }
}

// pauseIdle never breaks a call: once new ones are held back, it looks again.
func (k *housekeeper) pauseIdle(ctx context.Context, sb *sandbox) error {
	var idle bool
	if sb.locked(func() { idle, sb.pausing = sb.calls == 0, sb.calls == 0 }); !idle {
		return nil
	}
	return k.steps.pause(ctx, sb, pause{reason: "it was idle"})
}

// recheckEachTerm ends the copies that others have taken or deleted while this node was out
// of touch, which is before each new term of its lease.
func (k *housekeeper) recheckEachTerm() {
	life := k.steps.tasks.life
	for checked, wait := uint64(0), tick; retry.Sleep(life, wait) == nil; {
		term, held := k.steps.owner.Term()
		if wait = tick; !held || term == checked || k.steps.room.held() != nil {
			continue
		}
		var running, resting []*sandbox
		for _, sb := range k.steps.table.all() {
			if sb.get().State == api.StateRunning {
				running = append(running, sb)
			} else {
				resting = append(resting, sb)
			}
		}
		var group errgroup.Group
		group.SetLimit(recordsAtOnce)
		for _, sb := range append(running, resting...) {
			group.Go(func() error { return unlessGone(k.steps.recheck(life, sb)) })
		}
		if err := group.Wait(); err == nil {
			checked = term
		} else if wait = 6 * retryAfter; life.Err() == nil {
			k.steps.log.Warn("cannot check that every sandbox is still this node's; trying again", "error", err)
		}
	}
}
