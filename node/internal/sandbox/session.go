package sandbox

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A Session is one call's access to a running guest. While any is open, the sandbox
// is not idle. It does not stop a pause, which breaks the call.
type Session struct {
	*microvm.Agent

	sandbox *sandbox
	vm      *microvm.VM
}

// Use opens a session. It wakes a sandbox that sleeps, and resumes one that was made to be.
func (m *Manager) Use(ctx context.Context, tenant, id string) (*Session, error) {
	session, err := m.useRunning(ctx, tenant, id)
	if err != nil {
		return nil, err
	}
	if err := m.awaitWake(ctx, session); err != nil {
		session.Close()
		return nil, err
	}
	return session, nil
}

func (m *Manager) useRunning(ctx context.Context, tenant, id string) (*Session, error) {
	patiently := admission.WithWait(ctx, admission.For(m.wakePatience))
	if m.WakeInFleet == nil {
		return m.useHere(patiently, tenant, id)
	}
	if session, err := m.useHere(ctx, tenant, id); !admission.LacksRoom(err) {
		return session, err
	}
	if err := m.WakeInFleet(patiently, tenant, id); err != nil {
		return nil, err
	}
	return m.useHere(patiently, tenant, id)
}

func (m *Manager) useHere(ctx context.Context, tenant, id string) (session *Session, err error) {
	t := m.steps.room.ticketFor(ctx)
	defer t.release()
	t.wakes = true
	err = m.inTurn(ctx, t, id, func(steps lifecycle) (err error) {
		session, err = m.tryUse(ctx, steps, tenant, id)
		return err
	})
	return session, err
}

func (m *Manager) tryUse(ctx context.Context, steps lifecycle, tenant, id string) (*Session, error) {
	var fetched undo.Stack
	defer fetched.Run()
	sb, err := m.steps.table.find(ctx, tenant, id)
	if err == nil {
		if session := sb.openSession(); session != nil {
			return session, nil
		}
		if err := sb.awaitRelease(ctx); err != nil {
			return nil, err
		}
	} else if errors.Is(err, errNotHere) {
		// Only a sandbox that will run here is worth taking from the store.
		if s, err := readStored(ctx, m.steps.owner, tenant, id); err != nil {
			return nil, err
		} else if record := s.Sandbox; record.State == api.StatePaused && !wakesOnUse(record) {
			return nil, notRunning(record)
		}
		if err := m.taker.takeToResume(ctx, &fetched, steps.ticket, tenant, id, api.ResumeRequest{}); err != nil {
			return nil, err
		}
	}
	var session *Session
	_, err = m.taker.operate(ctx, tenant, id, func(ctx context.Context, sb *sandbox) error {
		if wakesOnUse(sb.get()) {
			if err := steps.resume(ctx, sb, api.ResumeRequest{}, "a request came"); err != nil {
				return err
			}
		}
		if err := m.steps.followFence(ctx, sb); err != nil {
			return err
		}
		if session = sb.openSession(); session != nil {
			return nil
		}
		if sb.get().State == api.StateRunning {
			return cmp.Or[error](sb.held(), errNoLease)
		}
		return notRunning(sb.get())
	})
	return session, err
}

func wakesOnUse(record *state.Sandbox) bool {
	return record.State == api.StatePaused && (record.AutoResume || record.Pause.WithHost)
}

// openSession returns nil unless the guest runs, and is to go on running.
func (sb *sandbox) openSession() *Session {
	sb.mu.Lock()
	defer sb.mu.Unlock()
	if sb.vm == nil || sb.pausing || sb.halted == sb.vm || sb.restraint.verdict.Halt || sb.owner.Fence() != nil {
		return nil
	}
	sb.calls++
	return &Session{sb.vm.Agent, sb, sb.vm}
}

// Close ends the session.
func (s *Session) Close() {
	s.sandbox.mu.Lock()
	defer s.sandbox.mu.Unlock()
	s.sandbox.calls--
	s.sandbox.lastUse = s.sandbox.recorder.now()
}

// Ended says what became of the guest, for a call that lost its connection. It is
// nil if the guest still runs.
func (s *Session) Ended(ctx context.Context) error {
	// A connection breaks a moment before the VMM's end is seen and recorded.
	lasting, cancel := s.vm.Bind(ctx)
	defer cancel()
	_ = retry.Sleep(lasting, 250*time.Millisecond)
	if s.vm.Slot.Process.Err() != nil {
		_ = s.sandbox.recorder.fail(s.sandbox, s.vm)
	}
	if record := s.sandbox.get(); s.sandbox.owner.IsTaken() || s.sandbox.moving.Load() != nil && record.State == api.StatePaused {
		return api.Errorf(api.CodeInterrupted, "the sandbox left this node during the call; call again")
	}
	switch record, vm := s.sandbox.current(); vm {
	case s.vm:
		if s.sandbox.life.Err() != nil && s.sandbox.recorder.tasks.life.Err() == nil {
			return notFound(record.ID)
		}
		if record = s.sandbox.orFailed(record); record.State == api.StateFailed {
			return notRunning(record)
		}
		return s.sandbox.held()
	case nil:
		return notRunning(record)
	default:
		return api.Errorf(api.CodeInterrupted, "the sandbox was rolled back, or paused and resumed, during the call")
	}
}

// Wake resumes a sandbox on this node as a call to its guest would.
func (m *Manager) Wake(ctx context.Context, tenant, id string) (api.Sandbox, error) {
	session, err := m.useHere(ctx, tenant, id)
	if err != nil {
		return api.Sandbox{}, err
	}
	defer session.Close()
	return m.directory.view(session.sandbox.get()), nil
}
