package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/sandbox/launch"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates"
)

// A Manager serves clients' requests to change or use a sandbox. It checks each, brings the
// sandbox here if that is on offer, runs a step of the life cycle, and waits for the store
// where the answer depends on it.
type Manager struct {
	// WakeInFleet, which a fleet sets, wakes a sandbox on whichever node first has room. If
	// that is another, the error is an owner.MovedError.
	WakeInFleet func(ctx context.Context, tenant, id string) error

	steps        lifecycle
	taker        *taker
	uploader     *uploader
	directory    *Directory
	volumes      *Volumes
	catalog      *templates.Catalog
	durability   api.Durability
	wakePatience time.Duration
	created      func(api.Sandbox, phase.List)

	requests keylock.Set // by idempotency key
}

// Pause returns once the sandbox is on disk and its guest runs no more, or with
// api.DurabilityStored once the store has it too.
func (m *Manager) Pause(ctx context.Context, tenant, id string, request api.PauseRequest) (api.Sandbox, error) {
	if err := m.checkWait(request.Wait); err != nil {
		return api.Sandbox{}, err
	}
	var paused *state.Sandbox
	timed, timer := phase.Start(ctx)
	sb, err := m.taker.operate(ctx, tenant, id, func(ctx context.Context, sb *sandbox) error {
		defer func() { paused = sb.get() }()
		switch record := sb.get(); record.State {
		case api.StateRunning:
			return m.steps.pause(phase.Carry(ctx, timed), sb, pause{diskOnly: request.DiskOnly})
		case api.StateFailed:
			return notRunning(record)
		}
		next := sb.get().Clone()
		if err := sb.verifyOffer(ctx); err != nil || !next.Pause.WithHost {
			return err
		}
		// The node's own pause becomes the caller's, and so lasts.
		next.Pause.WithHost, next.Pause.Stored, next.Pressure, next.RetainedFrom = false, false, nil, m.steps.now().UTC()
		if err := m.steps.commit(sb, change{record: next}); err != nil || !next.Store.Offered {
			return err
		}
		return publishChange(ctx, sb)
	})
	if err == nil && cmp.Or(request.Wait, m.durability) == api.DurabilityStored {
		paused, err = m.uploader.await(ctx, sb, paused.Pause.ID, true)
		phase.End(timed, "store")
	}
	if err != nil {
		return api.Sandbox{}, err
	}
	view := m.directory.view(paused)
	view.Phases = timer.Phases.String()
	return view, nil
}

// checkWait refuses a durability that the node cannot give.
func (m *Manager) checkWait(wait api.Durability) error {
	if wait == api.DurabilityStored && m.uploader.snapshots.PrivateStore {
		return api.Errorf(api.CodeInvalidRequest, "nothing on this node can be stored, since its store is in its own data folder and would be lost with it; "+
			"wait for local, or start the node with --store s3://BUCKET/PREFIX, or --store file://DIR on a disk that outlives the host")
	}
	return nil
}

// Resume returns once the sandbox can run a command.
func (m *Manager) Resume(ctx context.Context, tenant, id string, request api.ResumeRequest) (view api.Sandbox, err error) {
	ctx, timer := phase.Start(ctx)
	var fetched undo.Stack
	defer fetched.Run()
	t := m.steps.room.ticketFor(ctx)
	defer t.release()
	err = m.inTurn(ctx, t, id, func(steps lifecycle) error {
		if err := m.taker.takeToResume(ctx, &fetched, t, tenant, id, request); err != nil {
			return err
		}
		_, err := m.taker.operate(ctx, tenant, id, func(life context.Context, sb *sandbox) error {
			err := steps.resume(phase.Carry(life, ctx), sb, request, "")
			view = m.directory.view(sb.get())
			return err
		})
		return err
	})
	view.Phases = timer.Phases.String()
	return view, err
}

// Rollback replaces a sandbox by one of its checkpoints.
func (m *Manager) Rollback(ctx context.Context, tenant, id string, request api.RollbackRequest) (view api.Sandbox, err error) {
	t := m.steps.room.ticketFor(ctx)
	defer t.release()
	err = m.operateInTurn(ctx, t, tenant, id, func(ctx context.Context, steps lifecycle, sb *sandbox) error {
		err := steps.rollBack(ctx, sb, request.Checkpoint, request.Boot)
		if view = m.directory.view(sb.get()); err != nil || !sb.owner.CanBeTaken() {
			return err
		}
		return publishChange(ctx, sb) // lest a recovery take the rollback back
	})
	return view, err
}

// Delete removes a sandbox in any state, whatever is being done to it. Its VM and its files
// go even if the disk is full or the store is down.
func (m *Manager) Delete(ctx context.Context, tenant, id string) error {
	return m.deleteIf(ctx, tenant, id, m.taker.ifNoVolumeIsLost)
}

// deleteIf takes a sandbox from another node only if check allows that.
func (m *Manager) deleteIf(ctx context.Context, tenant, id string, check precondition) error {
	for {
		sb, err := m.taker.findOrTake(ctx, tenant, id, check)
		if err == nil {
			err = m.deleteHere(sb)
		} else if sb = m.steps.table.get(id); sb == nil || sb.get().Tenant != tenant || sb.owner.IsTaken() {
			return err
		}
		// A repeat finds the tombstone, and must not say that it is gone before the store does.
		switch record, waits := sb.get(), m.durability == api.DurabilityStored; {
		case record.State != state.Deleted || sb.owner.IsTaken():
		case len(record.Mounts) > 0 && (waits || m.uploader.snapshots.PrivateStore):
			if failure := m.uploader.sync(ctx, sb); failure != nil && waits {
				err = fmt.Errorf("the sandbox is deleted, and this node will keep trying to give its volumes back: %w", failure)
			}
		case waits:
			err = cmp.Or(publishChange(ctx, sb), err)
		}
		if !sb.owner.IsTaken() || unlessGone(err) != nil {
			return err
		}
	}
}

func (m *Manager) deleteHere(sb *sandbox) error {
	// From here on the sandbox is of no use, so the caller may not call it off.
	sb.end()
	var failure error // which exclusively would take for that of a step that a delete has interrupted
	err := m.steps.exclusively(m.steps.tasks.life, sb, func(context.Context, *sandbox) error {
		failure = m.steps.delete(sb, "")
		return failure
	})
	if errors.Is(err, errNotHere) {
		return err
	}
	return cmp.Or(failure, err)
}

// DropCache takes a paused sandbox's files out of the host's memory, so that its
// resume shows what one after a long time would cost.
func (m *Manager) DropCache(ctx context.Context, tenant, id string) error {
	var opened undo.Stack
	defer opened.Run()
	_, err := m.taker.operate(ctx, tenant, id, func(ctx context.Context, sb *sandbox) error {
		record := sb.get()
		if record.Pause == nil {
			return api.Errorf(api.CodeInvalidRequest, "only a paused sandbox's files can leave the cache, and this one is %s; pause it first", record.State)
		}
		s, err := m.steps.launcher.Open(ctx, &opened, launch.Want{Record: record, Snapshot: record.Pause, Boot: true})
		if err != nil {
			return err
		}
		m.steps.launcher.Pools.Standbys.Drop(s.Dir)
		return m.steps.launcher.Snapshots.Chill(s)
	})
	return err
}
