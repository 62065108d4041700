package sandbox

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/sandbox/access"
	"github.com/kilnvm/kiln/node/internal/sandbox/launch"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// lifecycle has the steps of a sandbox's life, in their order. Requests, deadlines and
// maintenance all go through them. But for spawn, the caller holds sb.operating.
//
// Every step has the same form. It prepares what it needs beside what exists (a snapshot, a
// folder of disks, a VM), commits one record that names the new things, and only then removes
// the old. A crash therefore leaves a record that is whole, and things that no record names,
// which the next start sweeps away.
//
//	          pause                     the VM dies
//	paused ◄───────── running ────────────────────────► failed
//	       ─────────►         ◄────────────────────────
//	     resume, rollback        resume by boot, rollback
type lifecycle struct {
	*recorder
	ticket *ticket // nil unless a client has asked for a start
}

// spawn makes count running sandboxes like model, all or none, in room that u holds.
func (l lifecycle) spawn(ctx context.Context, u *undo.Stack, model *state.Sandbox, from launch.Source, count int, started, committed crashpoint.Point) ([]*state.Sandbox, error) {
	sandboxes, records, undos := make([]*sandbox, count), make([]*state.Sandbox, count), make([]undo.Stack, count)
	opened := make([]undo.Stack, count)
	defer func() {
		for i := range opened {
			opened[i].Run()
		}
	}()
	group, starting := errgroup.WithContext(ctx)
	group.SetLimit(2 * runtime.NumCPU())
	for i := range count {
		record := model.Clone()
		record.ID, record.Node, record.CreatedAt = cmp.Or(model.ID, ids.New(l.db.NodeID)), l.db.NodeID, l.now().UTC()
		record.Identity = record.Identity.Renamed(record.ID)
		access.NewToken(record)
		sb := l.newSandbox(record)
		sandboxes[i], records[i] = sb, record
		u.Push(sb.end)
		u.Push(undos[i].Run)
		group.Go(func() error {
			if err := cmp.Or(starting.Err(), sb.owner.AwaitLease(starting)); errors.Is(err, owner.ErrNoLease) {
				return api.Errorf(api.CodeStoreUnavailable, "a sandbox that recovers cannot run while this node is out of touch with the store; try again, or leave recover out")
			} else if err != nil {
				return explainFence(err)
			}
			from := from
			if err := l.claimVolumes(starting, &undos[i], &opened[i], record, &from); err != nil {
				return err
			}
			vm, err := l.launcher.Start(starting, &undos[i], sb.guest(record), from)
			sb.locked(func() { sb.vm = vm })
			enter(record, api.StateRunning, l.now())
			return err
		})
	}
	if err := cmp.Or(group.Wait(), ctx.Err()); err != nil {
		return nil, err
	}
	crashpoint.Reach(started)
	if err := l.insert(sandboxes, api.Event{Type: api.EventCreated}, committed); err != nil {
		return nil, err
	}
	u.Keep()
	phase.End(ctx, "commit")
	return records, nil
}

// A pause says how and why a sandbox is paused.
type pause struct {
	diskOnly bool
	// reason is empty if the sandbox's tenant has asked for it. Any other pause may go over
	// the tenant's quota: the other choices are to lose the sandbox, or to let it run.
	reason string
	// withHost means that the sandbox is to run again as soon as it can.
	withHost bool
	// forMemory adds that it is to wait until the host has room.
	forMemory bool
}

// guestPatience is how long a pause that the node has decided on waits for the guest to sync its
// disk. No guest can put such a pause off.
const guestPatience = 5 * time.Second

// pause swaps a running sandbox's VM for a snapshot.
func (l lifecycle) pause(ctx context.Context, sb *sandbox, p pause) error {
	if sb.get().Serves {
		return l.delete(sb, p.reason)
	}
	sb.locked(func() { sb.pausing = true })
	defer sb.locked(func() { sb.pausing = false })
	if err := l.wakeToStop(ctx, sb, p.reason == ""); err != nil {
		return err
	}
	var u, claimed undo.Stack
	defer claimed.Run()
	defer u.Run()
	next := sb.get().Clone()
	c := capture{diskOnly: p.diskOnly, last: &claimed, captured: crashpoint.PauseCaptured}
	if p.reason != "" && !p.diskOnly {
		c.patience = guestPatience
	}
	_, s, err := l.capture(ctx, &u, sb, next, c)
	if err != nil {
		return err
	}
	crashpoint.Reach(crashpoint.PauseSealed)
	s.WithHost = p.withHost
	next.Disks, next.Pause = "", &s
	if enter(next, api.StatePaused, l.now()); p.forMemory {
		next.Pressure = &api.Pressure{Action: api.PressurePaused, Cause: api.PressureMemory, Since: s.Taken}
	}
	err = l.commit(sb, change{
		record: next, events: event(api.EventPaused, p.reason), overQuota: p.reason != "", standBy: p.reason == "" && !p.diskOnly, committed: crashpoint.PauseCommitted,
	})
	if phase.End(ctx, "commit"); err == nil {
		u.Keep()
	}
	return err
}

