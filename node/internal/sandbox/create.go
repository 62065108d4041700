package sandbox

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/sandbox/launch"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates"
)

// Create returns once the new sandbox can run a command. If ctx ends first, nothing
// is left of it.
func (m *Manager) Create(ctx context.Context, tenant string, request api.CreateRequest) (api.Sandbox, error) {
	return m.CreateAs(ctx, tenant, "", request)
}

// CheckCreate refuses a request that could never succeed. For a repeat, it returns the sandbox
// that this node has made.
func (m *Manager) CheckCreate(tenant string, request api.CreateRequest) (*api.Sandbox, error) {
	if request.Template != "" && request.Checkpoint != nil {
		return nil, api.Errorf(api.CodeInvalidRequest, "a sandbox starts from a template or from a checkpoint, not both")
	}
	if err := cmp.Or(state.CheckLabels(request.Labels), CheckEnv(request.Env), m.steps.room.held()); err != nil {
		return nil, err
	}
	earlier, err := m.madeBy(requestOf(tenant, request.IdempotencyKey, request))
	if earlier == nil {
		return nil, err
	}
	return &earlier[0], nil
}

// CreateAs is Create for a caller that has chosen the id. An empty one means any.
func (m *Manager) CreateAs(ctx context.Context, tenant, id string, request api.CreateRequest) (api.Sandbox, error) {
	ctx, timer := phase.Start(ctx)
	var opened, room undo.Stack
	defer opened.Run()
	defer room.Run()
	key := requestOf(tenant, request.IdempotencyKey, request)
	if err := m.lockRequest(ctx, &opened, key); err != nil {
		return api.Sandbox{}, err
	}
	if earlier, err := m.CheckCreate(tenant, request); earlier != nil || err != nil {
		return *cmp.Or(earlier, &api.Sandbox{}), err
	}
	model, from, err := m.origin(phase.Whole(ctx), &opened, tenant, request)
	if err != nil {
		return api.Sandbox{}, err
	}
	if len(request.Volumes) > 0 {
		if model.Mounts, err = m.volumes.Resolve(ctx, tenant, request.Volumes); err == nil {
			err = m.volumes.replay(ctx, tenant, model.Mounts)
		}
	} else {
		err = m.volumes.AdmitForks(ctx, model, 1)
	}
	if err != nil {
		return api.Sandbox{}, err
	}
	phase.End(ctx, "origin")
	from.Unmounted = len(request.Volumes) > 0
	from.Poolable = from.Memory != nil && !request.NoPool
	model.Labels, model.Lifecycle, model.Request = request.Labels, request.Lifecycle, key
	if model.Recover {
		model.CheckpointIntervalSeconds = cmp.Or(model.CheckpointIntervalSeconds, defaultRecoverySeconds)
	}
	if len(request.Placement.Labels) > 0 {
		model.NodeLabels = request.Placement.Labels
	}
	model.Identity.Env = merge(model.Identity.Env, request.Env)
	access := m.steps.launcher.Access
	if err := cmp.Or(access.Choose(ctx, model, request.Access), access.BindSecrets(ctx, model, request.Secrets)); err != nil {
		return api.Sandbox{}, err
	}
	t := m.steps.room.ticketFor(ctx)
	defer t.release()
	if err := t.await(ctx, model, 1); err != nil {
		return api.Sandbox{}, err
	}
	t.use(&room)
	model.ID = id
	records, err := m.steps.spawn(ctx, &room, model, from, 1, crashpoint.CreateStarted, crashpoint.CreateCommitted)
	if err != nil {
		return api.Sandbox{}, err
	}
	view := m.directory.view(records[0])
	m.created(view, timer.Phases)
	view.Phases = timer.Phases.String()
	return view, nil
}

// origin opens what a create starts from, until u is run, and returns the record that it implies.
func (m *Manager) origin(ctx context.Context, u *undo.Stack, tenant string, request api.CreateRequest) (_ *state.Sandbox, from launch.Source, err error) {
	if ref := request.Checkpoint; ref != nil {
		if len(request.Volumes) > 0 {
			return nil, from, api.Errorf(api.CodeInvalidRequest, "a sandbox that starts from a checkpoint has the volumes of that; leave them out")
		}
		want, err := m.holdCheckpoint(ctx, u, tenant, *ref)
		if err != nil {
			return nil, from, err
		}
		want.Boot = request.Boot
		if from, err = m.steps.launcher.OpenSource(ctx, u, want); err != nil {
			return nil, from, err
		}
		model := offspring(want.Record)
		model.Size, model.Hardware = from.Size, from.Hardware
		model, err = m.steps.resized(model, request.Size, startedBy(request.Boot))
		return model, from, err
	}
	t, s, release, err := m.catalog.Open(ctx, templates.Want{
		Tenant: tenant, Template: cmp.Or(request.Template, api.DefaultTemplate), Size: request.Size, Boot: request.Boot, Bays: len(request.Volumes) > 0, Lazy: true, NoWait: request.NoWait,
		Patience: admission.WaitOf(ctx).Left(),
	})
	if err != nil {
		return nil, from, err
	}
	u.Push(release)
	from, err = launch.SourceOf(s, request.Boot)
	return &state.Sandbox{
		Tenant: tenant, Template: t.Name, BuildID: t.BuildID, BakeID: t.Bake().ID, Size: t.Size, Secrets: t.Secrets, Access: api.Access{Egress: t.SandboxEgress},
		Identity: microvm.Identity{Env: t.Env, User: t.User, Workdir: t.Workdir}, Start: t.Start, Kernel: t.Kernel,
	}, from, cmp.Or(err, templates.CheckEgress(t, request.Egress))
}

