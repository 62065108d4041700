package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Hold refuses every start of a VM with why, and puts off deadlines and uploads.
// Nil lifts the hold.
func (m *Manager) Hold(why *api.Error) { m.held.Store(why) }

// Held returns the reason for the hold, if there is one.
func (m *Manager) Held() error {
	if why := m.held.Load(); why != nil {
		return why
	}
	return nil
}

// PauseAll pauses the running sandboxes because the host is about to stop, and marks
// them for ResumeMarked. It tries them all.
func (m *Manager) PauseAll(ctx context.Context) error {
	defer m.storeRecoverable(ctx)
	return m.each(ctx, func(record *state.Sandbox) bool { return record.State == api.StateRunning },
		func(ctx context.Context, sb *sandbox) error {
			if err := m.pause(ctx, sb, false, "the host is stopping"); err != nil {
				return err
			}
			return m.note(sb, func(record *state.Sandbox) { record.Pause.WithHost = true })
		})
}

// stopPatience is how long a host that stops waits for the store.
const stopPatience = 30 * time.Second

// storeRecoverable uploads the pauses of sandboxes that recover, which other nodes would
// else bring back from an older checkpoint.
func (m *Manager) storeRecoverable(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, stopPatience)
	defer cancel()
	var group errgroup.Group
	group.SetLimit(runtime.NumCPU())
	for _, sb := range m.all() {
		if record := sb.get(); record.Recover && record.Pause != nil && !m.PrivateStore {
			group.Go(func() error {
				_, err := m.awaitStored(ctx, sb, record.Pause.ID, true)
				return unlessGone(err)
			})
		}
	}
	if err := group.Wait(); err != nil {
		m.Log.Warn("not every sandbox that recovers is stored", "error", err)
	}
}

func pausedWithHost(record *state.Sandbox) bool {
	return record.State == api.StatePaused && record.Pause.WithHost
}

// ResumeMarked resumes what PauseAll paused, and keeps trying while the node lacks
// room or its store. A sandbox that cannot run here stays paused and marked, for
// the host's next start.
func (m *Manager) ResumeMarked(ctx context.Context) {
	var lost sync.Map
	for wait := time.Second; m.Held() == nil; wait = min(2*wait, time.Minute) {
		err := m.each(ctx, func(record *state.Sandbox) bool {
			_, hopeless := lost.Load(record.ID)
			return pausedWithHost(record) && !hopeless
		}, func(ctx context.Context, sb *sandbox) error {
			err := m.resume(ctx, sb, false, "the host is back")
			if unlessGone(err) == nil || problem.From(err, api.CodeInternal).Status == http.StatusServiceUnavailable {
				return err
			}
			lost.Store(sb.id, true)
			m.Log.Error("a sandbox that was paused with the host stays paused", "sandbox", sb.id, "error", err)
			return nil
		})
		if err == nil {
			return
		}
		m.Log.Warn("cannot yet resume all that was paused with the host", "error", err)
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return
		}
	}
}

// each operates on the sandboxes that are wanted, a few at a time.
func (m *Manager) each(ctx context.Context, wanted func(*state.Sandbox) bool, do func(context.Context, *sandbox) error) error {
	all := m.all()
	failures := make([]error, len(all))
	var group errgroup.Group
	group.SetLimit(runtime.NumCPU())
	for i, sb := range all {
		group.Go(func() error {
			// The record is read under the lock, since a resume may be under way.
			err := m.exclusively(ctx, sb, func(life context.Context, sb *sandbox) error {
				if !wanted(sb.get()) || ctx.Err() != nil {
					return ctx.Err()
				}
				return do(life, sb)
			})
			if unlessGone(err) != nil {
				failures[i] = fmt.Errorf("sandbox %s: %w", sb.id, err)
			}
			return nil
		})
	}
	return errors.Join(group.Wait(), errors.Join(failures...))
}
