package sandbox

import (
	"cmp"
	"context"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/sandbox/access"
	"github.com/kilnvm/kiln/node/internal/state"
)

// amend is operate for a change to a sandbox's record alone. If the store has anything of the
// sandbox that another node could start, it returns only once the change is there too.
func (m *Manager) amend(ctx context.Context, tenant, id string, f func(context.Context, *sandbox) error) error {
	_, err := m.taker.operate(ctx, tenant, id, func(ctx context.Context, sb *sandbox) error {
		before := sb.get()
		if err := sb.verifyOffer(ctx); err != nil {
			return err
		}
		if err := f(ctx, sb); err != nil {
			return err
		}
		usable := sb.owner.CanBeTaken() || newestUploaded(before) != "" || before.Store.Base != ""
		if status := sb.get().Store; !usable || status.Published == status.Version {
			return nil
		}
		return publishChange(ctx, sb)
	})
	return err
}

// Update changes a sandbox's size, labels, life cycle and access.
func (m *Manager) Update(ctx context.Context, tenant, id string, request api.UpdateRequest) (view api.Sandbox, err error) {
	if err := state.CheckLabels(request.Labels); err != nil {
		return view, err
	}
	if request.Boot && request.Size == (api.Size{}) {
		return view, api.Errorf(api.CodeInvalidRequest, "a boot is for taking a new size; give one")
	}
	control := m.steps.launcher.Access
	err = m.amend(ctx, tenant, id, func(ctx context.Context, sb *sandbox) error {
		record := sb.get()
		if request.IfRevision != "" && request.IfRevision != record.View().Revision {
			return api.Errorf(api.CodeRevisionMismatch, "the sandbox has been changed since its revision %.64q; read it again", request.IfRevision)
		}
		next := record.Clone()
		if request.Labels != nil {
			next.Labels = request.Labels
		}
		set(&next.TimeoutSeconds, request.TimeoutSeconds)
		set(&next.OnTimeout, request.OnTimeout)
		set(&next.IdleSeconds, request.IdleSeconds)
		set(&next.AutoResume, request.AutoResume)
		set(&next.SleepAfterSeconds, request.SleepAfterSeconds)
		next.TimerSlackSeconds = cmp.Or(request.TimerSlackSeconds, next.TimerSlackSeconds)
		if request.RetentionSeconds != nil {
			next.RetentionSeconds, next.RetainedFrom = *request.RetentionSeconds, m.steps.now().UTC()
		}
		set(&next.CheckpointIntervalSeconds, request.CheckpointIntervalSeconds)
		if next.Recover && next.CheckpointIntervalSeconds == 0 {
			return api.Errorf(api.CodeInvalidRequest, "the sandbox recovers from its rolling checkpoints, so their interval cannot be zero")
		}
		if request.TimeoutSeconds != nil && next.State == api.StateRunning {
			enter(next, api.StateRunning, m.steps.now())
		}
		if err := control.Choose(ctx, next, request.Access); err != nil {
			return err
		}
		// The size is what can fail halfway, so the rest has been checked and comes after it.
		if request.Size != (api.Size{}) {
			if err := m.steps.update(ctx, sb, request.Size, request.Boot); err != nil {
				return err
			}
			settings := next
			next = sb.get().Clone()
			next.Labels, next.Lifecycle, next.Access, next.RetainedFrom = settings.Labels, settings.Lifecycle, settings.Access, settings.RetainedFrom
			if request.TimeoutSeconds != nil {
				next.ExpiresAt = settings.ExpiresAt
			}
		}
		_, vm := sb.current()
		view = m.directory.view(next)
		if err := m.steps.commit(sb, change{record: next, events: event(api.EventUpdated, "")}); err != nil || vm == nil {
			return err
		}
		if request.SleepAfterSeconds != nil || request.TimerSlackSeconds != nil {
			vm.Want() // since its sleep was planned by the former ones
		}
		return control.Update(ctx, next, vm)
	})
	return view, err
}

func set[T any](field, value *T) {
	if value != nil {
		*field = *value
	}
}

// Grant returns a sandbox's tokens, new ones if rotate. It brings a sandbox here from the
// store, so that the tokens lead to it.
func (m *Manager) Grant(ctx context.Context, tenant, id string, rotate bool) (grant api.IngressGrant, err error) {
	if !rotate {
		sb, err := m.taker.findOrTake(ctx, tenant, id, m.taker.ifOffered)
		if err != nil {
			return grant, err
		}
		return grantOf(sb.get()), nil
	}
	err = m.amend(ctx, tenant, id, func(_ context.Context, sb *sandbox) error {
		next := sb.get().Clone()
		access.NewToken(next)
		grant = grantOf(next)
		return m.steps.commit(sb, change{record: next, events: event(api.EventUpdated, "")})
	})
	return grant, err
}

func grantOf(record *state.Sandbox) api.IngressGrant {
	return api.IngressGrant{Token: record.IngressToken, AgentToken: access.AgentToken(record)}
}
