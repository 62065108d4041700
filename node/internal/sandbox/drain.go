package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Drained is what a drain has done with one sandbox.
type Drained struct {
	// Sandbox is as it now stands.
	Sandbox api.Sandbox
	// To is the node that runs it, if it has moved.
	To string
	// Err says why the loss of this node would still harm it.
	Err error
}

// A Mover has another node Resume a stored sandbox, and returns that node's id.
type Mover = func(context.Context, api.Sandbox) (node string, err error)

// Drain moves the running sandboxes to other nodes, and stores the paused ones. One that
// cannot move goes on here, and a failed one stays with its disk. report is called once for
// each, one call at a time. The caller must first keep new sandboxes away, and not by Hold.
//
// Drain fails only if it cannot try them all. If ctx ends, no sandbox is left half moved.
func (m *Maintenance) Drain(ctx context.Context, move Mover, report func(Drained)) error {
	if err := m.draining.Lock(ctx); err != nil {
		return err
	}
	defer m.draining.Unlock()
	var reporting sync.Mutex
	// A create that was under way at the cordon shows up in a later round.
	for seen, more := map[string]bool{}, true; more; {
		if err := errors.Join(ctx.Err(), m.Held()); err != nil {
			return err
		}
		more = false
		var group errgroup.Group
		group.SetLimit(runtime.NumCPU())
		for _, sb := range m.steps.table.all() {
			if seen[sb.id] {
				continue
			}
			seen[sb.id], more = true, true
			group.Go(func() error {
				if d := m.drain(ctx, sb, move); d.Sandbox.State != state.Deleted || d.Err != nil && len(sb.get().Mounts) > 0 {
					reporting.Lock()
					defer reporting.Unlock()
					report(d)
				}
				return nil
			})
		}
		_ = group.Wait()
	}
	return nil
}

// Move is Drain for one sandbox.
func (m *Maintenance) Move(ctx context.Context, tenant, id string, move Mover) Drained {
	if err := m.draining.Lock(ctx); err != nil {
		return Drained{Err: err}
	}
	defer m.draining.Unlock()
	sb, err := m.steps.table.find(ctx, tenant, id)
	if errors.Is(err, errNotHere) {
		err = movedTo("", "the sandbox has left this node")
	}
	if err != nil {
		return Drained{Err: err}
	}
	return m.drain(ctx, sb, move)
}

func (m *Maintenance) drain(ctx context.Context, sb *sandbox, move Mover) Drained {
	if sb.get().Serves {
		// The guests that use it wait, and have a node that takes sandboxes start another.
		err := m.steps.exclusively(ctx, sb, func(_ context.Context, sb *sandbox) error { return m.steps.delete(sb, "its node is being drained") })
		return Drained{Sandbox: m.directory.view(sb.get()), Err: cmp.Or(unlessGone(err), m.uploader.sync(ctx, sb))}
	}
	// All that can be stored ahead is, so the guest stands still for less long, and not
	// at all if the store is down.
	err := m.flush(ctx, sb)
	if record := sb.get(); err == nil && record.State == api.StateRunning {
		err = m.uploader.catalog.Store(ctx, record.Tenant, record.BakeID)
	}
	if err == nil {
		err = m.sendAhead(ctx, sb)
	}
	if record := sb.get(); err == nil && record.LostOn != "" {
		err = comingBack(record.LostOn) // and would then run here
	}
	if record := sb.get(); err != nil || record.State != api.StateRunning && !record.PausedWithHost() {
		return Drained{Sandbox: m.directory.view(record), Err: err}
	}
	paused, to, err := m.handOver(ctx, sb, move)
	if paused == nil {
		return Drained{Sandbox: m.directory.view(sb.get()), Err: err}
	}
	if err != nil {
		return m.takeBack(paused, err)
	}
	_ = m.uploader.sync(ctx, sb) // for its receipt, since the node may be switched off next
	view := paused.View()
	view.Node, view.State, view.ExpiresAt = to, api.StateRunning, time.Time{}
	return Drained{Sandbox: view, To: to}
}