// resume gives a paused sandbox a VM again, or boots the disk of a failed one.
func (l lifecycle) resume(ctx context.Context, sb *sandbox, request api.ResumeRequest, reason string) (err error) {
	var opened undo.Stack
	defer opened.Run()
	// It may show as failed before its record does.
	if _, vm := sb.current(); vm != nil && sb.unsaved.Load() != nil {
		if err := l.commitDeath(sb, vm); err != nil {
			return err
		}
	}
	var from launch.Source
	record, boot := sb.get(), request.Boot
	if record.State == api.StateRunning {
		if err := cmp.Or(l.followFence(ctx, sb), l.letGo(ctx, sb)); err != nil {
			return err
		}
		return l.wake(ctx, sb)
	}
	resized, err := l.resumed(record, request)
	if err != nil {
		return err
	}
	if record.State == api.StateFailed {
		if !boot || record.Disks == "" {
			return notRunning(record)
		}
		if err := l.launcher.Disks.Settle(ctx, record.Disks); err != nil {
			return err
		}
		from = launch.Source{Disks: l.launcher.Disks.Dir(record.Disks), Size: record.Size, Hardware: record.Hardware}
	} else if from, err = l.launcher.OpenPause(ctx, &opened, launch.Want{Record: record, Boot: boot}); err != nil {
		_ = sb.verifyOffer(ctx) // the error may come of this node's copy being stale
		return err
	}
	phase.End(ctx, "origin")
	edit := func(next *state.Sandbox) {
		next.Size = resized.Size
		keepPause(next)
	}
	return l.restart(ctx, sb, from, edit, crashpoint.ResumeStarted, change{events: event(api.EventResumed, reason), committed: crashpoint.ResumeCommitted})
}

// restart gives a sandbox a new VM, in place of any that it has. edit changes its next record.
func (l lifecycle) restart(ctx context.Context, sb *sandbox, from launch.Source, edit func(*state.Sandbox), started crashpoint.Point, c change) (err error) {
	var u undo.Stack
	defer u.Run()
	old, planned := sb.get(), sb.get().Clone()
	if edit(planned); old.State == api.StateRunning {
		if err = l.awaitRoom(ctx, sb); err == nil {
			err = l.room.admitGrowth(&u, old, planned)
		}
	} else {
		err = l.admit(ctx, &u, planned)
	}
	if err != nil {
		return err
	}
	if record := sb.get(); record.Store.Offered {
		l.launcher.LoadAhead(&u, record.Tenant, from)
	}
	for _, step := range []func(context.Context) error{sb.owner.AwaitLease, sb.owner.Withdraw, sb.owner.Renew} {
		if err := step(ctx); err != nil {
			return explainFence(err)
		}
	}
	crashpoint.Reach(crashpoint.ResumeClaimed)
	phase.End(ctx, "claim")
	c.record = sb.get().Clone()
	edit(c.record)
	c.record.RestartedAt = l.now().UTC()
	if c.vm, err = l.launcher.Start(ctx, &u, sb.guest(c.record), from); err != nil {
		return err
	}
	enter(c.record, api.StateRunning, l.now())
	crashpoint.Reach(started)
	if err := l.commit(sb, c); err != nil {
		return err
	}
	u.Keep()
	phase.End(ctx, "commit")
	return nil
}

// fork opens what copies of a sandbox start from, until u is run. model is to be their record.
func (l lifecycle) fork(ctx context.Context, u *undo.Stack, sb *sandbox, model *state.Sandbox, boot bool) (launch.Source, error) {
	switch record := sb.get(); record.State {
	case api.StateRunning:
		s, _, err := l.capture(ctx, u, sb, model, capture{diskOnly: boot, scratch: true, captured: crashpoint.ForkCaptured})
		if err != nil {
			return launch.Source{}, err
		}
		return launch.SourceOf(s, boot)
	case api.StatePaused:
		return l.launcher.OpenSource(ctx, u, launch.Want{Record: record, Snapshot: record.Pause, Boot: boot})
	default:
		return launch.Source{}, notRunning(record)
	}
}

