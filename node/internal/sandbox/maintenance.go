package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/sandbox/shutdown"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Maintenance acts on all of a node's sandboxes, for the node's sake or a tenant's.
type Maintenance struct {
	steps     lifecycle
	taker     *taker
	uploader  *uploader
	directory *Directory

	draining keylock.Mutex
}

// Hold refuses every start of a VM with why, and puts off deadlines and uploads.
// Nil lifts the hold.
func (m *Maintenance) Hold(why *api.Error) { m.steps.room.hold.Store(why) }

// Ready returns why the node starts no VM whatever its room, or nil.
func (m *Maintenance) Ready() error { return cmp.Or(m.Held(), m.steps.room.gate.DiskFailure()) }

// Held returns the reason for the hold, if there is one.
func (m *Maintenance) Held() error { return m.steps.room.held() }

// PauseAll pauses the running sandboxes because the host is about to stop, and marks
// them for ResumeMarked. It tries them all.
func (m *Maintenance) PauseAll(ctx context.Context, progress shutdown.Progress) error {
	defer m.storeRecoverable(ctx)
	running := func(record *state.Sandbox) bool { return record.State == api.StateRunning }
	pauseWithHost := func(ctx context.Context, sb *sandbox) error {
		return m.steps.pause(ctx, sb, pause{reason: "the host is stopping", withHost: true})
	}
	var pauses []shutdown.Pause
	var starting []*sandbox
	for _, sb := range m.steps.table.all() {
		if record, vm := sb.current(); vm != nil {
			do := func() error {
				defer m.keepHalting(vm)()
				return m.operateIf(ctx, sb, running, pauseWithHost)
			}
			pauses = append(pauses, shutdown.Pause{Tenant: record.Tenant, Bytes: vm.Usage().Capture, Do: do})
		} else {
			starting = append(starting, sb) // for all that is known without its lock
		}
	}
	return errors.Join(shutdown.Run(ctx, pauses, progress), m.each(ctx, starting, running, pauseWithHost))
}

// keepHalting ends each wait for a guest that does not answer, so that no operation which is
// ahead of its pause lasts.
func (m *Maintenance) keepHalting(vm *microvm.VM) (stop func()) {
	ctx, stop := context.WithCancel(m.steps.tasks.life)
	m.steps.tasks.Go(func() {
		for retry.Sleep(ctx, guestPatience) == nil {
			_ = vm.Halt(ctx) // the pause reports a VMM that fails
		}
	})
	return stop
}

// stopPatience is how long a host that stops waits for the store.
const stopPatience = 30 * time.Second

// storeRecoverable uploads the pauses of sandboxes that recover, which other nodes would
// else bring back from an older checkpoint.
func (m *Maintenance) storeRecoverable(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, stopPatience)
	defer cancel()
	var group errgroup.Group
	group.SetLimit(runtime.NumCPU())
	for _, sb := range m.steps.table.all() {
		if record := sb.get(); record.Recover && record.Pause != nil && !m.uploader.snapshots.PrivateStore {
			group.Go(func() error {
				_, err := m.uploader.await(ctx, sb, record.Pause.ID, true)
				return unlessGone(err)
			})
		}
	}
	if err := group.Wait(); err != nil {
		m.steps.log.Warn("not every sandbox that recovers is stored", "error", err)
	}
}

// ResumeMarked resumes what PauseAll paused, and keeps trying while the node lacks
// room or its store. A sandbox that cannot run here stays paused and marked, for
// the host's next start.
func (m *Maintenance) ResumeMarked(ctx context.Context) {
	var lost sync.Map
	for backoff := (retry.Backoff{Next: time.Second, Max: time.Minute}); m.Held() == nil; {
		err := m.each(ctx, m.steps.table.all(), func(record *state.Sandbox) bool {
			_, hopeless := lost.Load(record.ID)
			return record.PausedWithHost() && !pausedForMemory(record) && !hopeless
		}, func(ctx context.Context, sb *sandbox) error {
			err := m.steps.resume(ctx, sb, api.ResumeRequest{}, "the host is back")
			if unlessGone(err) == nil || problem.From(err, api.CodeInternal).Status == http.StatusServiceUnavailable {
				return err
			}
			lost.Store(sb.id, true)
			m.steps.log.Error("a sandbox that was paused with the host stays paused", "sandbox", sb.id, "error", err)
			return nil
		})
		if err == nil {
			return
		}
		m.steps.log.Warn("cannot yet resume all that was paused with the host", "error", err)
		if backoff.Wait(ctx) != nil {
			return
		}
	}
}

// each is operateIf for many sandboxes, a few at a time.
func (m *Maintenance) each(ctx context.Context, all []*sandbox, wanted func(*state.Sandbox) bool, do func(context.Context, *sandbox) error) error {
	failures := make([]error, len(all))
	var group errgroup.Group
	group.SetLimit(runtime.NumCPU())
	for i, sb := range all {
		group.Go(func() error {
			failures[i] = m.operateIf(ctx, sb, wanted, do)
			return nil
		})
	}
	return errors.Join(group.Wait(), errors.Join(failures...))
}

// operateIf reads the record under the sandbox's lock, since a resume may be under way.
func (m *Maintenance) operateIf(ctx context.Context, sb *sandbox, wanted func(*state.Sandbox) bool, do func(context.Context, *sandbox) error) error {
	err := m.steps.exclusively(ctx, sb, func(life context.Context, sb *sandbox) error {
		if !wanted(sb.get()) || ctx.Err() != nil {
			return ctx.Err()
		}
		return do(life, sb)
	})
	if unlessGone(err) != nil {
		return fmt.Errorf("sandbox %s: %w", sb.id, err)
	}
	return nil
}

// Purge deletes a tenant's sandboxes. It leaves what they have in the store to the
// caller, and so works without the store and without the tenant's key. Once it has
// succeeded, none of them writes there again.
func (m *Maintenance) Purge(ctx context.Context, tenant string) error {
	var group errgroup.Group
	group.SetLimit(16)
	for _, sb := range m.steps.table.all() {
		if sb.get().Tenant == tenant {
			sb.end()
			group.Go(func() error { return m.purge(ctx, sb) })
		}
	}
	return group.Wait()
}

func (m *Maintenance) purge(ctx context.Context, sb *sandbox) error {
	err := m.steps.exclusively(ctx, sb, func(context.Context, *sandbox) error { return m.steps.delete(sb, "its tenant was deleted") })
	if sb.get().State != state.Deleted {
		return errors.Join(errors.New("cannot delete the sandbox "+sb.id), err)
	}
	if err := sb.storing.Lock(ctx); err != nil {
		return err
	}
	defer sb.storing.Unlock()
	return m.uploader.finish(ctx, sb)
}