// flush brings the store up to date with a sandbox, and makes sure that it answers.
func (m *Maintenance) flush(ctx context.Context, sb *sandbox) error {
	if err := m.uploader.begin(ctx, sb); err != nil {
		return err
	}
	// Rolling checkpoints may come faster than they go, so the steps are counted.
	for steps := len(sb.get().Snapshots()) + 2; steps > 0 && m.uploader.isBehind(sb.get()); steps-- {
		if err := m.uploader.sync(ctx, sb); err != nil {
			return err
		}
	}
	return m.steps.recheck(ctx, sb)
}

// handOver pauses a sandbox and has it resumed elsewhere, while calls to it wait. It
// returns the record of the pause, or nil if there is none of the node's own.
func (m *Maintenance) handOver(ctx context.Context, sb *sandbox, move Mover) (paused *state.Sandbox, to string, err error) {
	done := make(chan struct{})
	sb.moving.Store(&done)
	defer close(done)
	defer sb.moving.Store(nil)
	err = m.steps.exclusively(ctx, sb, func(ctx context.Context, sb *sandbox) (err error) {
		if sb.get().State == api.StateRunning {
			err = m.steps.pause(ctx, sb, pause{reason: "it is moving to another node", withHost: true})
		}
		if sb.get().PausedWithHost() {
			paused = sb.get()
		}
		return err
	})
	if paused == nil {
		if err == nil {
			err = m.flush(ctx, sb) // its tenant has just paused it
		}
		return nil, "", err
	}
	stored, err := m.uploader.await(ctx, sb, paused.Pause.ID, true)
	if err == nil {
		to, err = move(ctx, m.directory.view(stored))
	}
	if err == nil {
		_ = m.steps.recheck(m.steps.tasks.life, sb) // if this fails, the copy goes at its next use
	}
	return paused, to, err
}

// awaitMove returns when a sandbox has arrived, or is staying.
func (sb *sandbox) awaitMove(ctx context.Context) error {
	if done := sb.moving.Load(); done != nil {
		select {
		case <-*done:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// takeBack resumes a sandbox whose move has failed. The other node may have taken it and
// be about to put it back on offer, or even have resumed it and lost only its answer.
func (m *Maintenance) takeBack(paused *state.Sandbox, cause error) Drained {
	ctx, cancel := context.WithTimeout(m.steps.tasks.life, m.steps.launcher.Timeout)
	defer cancel()
	for {
		sb, err := m.taker.operate(ctx, paused.Tenant, paused.ID, func(ctx context.Context, sb *sandbox) error {
			return m.steps.recover(ctx, sb, &undo.Stack{})
		})
		if err == nil {
			view := m.directory.view(sb.get())
			return Drained{Sandbox: view, Err: fmt.Errorf("the sandbox is %s on node %s as before, since it could not move: %w", view.State, view.Node, cause)}
		}
		if api.CodeOf(err) == api.CodeSandboxNotFound {
			return Drained{Sandbox: tombstone(paused).View()}
		}
		if isMove(err) {
			if there, err := readStored(ctx, m.steps.owner, paused.Tenant, paused.ID); err == nil && there.owner.Is(owner.Held) && !there.Starting {
				return Drained{Sandbox: m.directory.view(there.Sandbox), To: there.owner.Node}
			}
			if retry.Sleep(ctx, 2*tick) == nil {
				continue
			}
		}
		fate := "resume it"
		if sb != nil && mayPass(err) {
			fate = "the node keeps trying"
		}
		return Drained{Sandbox: m.directory.view(paused), Err: fmt.Errorf("the sandbox could not move (%s), nor go on here as yet, so it is paused; %s: %w", cause.Error(), fate, err)}
	}
}