// checkpoint fills in c's snapshot and adds c to the sandbox.
func (l lifecycle) checkpoint(ctx context.Context, sb *sandbox, c *state.Checkpoint) (err error) {
	next := sb.get().Clone()
	if err := l.room.tenants.CheckStorage(next.Tenant); err != nil {
		return err
	}
	var u undo.Stack
	defer u.Run()
	switch next.State {
	case api.StateRunning:
		_, c.Snapshot, err = l.capture(ctx, &u, sb, next, capture{captured: crashpoint.CheckpointCaptured})
	case api.StatePaused:
		c.Snapshot, err = l.copyPause(ctx, &u, sb)
	default:
		err = notRunning(next)
	}
	if err != nil {
		return err
	}
	next.Checkpoints = append(next.Checkpoints, *c)
	err = l.commit(sb, change{record: next, events: []api.Event{{Type: api.EventCheckpointCreated, Checkpoint: c.ID}}, committed: crashpoint.CheckpointCommitted})
	if err == nil {
		u.Keep()
	}
	return err
}

// copyPause leaves a sandbox on offer, since off offer its pause would not survive this node.
func (l lifecycle) copyPause(ctx context.Context, u *undo.Stack, sb *sandbox) (state.Snapshot, error) {
	if err := sb.verifyOffer(ctx); err != nil {
		return state.Snapshot{}, err
	}
	var opened undo.Stack
	defer opened.Run()
	record := sb.get()
	s, err := l.launcher.Open(ctx, &opened, launch.Want{Record: record, Snapshot: record.Pause})
	if err != nil {
		return state.Snapshot{}, err
	}
	id, err := l.launcher.Snapshots.Copy(s)
	if err != nil {
		return state.Snapshot{}, err
	}
	u.Push(func() { l.launcher.Snapshots.Remove(id) })
	return state.Snapshot{ID: id, Taken: l.now().UTC(), DiskOnly: record.Pause.DiskOnly, Platform: record.Pause.Platform, Bytes: record.Pause.Bytes}, nil
}

// rollBack replaces a sandbox by one of its checkpoints. If that fails, it is as it was.
func (l lifecycle) rollBack(ctx context.Context, sb *sandbox, ref string, boot bool) error {
	var opened undo.Stack
	defer opened.Run()
	var from launch.Source
	c, err := findCheckpoint(sb.get(), ref)
	if err == nil {
		from, err = l.launcher.OpenSource(ctx, &opened, launch.Want{Record: sb.get(), Snapshot: &c.Snapshot, Boot: boot})
	}
	if err != nil {
		_ = sb.verifyOffer(ctx) // the error may come of this node's copy being stale
		return err
	}
	edit := func(next *state.Sandbox) {
		takeSizeOf(next, from)
		undoAfter(next, c.ID)
	}
	return l.restart(ctx, sb, from, edit, crashpoint.RollbackStarted,
		change{events: []api.Event{{Type: api.EventRolledBack, Checkpoint: c.ID}}, committed: crashpoint.RollbackCommitted})
}

func (l lifecycle) deleteCheckpoints(sb *sandbox, ids []string, reason string) error {
	c := change{record: sb.get().Clone()}
	c.record.Checkpoints = slices.DeleteFunc(c.record.Checkpoints, func(c state.Checkpoint) bool { return slices.Contains(ids, c.ID) })
	for _, id := range ids {
		c.events = append(c.events, api.Event{Type: api.EventCheckpointDeleted, Checkpoint: id, Reason: reason})
	}
	return l.commit(sb, c)
}

// delete leaves only a tombstone, until the store is rid of the sandbox too.
func (l lifecycle) delete(sb *sandbox, reason string) error {
	// If the store answers, no other node can resume the sandbox once this returns.
	ctx, cancel := context.WithTimeout(l.tasks.life, storePatience)
	defer cancel()
	if err := sb.owner.Withdraw(ctx); errors.Is(err, owner.ErrTaken) {
		return err
	}
	sb.end()
	last := tombstone(sb.get())
	if !l.room.tenants.Record(last.Tenant).Deleting {
		if err := l.keepVolumes(sb, last); err != nil {
			return err
		}
	}
	deletion := func() change {
		return change{record: last.Clone(), events: event(api.EventDeleted, reason), committed: crashpoint.DeleteCommitted}
	}
	err := l.commit(sb, deletion())
	if err != nil {
		// On a full disk even the record cannot be written, until the sandbox's own
		// files have made room.
		record, vm := sb.current()
		if record.Disks == last.Disks {
			_ = os.Remove(filepath.Join(l.launcher.Disks.Dir(record.Disks), vmm.DiskFile)) // its volumes stay
		} else {
			l.launcher.Teardown.Do(vm, record.Disks)
		}
		for _, s := range record.Snapshots() {
			l.launcher.Snapshots.Remove(s.ID)
		}
		if base := record.Store.Base; base != "" {
			l.launcher.Snapshots.Remove(base)
		}
		err = l.commit(sb, deletion())
	}
	crashpoint.Reach(crashpoint.DeleteStopped)
	return err
}
