package sandbox

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/state/ids"
	"github.com/kilnvm/kiln/node/internal/templates"
)

// Create returns once the new sandbox can run a command. If ctx ends first, nothing
// is left of it.
func (m *Manager) Create(ctx context.Context, tenant string, request api.CreateRequest) (api.Sandbox, error) {
	return m.CreateWithin(ctx, tenant, request, func(create func(id string) error) error { return create("") })
}

// A Within surrounds the making of a new sandbox, which it may refuse or give an id. It
// runs under the node's lock on the idempotency key, and not at all for a repeat.
type Within func(create func(id string) error) error

// CreateWithin is Create for a fleet.
func (m *Manager) CreateWithin(ctx context.Context, tenant string, request api.CreateRequest, within Within) (api.Sandbox, error) {
	if request.Template != "" && request.Checkpoint != nil {
		return api.Sandbox{}, api.Errorf(api.CodeInvalidRequest, "a sandbox starts from a template or from a checkpoint, not both")
	}
	if err := cmp.Or(checkLabels(request.Labels), CheckEnv(request.Env), m.Held()); err != nil {
		return api.Sandbox{}, err
	}
	created, err := m.once(ctx, tenant, request.IdempotencyKey, request, func(key state.Request) (created []api.Sandbox, err error) {
		err = within(func(id string) (err error) {
			created, err = m.create(ctx, tenant, id, key, request)
			return err
		})
		return created, err
	})
	if err != nil {
		return api.Sandbox{}, err
	}
	return created[0], nil
}

// origin opens what a create starts from, and returns the record that it implies.
func (m *Manager) origin(ctx context.Context, tenant string, request api.CreateRequest) (*state.Sandbox, source, func(), error) {
	if ref := request.Checkpoint; ref != nil {
		if request.Size != (api.Size{}) {
			return nil, source{}, nil, api.Errorf(api.CodeInvalidRequest, "a checkpoint fixes a sandbox's size; leave the CPUs, memory and disk out")
		}
		parent, checkpoint, release, err := m.holdCheckpoint(ctx, tenant, *ref)
		if err != nil {
			return nil, source{}, nil, err
		}
		defer release()
		from, releaseSource, err := m.openSource(ctx, parent, &checkpoint.Snapshot, request.Boot)
		return offspring(parent), from, releaseSource, err
	}
	t, s, release, err := m.Catalog.Open(ctx, templates.Want{
		Tenant: tenant, Template: cmp.Or(request.Template, api.DefaultTemplate), Size: request.Size, Boot: request.Boot, NoWait: request.NoWait,
	})
	if err != nil {
		return nil, source{}, nil, err
	}
	from, err := sourceOf(s, request.Boot)
	if err = cmp.Or(err, templates.CheckEgress(t, request.Egress)); err != nil {
		release()
	}
	return &state.Sandbox{
		Sandbox: api.Sandbox{
			Tenant: tenant, Template: t.Name, BuildID: t.BuildID, BakeID: t.Bake().ID, Size: t.Size, Secrets: t.Secrets,
			Access: api.Access{Egress: t.SandboxEgress},
		},
		Identity: microvm.Identity{Env: t.Env, User: t.User, Workdir: t.Workdir},
		Start:    t.Start, Kernel: t.Kernel,
	}, from, release, err
}

// offspring is what a new sandbox inherits from the one whose snapshot it starts from.
func offspring(parent *state.Sandbox) *state.Sandbox {
	return &state.Sandbox{
		Sandbox: api.Sandbox{
			Tenant: parent.Tenant, Template: parent.Template, BuildID: parent.BuildID, BakeID: parent.BakeID, Parent: parent.ID,
			Labels: parent.Labels, NodeLabels: parent.NodeLabels, Size: parent.Size, Lifecycle: parent.Lifecycle, Access: parent.Access, Secrets: parent.Secrets,
		},
		Identity: parent.Identity, Start: parent.Start, Kernel: parent.Kernel, Names: parent.Names,
		Store: state.StoreStatus{ParentBase: cmp.Or(newestUploaded(parent), parent.Store.Base, parent.Store.ParentBase)},
	}
}

