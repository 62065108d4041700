// Package sandbox is the life cycle of sandboxes. This file has its steps, in the order of a
// life. The others take requests to them, and follow up in the store and the fleet.
//
// Every operation has the same form. It prepares what it needs beside what exists
// (a snapshot, a folder of disks, a VM), commits one record that names the new
// things, and only then removes the old. A crash therefore leaves a record that is
// whole, and things that no record names, which the next start sweeps away.
//
//	          pause                     the VM dies
//	paused ◄───────── running ────────────────────────► failed
//	       ─────────►         ◄────────────────────────
//	     resume, rollback        resume by boot, rollback
package sandbox

import (
	"cmp"
	"context"
	"errors"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/state"
)

// create makes a running sandbox of a template or a checkpoint. An empty id means any.
func (m *Manager) create(ctx context.Context, tenant, id string, key state.Request, request api.CreateRequest) ([]api.Sandbox, error) {
	model, from, release, err := m.origin(phase.Whole(ctx), tenant, request)
	if err != nil {
		return nil, err
	}
	defer release()
	phase.End(ctx, "origin")
	from.poolable = from.memory != nil && !request.NoPool
	model.Labels, model.Lifecycle, model.Request = request.Labels, request.Lifecycle, key
	if model.Recover {
		model.CheckpointIntervalSeconds = cmp.Or(model.CheckpointIntervalSeconds, defaultRecoverySeconds)
	}
	if len(request.Placement.Labels) > 0 {
		model.NodeLabels = request.Placement.Labels
	}
	model.Identity.Env = merge(model.Identity.Env, request.Env)
	if err := cmp.Or(m.chooseAccess(ctx, model, request.Access), m.chooseSecrets(ctx, model, request.Secrets)); err != nil {
		return nil, err
	}

	var u undo.Stack
	defer u.Run()
	if err := m.admit(&u, model, 1); err != nil {
		return nil, err
	}
	model.ID = id
	return m.spawn(ctx, &u, model, from, 1, crashpoint.CreateStarted, crashpoint.CreateCommitted)
}

// pause swaps the VM for a snapshot. Like resume, checkpoint and delete, it is for a caller
// that holds sb.operating.
func (m *Manager) pause(ctx context.Context, sb *sandbox, diskOnly bool, reason string) error {
	switch record := sb.get(); record.State {
	case api.StatePaused:
		if err := m.confirm(ctx, sb); err != nil || !m.inFleet() || !record.Pause.WithHost {
			return err
		}
		// The node's own pause becomes the caller's, and so lasts.
		next := record.Clone()
		next.Pause.WithHost, next.Pause.Stored, next.RetainedFrom = false, false, m.now()
		return m.commit(sb, change{record: next})
	case api.StateFailed:
		return notRunning(record)
	}
	sb.setPausing(true)
	defer sb.setPausing(false)
	var u undo.Stack
	defer u.Run()
	_, snapshot, err := m.capture(ctx, &u, sb, capture{diskOnly: diskOnly, last: true, captured: crashpoint.PauseCaptured})
	if err != nil {
		return err
	}
	crashpoint.Reach(crashpoint.PauseSealed)
	next := sb.get().Clone()
	snapshot.WithHost = reason == drained
	next.Disks, next.Pause, next.Names = "", &snapshot, m.names(sb)
	m.enter(next, api.StatePaused)
	if err := m.commit(sb, change{record: next, events: event(api.EventPaused, reason), committed: crashpoint.PauseCommitted}); err != nil {
		return err
	}
	u.Keep()
	return nil
}

// resume gives a paused sandbox a VM again, or boots the disk of a failed one.
func (m *Manager) resume(ctx context.Context, sb *sandbox, boot bool, reason string) error {
	var from source
	switch record := sb.get(); record.State {
	case api.StateRunning:
		return m.followFence(ctx, sb)
	case api.StateFailed:
		if !boot || record.Disks == "" {
			return notRunning(record)
		}
		from.disks = m.Disks.Dir(record.Disks)
	default:
		opened, release, err := m.openSource(ctx, record, record.Pause, boot || record.Pause.DiskOnly)
		if err != nil {
			return m.unlessMoved(ctx, sb, err)
		}
		defer release()
		from = opened
	}
	phase.End(ctx, "origin")
	return m.relaunch(ctx, sb, from, crashpoint.ResumeStarted, change{amend: keepPause, events: event(api.EventResumed, reason), committed: crashpoint.ResumeCommitted})
}

