package sandbox

import (
	"cmp"
	"context"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/state"
)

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
			return err
		})
		if err != nil {
			return nil, err
		}
		return m.spawn(ctx, &room, model, from, count, crashpoint.ForkStarted, crashpoint.ForkCommitted)
	})
}

func (m *Manager) forkSource(ctx context.Context, scratch *undo.Stack, sb *sandbox, boot bool) (source, error) {
	switch record := sb.get(); record.State {
	case api.StateRunning:
		s, _, err := m.capture(ctx, scratch, sb, capture{diskOnly: boot, captured: crashpoint.ForkCaptured})
		if err != nil {
			return source{}, err
		}
		return sourceOf(s, boot)
	case api.StatePaused:
		from, release, err := m.openSource(ctx, record, record.Pause, boot)
		if err == nil {
			scratch.Push(release)
		}
		return from, err
	default:
		return source{}, notRunning(record)
	}
}