// spawn makes count sandboxes like model, all or none, in room that u holds.
func (m *Manager) spawn(ctx context.Context, u *undo.Stack, model *state.Sandbox, from source, count int, started, committed crashpoint.Point) ([]api.Sandbox, error) {
	records, vms, undos := make([]*state.Sandbox, count), make([]*microvm.VM, count), make([]undo.Stack, count)
	var events []api.Event
	group, starting := errgroup.WithContext(ctx)
	group.SetLimit(2 * runtime.NumCPU())
	for i := range count {
		record := model.Clone()
		record.ID, record.Node, record.CreatedAt = cmp.Or(model.ID, ids.New(m.DB.NodeID)), m.DB.NodeID, m.now()
		record.Identity = record.Identity.Renamed(record.ID)
		renewIngress(record)
		records[i] = record
		u.Push(undos[i].Run)
		group.Go(func() (err error) {
			if err = cmp.Or(starting.Err(), m.openFence(starting, &undos[i], record)); err == nil {
				vms[i], err = m.launch(starting, &undos[i], record, from)
			}
			return err
		})
	}
	if err := cmp.Or(group.Wait(), ctx.Err()); err != nil {
		return nil, err
	}
	crashpoint.Reach(started)
	for _, record := range records {
		events = append(events, m.stamp(record, event(api.EventCreated, ""))...)
	}
	// Whoever learns of a sandbox from a listing or an event must find it.
	m.adding.RLock()
	defer m.adding.RUnlock()
	if err := m.DB.Save(records, events...); err != nil {
		return nil, err
	}
	u.Keep()
	crashpoint.Reach(committed)
	views := make([]api.Sandbox, count)
	for i, record := range records {
		views[i] = m.view(record)
		m.add(record, vms[i])
	}
	phase.End(ctx, "commit")
	return views, nil
}

// once runs create, unless sandboxes that were made with the same key still exist.
func (m *Manager) once(ctx context.Context, tenant, key string, body any, create func(state.Request) ([]api.Sandbox, error)) ([]api.Sandbox, error) {
	if key == "" {
		return create(state.Request{})
	}
	content, err := json.Marshal(body)
	if err != nil {
		return nil, err
	}
	request := state.Request{Key: fmt.Sprintf("%x", sha256.Sum256([]byte(tenant+"/"+key))), Body: fmt.Sprintf("%x", sha256.Sum256(content))}
	unlock, err := m.requests.Lock(ctx, request.Key)
	if err != nil {
		return nil, err
	}
	defer unlock()
	m.mu.Lock()
	earlier := slices.Clone(m.byRequest[request.Key])
	m.mu.Unlock()
	var views []api.Sandbox
	for _, sb := range earlier {
		switch record := sb.get(); {
		case record.State == state.Deleted:
		case record.Request != request:
			return nil, api.Errorf(api.CodeIdempotencyMismatch, "this idempotency key made the sandbox %s from a different request; use a new key", record.ID)
		default:
			views = append(views, m.view(record))
		}
	}
	if views != nil {
		return views, nil
	}
	return create(request)
}

func merge(under, over map[string]string) map[string]string {
	merged := map[string]string{}
	maps.Copy(merged, under)
	maps.Copy(merged, over)
	return merged
}

const (
	maxLabels                 = 64
	maxLabelKey, maxLabelText = 128, 1024
	maxEnvBytes               = 256 << 10
)

func checkLabels(labels map[string]string) error {
	if len(labels) > maxLabels {
		return api.Errorf(api.CodeInvalidRequest, "a sandbox has at most %d labels", maxLabels)
	}
	for key, value := range labels {
		if key == "" || strings.Contains(key, "=") || len(key) > maxLabelKey || len(value) > maxLabelText {
			return api.Errorf(api.CodeInvalidRequest, "label %.40q: a key has 1 to %d bytes and no =, and a value up to %d", key, maxLabelKey, maxLabelText)
		}
	}
	return nil
}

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