// Fork makes copies of a sandbox from one capture. They hold their own links to the
// capture's files, and so need neither it nor the parent afterwards.
func (m *Manager) Fork(ctx context.Context, tenant, id string, request api.ForkRequest) (views []api.Sandbox, err error) {
	var opened, room undo.Stack
	defer opened.Run()
	defer room.Run()
	key, count := requestOf(tenant, request.IdempotencyKey, []any{id, request}), cmp.Or(request.Count, 1)
	if err := m.lockRequest(ctx, &opened, key); err != nil {
		return nil, err
	}
	if earlier, err := m.madeBy(key); earlier != nil || err != nil {
		return earlier, err
	}
	var model *state.Sandbox
	var from launch.Source
	t := m.steps.room.ticketFor(ctx)
	defer t.release()
	err = m.operateInTurn(ctx, t, tenant, id, func(ctx context.Context, steps lifecycle, sb *sandbox) (err error) {
		if model, err = steps.resized(offspring(sb.get()), request.Size, startedBy(request.Boot)); err != nil {
			return err
		}
		model.Labels, model.Request = merge(model.Labels, request.Labels), key
		model.TimeoutSeconds = cmp.Or(request.TimeoutSeconds, model.TimeoutSeconds)
		if err := cmp.Or(state.CheckLabels(model.Labels), sb.verifyOffer(ctx), m.volumes.AdmitForks(ctx, model, count)); err != nil {
			return err
		}
		if err := t.take(ctx, model, count); err != nil {
			return err
		}
		from, err = steps.fork(ctx, &opened, sb, model, request.Boot)
		return err
	})
	if err != nil {
		return nil, err
	}
	t.use(&room)
	records, err := m.steps.spawn(ctx, &room, model, from, count, crashpoint.ForkStarted, crashpoint.ForkCommitted)
	for _, record := range records {
		views = append(views, m.directory.view(record))
	}
	return views, err
}

// requestOf is zero for a request with no idempotency key.
func requestOf(tenant, key string, body any) state.Request {
	if key == "" {
		return state.Request{}
	}
	content, _ := json.Marshal(body)
	return state.Request{Key: fmt.Sprintf("%x", sha256.Sum256([]byte(tenant+"/"+key))), Body: fmt.Sprintf("%x", sha256.Sum256(content))}
}

// lockRequest holds back other requests with the same key, until u is run.
func (m *Manager) lockRequest(ctx context.Context, u *undo.Stack, request state.Request) error {
	if request.Key == "" {
		return nil
	}
	unlock, err := m.requests.Lock(ctx, request.Key)
	if err == nil {
		u.Push(unlock)
	}
	return err
}

// madeBy returns the sandboxes that were made with a request's key, and still exist.
func (m *Manager) madeBy(request state.Request) (views []api.Sandbox, err error) {
	for _, sb := range m.steps.table.madeWith(request.Key) {
		switch record := sb.get(); {
		case record.State == state.Deleted:
		case record.Request != request:
			return nil, api.Errorf(api.CodeIdempotencyMismatch, "this idempotency key made the sandbox %s from a different request; use a new key", record.ID)
		default:
			views = append(views, m.directory.view(record))
		}
	}
	return views, nil
}

func merge(under, over map[string]string) map[string]string {
	merged := map[string]string{}
	maps.Copy(merged, under)
	maps.Copy(merged, over)
	return merged
}

const (
	maxEnvBytes = 256 << 10
)

// CheckEnv refuses variables that no process could be given.
func CheckEnv(env map[string]string) error {
	total := 0
	for name, value := range env {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(value, "\x00") {
			return api.Errorf(api.CodeInvalidRequest, "variable %.40q: a name cannot be empty or hold =, and neither a name nor a value can hold NUL", name)
		}
		// Linux takes no single string of 128 KiB or more.
		if total += len(name) + len(value); total > maxEnvBytes || len(name)+len(value)+2 > 128<<10 {
			return api.Errorf(api.CodeTooLarge, "variables are limited to 128 KiB each and %d KiB together; put large values in a file", maxEnvBytes>>10)
		}
	}
	return nil
}
