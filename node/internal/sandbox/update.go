package sandbox

import (
	"cmp"
	"context"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Update changes a sandbox's labels, life cycle and access.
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
		if request.RetentionSeconds != nil {
			next.RetentionSeconds, next.RetainedFrom = *request.RetentionSeconds, m.now()
		}
		set(&next.CheckpointIntervalSeconds, request.CheckpointIntervalSeconds)
		if next.Recover && next.CheckpointIntervalSeconds == 0 {
			return api.Errorf(api.CodeInvalidRequest, "the sandbox recovers from its rolling checkpoints, so their interval cannot be zero")
		}
		if request.TimeoutSeconds != nil && next.State == api.StateRunning {
			m.enter(next, api.StateRunning)
		}
		if err := m.chooseAccess(ctx, next, request.Access); err != nil {
			return err
		}
		view = m.view(next)
		if err := m.commit(sb, change{record: next, events: event(api.EventUpdated, "")}); err != nil {
			return err
		}
		_, vm := sb.current()
		if vm == nil {
			return nil
		}
		m.applyEgress(next, vm.Slot)
		return m.applyLimits(ctx, next, vm)
	})
	return view, err
}

func (m *Manager) chooseAccess(ctx context.Context, record *state.Sandbox, asked api.Access) error {
	return cmp.Or(m.chooseEgress(record, asked.Egress), chooseIngress(record, asked.Ingress), m.chooseLimits(record, asked.Limits),
		m.chooseHeaderRules(ctx, record, asked.HeaderRules))
}

func set[T any](field, value *T) {
	if value != nil {
		*field = *value
	}
}
