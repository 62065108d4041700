package sandbox

import (
	"context"

	"github.com/kilnvm/kiln/api"
)

// Update changes a sandbox's labels and life cycle.
func (m *Manager) Update(ctx context.Context, tenant, id string, request api.UpdateRequest) (view api.Sandbox, err error) {
	if err := checkLabels(request.Labels); err != nil {
		return view, err
	}
	_, err = m.operate(ctx, tenant, id, func(ctx context.Context, sb *sandbox) error {
		if err := m.confirm(ctx, sb); err != nil {
			return err
		}
		next := sb.get().Clone()
		if request.Labels != nil {
			next.Labels = request.Labels
		}
		set(&next.TimeoutSeconds, request.TimeoutSeconds)
		set(&next.OnTimeout, request.OnTimeout)
		set(&next.IdleSeconds, request.IdleSeconds)
		set(&next.AutoResume, request.AutoResume)
		set(&next.CheckpointIntervalSeconds, request.CheckpointIntervalSeconds)
		if request.TimeoutSeconds != nil && next.State == api.StateRunning {
			m.enter(next, api.StateRunning)
		}
		view = next.View()
		return m.commit(sb, change{record: next, events: event(api.EventUpdated, "")})
	})
	return view, err
}

func set[T any](field, value *T) {
	if value != nil {
		*field = *value
	}
}