// Fork makes copies of a sandbox from one capture. They hold their own links to the
// capture's files, and so need neither it nor the parent afterwards.
func (m *Manager) Fork(ctx context.Context, tenant, id string, request api.ForkRequest) ([]api.Sandbox, error) {
	count := cmp.Or(request.Count, 1)
	return m.once(ctx, tenant, request.IdempotencyKey, []any{id, request}, func(key state.Request) ([]api.Sandbox, error) {
		var room, scratch undo.Stack // scratch is undone even after success
		defer scratch.Run()
		defer room.Run()
		var model *state.Sandbox
		var from source
		_, err := m.operate(ctx, tenant, id, func(ctx context.Context, sb *sandbox) (err error) {
			model = offspring(sb.get())
			model.Labels, model.Request = merge(model.Labels, request.Labels), key
			model.TimeoutSeconds = cmp.Or(request.TimeoutSeconds, model.TimeoutSeconds)
			if err := cmp.Or(checkLabels(model.Labels), m.confirm(ctx, sb)); err != nil {
				return err
			}
			if err := m.admit(&room, model, count); err != nil {
				return err
			}
			from, err = m.forkSource(ctx, &scratch, sb, request.Boot)
			model.Names = m.names(sb)
			return err
		})
		if err != nil {
			return nil, err
		}
		return m.spawn(ctx, &room, model, from, count, crashpoint.ForkStarted, crashpoint.ForkCommitted)
	})
}

// checkpoint fills in c's snapshot and adds c to the sandbox.
func (m *Manager) checkpoint(ctx context.Context, sb *sandbox, c *state.Checkpoint) (err error) {
	if err := m.Tenants.CheckStorage(sb.get().Tenant); err != nil {
		return err
	}
	var u undo.Stack
	defer u.Run()
	switch record := sb.get(); record.State {
	case api.StateRunning:
		_, c.Snapshot, err = m.capture(ctx, &u, sb, capture{captured: crashpoint.CheckpointCaptured})
	case api.StatePaused:
		c.Snapshot, err = m.copyPause(ctx, &u, sb)
	default:
		err = notRunning(record)
	}
	if err != nil {
		return err
	}
	next := sb.get().Clone()
	next.Checkpoints, next.Names = append(next.Checkpoints, *c), m.names(sb)
	events := []api.Event{{Type: api.EventCheckpointCreated, Checkpoint: c.ID}}
	if err := m.commit(sb, change{record: next, events: events, committed: crashpoint.CheckpointCommitted}); err != nil {
		return err
	}
	u.Keep()
	return nil
}

// Rollback replaces a sandbox by one of its checkpoints. If that fails, the sandbox
// is as it was.
func (m *Manager) Rollback(ctx context.Context, tenant, id string, request api.RollbackRequest) (view api.Sandbox, err error) {
	_, err = m.operate(ctx, tenant, id, func(ctx context.Context, sb *sandbox) error {
		c, err := findCheckpoint(sb.get(), request.Checkpoint)
		if err != nil {
			return m.unlessMoved(ctx, sb, err)
		}
		from, release, err := m.openSource(ctx, sb.get(), &c.Snapshot, request.Boot)
		if err != nil {
			return m.unlessMoved(ctx, sb, err)
		}
		defer release()
		events := []api.Event{{Type: api.EventRolledBack, Checkpoint: c.ID}}
		amend := func(next *state.Sandbox) { undoAfter(next, c.ID) }
		err = m.relaunch(ctx, sb, from, crashpoint.RollbackStarted, change{amend: amend, events: events, committed: crashpoint.RollbackCommitted})
		view = m.view(sb.get())
		return err
	})
	return view, err
}

// fail records the death of vm if it is still the sandbox's. It reports false if
// the record could not be written.
func (m *Manager) fail(sb *sandbox, vm *microvm.VM) bool {
	if _, current := sb.current(); current != vm {
		return true
	}
	err := m.exclusively(sb.life, sb, func(context.Context, *sandbox) error {
		record, current := sb.current()
		exit, ended := errors.AsType[*vmm.ExitError](vm.Slot.Process.Err())
		if current != vm || !ended {
			return nil
		}
		next := record.Clone()
		m.markFailed(next, api.Failure{Reason: exit.Reason, Console: exit.Console})
		return m.commit(sb, change{record: next, events: event(api.EventFailed, exit.Reason)})
	})
	if err != nil && sb.life.Err() == nil {
		m.Log.Error("cannot record a failure", "sandbox", sb.id, "error", err)
	}
	return err == nil
}

// delete leaves only a tombstone, until the store is rid of the sandbox too.
func (m *Manager) delete(sb *sandbox, reason string) error {
	if sb.moved.Load() {
		return m.forgetIfMoved(sb, errMoved)
	}
	if sb.get().State == state.Deleted {
		return notFound(sb.id)
	}
	// If the store answers, no other node can resume the sandbox once this returns.
	ctx, cancel := context.WithTimeout(m.life, deletePatience)
	defer cancel()
	if err := m.claim(ctx, sb); errors.Is(err, errNotHere) {
		return err
	}
	sb.end()
	deletion := func() change {
		return change{record: tombstone(sb.get()), events: event(api.EventDeleted, reason), committed: crashpoint.DeleteCommitted}
	}
	err := m.commit(sb, deletion())
	if err != nil {
		// On a full disk even the record cannot be written, until the sandbox's own
		// files have made room.
		record, vm := sb.current()
		if vm != nil {
			m.stop(vm)
		}
		m.Disks.Remove(record.Disks)
		for _, snapshot := range record.Snapshots() {
			m.Snapshots.Remove(snapshot.ID)
		}
		err = m.commit(sb, deletion())
	}
	crashpoint.Reach(crashpoint.DeleteStopped)
	return err
}
