package sandbox

import (
	"context"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Pause returns once the sandbox is on disk and its VM is gone, or with
// api.DurabilityStored once the store has it too. In a fleet that is the default.
func (m *Manager) Pause(ctx context.Context, tenant, id string, request api.PauseRequest) (api.Sandbox, error) {
	if err := m.checkWait(request.Wait); err != nil {
		return api.Sandbox{}, err
	}
	var paused *state.Sandbox
	sb, err := m.operate(ctx, tenant, id, func(ctx context.Context, sb *sandbox) error {
		err := m.pause(ctx, sb, request.DiskOnly, "")
		paused = sb.get()
		return err
	})
	if err == nil && (request.Wait == api.DurabilityStored || request.Wait == "" && m.inFleet()) {
		paused, err = m.awaitStored(ctx, sb, paused.Pause.ID, true)
	}
	if err != nil {
		return api.Sandbox{}, err
	}
	return m.view(paused), nil
}

func (sb *sandbox) setPausing(pausing bool) {
	sb.mu.Lock()
	defer sb.mu.Unlock()
	sb.pausing = pausing
}

// Resume returns once the sandbox can run a command.
func (m *Manager) Resume(ctx context.Context, tenant, id string, request api.ResumeRequest) (view api.Sandbox, err error) {
	var fetched undo.Stack
	defer fetched.Run()
	if err := m.approach(ctx, &fetched, tenant, id, request.Boot); err != nil {
		return view, err
	}
	_, err = m.operate(ctx, tenant, id, func(life context.Context, sb *sandbox) error {
		err := m.resume(phase.Carry(life, ctx), sb, request.Boot, "")
		view = m.view(sb.get())
		return err
	})
	return view, err
}

// notRunning explains why a sandbox's guest cannot be used.
func notRunning(record *state.Sandbox) error {
	switch record.State {
	case api.StatePaused:
		return api.Errorf(api.CodeSandboxPaused, "the sandbox is paused; resume it with `kiln resume %s`", record.ID)
	case api.StateFailed:
		if record.LostOn != "" {
			return comingBack(record.LostOn)
		}
		if record.Disks == "" {
			return api.Errorf(api.CodeSandboxFailed, "the sandbox has failed: %s; roll it back to a checkpoint, or delete it", record.Failure.Reason)
		}
		return api.Errorf(api.CodeSandboxFailed, "the sandbox has failed: %s; boot it from its disk (`kiln resume --boot %s`), roll it back to a checkpoint, or delete it",
			record.Failure.Reason, record.ID)
	default:
		return notFound(record.ID)
	}
}

// DropCache takes a paused sandbox's files out of the host's memory, so that its
// resume shows what one after a long time would cost.
func (m *Manager) DropCache(ctx context.Context, tenant, id string) error {
	_, err := m.operate(ctx, tenant, id, func(ctx context.Context, sb *sandbox) error {
		record := sb.get()
		if record.Pause == nil {
			return api.Errorf(api.CodeInvalidRequest, "only a paused sandbox's files can leave the cache, and this one is %s; pause it first", record.State)
		}
		s, release, err := m.open(ctx, record, record.Pause, false)
		if err != nil {
			return err
		}
		defer release()
		return s.DropCache()
	})
	return err
}
