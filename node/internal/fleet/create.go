package fleet

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/fleet/rpc"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// An order asks one node to admit a sandbox.
type order struct {
	Tenant  string            `json:"tenant"`
	Request api.CreateRequest `json:"request"`
	Key     string            `json:"key,omitempty"`
	// Claim means that other nodes may get the same order, so its key must be claimed.
	Claim bool  `json:"claim,omitempty"`
	Turn  *turn `json:"turn,omitempty"`
}

// started carries the phases that a sandbox's own JSON leaves out.
type started struct {
	Sandbox api.Sandbox `json:"sandbox"`
	Phases  string      `json:"phases,omitempty"`
}

func pack(s api.Sandbox, err error) (started, error) { return started{s, s.Phases}, err }

func unpack(s started, err error) (api.Sandbox, error) {
	s.Sandbox.Phases = s.Phases
	return s.Sandbox, err
}

var createCall = call[order, started]{"create", func(f *Fleet, ctx context.Context, o order) (started, error) {
	return pack(f.createHere(ctx, o))
}}

// createInTurnCall has a name of its own, since a node that knows no turns would ignore one.
var createInTurnCall = call[order, started]{"create-in-turn", createCall.do}

func (f *Fleet) createHere(ctx context.Context, o order) (s api.Sandbox, err error) {
	f.AwaitTenant(ctx, o.Tenant)
	o.Request.IdempotencyKey = o.Key
	ctx, _ = phase.Start(ctx)
	if o.Key != "" {
		unlock, err := f.keys.Lock(ctx, o.object())
		if err != nil {
			return s, err
		}
		defer unlock()
	}
	if earlier, err := f.Sandboxes.CheckCreate(o.Tenant, o.Request); earlier != nil || err != nil {
		return *cmp.Or(earlier, &s), err
	}
	var claimed, arriving undo.Stack
	defer claimed.Run()
	defer arriving.Run()
	id := ids.New(f.self)
	begin := func() error {
		if o.Claim {
			release, err := f.claim(ctx, o, id)
			if err != nil {
				return err
			}
			claimed.Push(release)
			phase.End(ctx, "claim")
		}
		if !api.HasLabels(f.Labels(), o.Request.Placement.Labels) {
			return api.Errorf(api.CodeNodeNotFound, "node %s does not have the labels %s; `kiln cluster ls` shows each node's", f.self, formatLabels(o.Request.Placement.Labels))
		}
		arrived, err := f.expectArrival()
		if err == nil {
			arriving.Push(arrived)
		}
		return err
	}
	if o.Turn != nil {
		ctx = f.inTurn(ctx, o.Turn, begin)
	} else if err := begin(); err != nil {
		return s, err
	}
	if s, err = f.Sandboxes.CreateAs(ctx, o.Tenant, id, o.Request); err == nil {
		claimed.Keep()
	}
	return s, err
}

// Create makes a sandbox on the node that the request names, or else on the first of a
// few well-placed ones that admits it. It waits for room as ctx says.
func (f *Fleet) Create(ctx context.Context, tenant string, request api.CreateRequest) (api.Sandbox, error) {
	o := order{Tenant: tenant, Request: request, Key: request.IdempotencyKey}
	o.Request.Placement.Node = "" // a repeat may name the same node otherwise
	s := start{on: func(ctx context.Context, node string, t *turn) (api.Sandbox, error) {
		if t == nil {
			return unpack(createCall.on(ctx, f, node, o))
		}
		o := o
		o.Turn = t
		return unpack(createInTurnCall.on(ctx, f, node, o))
	}}
	if request.Placement.Node != "" {
		node, err := f.Resolve(request.Placement.Node)
		if err != nil {
			return api.Sandbox{}, err
		}
		s.now = func(ctx context.Context) (api.Sandbox, error) { return s.on(ctx, node, nil) }
		s.want.Prefer, s.onlyPrefer = node, func(context.Context) bool { return true }
		return f.startInTurn(ctx, s)
	}
	o.Claim = o.Key != ""
	var err error
	if s.want, err = f.wantFor(ctx, tenant, request); err != nil && !o.Claim { // a repeat outlives its template
		return api.Sandbox{}, err
	}
	s.now = func(ctx context.Context) (api.Sandbox, error) { return f.place(ctx, o, s.want) }
	return f.startInTurn(ctx, s)
}

// place puts an order to one node after another.
func (f *Fleet) place(ctx context.Context, o order, want cluster.Want) (api.Sandbox, error) {
	var refusal error
	for m := range f.Cluster.Place(ctx, want) {
		storeDown := api.CodeOf(refusal) == api.CodeStoreUnavailable
		if storeDown && !m.Warm(want.Warm) {
			continue
		}
		s, next, err := f.createOn(ctx, m.ID, o)
		switch code := api.CodeOf(err); {
		case next:
			refusal = telling(refusal, err)
		case code == api.CodeStoreUnavailable && !storeDown:
			refusal = err // it may be cut off alone, or others may have the template
		case code == api.CodeCheckpointNotFound && refusal != nil, code == api.CodeSandboxNotFound && refusal != nil:
			return s, refusal // only the node that refused has the checkpoint
		default:
			return s, err
		}
	}
	if o.Claim && api.CodeOf(refusal) != api.CodeStoreUnavailable {
		// A fleet that is full must still answer a repeat.
		if s, err := f.repeat(ctx, o); !refused(err) {
			return s, err
		}
	}
	return api.Sandbox{}, f.placementError(ctx, want, refusal)
}

// telling chooses between two refusals: the first, unless only the second is worth a wait.
func telling(first, second error) error {
	if admission.LacksRoom(second) && !admission.LacksRoom(first) && api.CodeOf(first) != api.CodeStoreUnavailable {
		return second
	}
	return cmp.Or(first, second)
}

// createOn puts an order to one node. next says that another may be tried.
func (f *Fleet) createOn(ctx context.Context, node string, o order) (s api.Sandbox, next bool, err error) {
	for range maxTries {
		s, err = unpack(createCall.on(ctx, f, node, o))
		if lost, ok := errors.AsType[*rpc.Unreachable](err); ok {
			return s, !lost.Sent || o.Claim, err
		}
		if !o.Claim || api.CodeOf(err) != api.CodeSandboxElsewhere {
			return s, refused(err), err
		}
		if s, err = f.repeat(ctx, o); !refused(err) {
			return s, false, err
		}
	}
	return s, true, err
}

// refused reports that a node has done nothing, for a reason of its own. A start that
// fails is no refusal: tried everywhere, one bad template would busy the fleet.
func refused(err error) bool {
	p, ok := errors.AsType[*api.Error](err)
	return ok && p.Retry == api.RetryElsewhere && p.Status != http.StatusInternalServerError && p.Code != api.CodeSandboxElsewhere
}

func (f *Fleet) wantFor(ctx context.Context, tenant string, request api.CreateRequest) (cluster.Want, error) {
	want := cluster.Want{Labels: request.Placement.Labels}
	if ref := request.Checkpoint; ref != nil {
		parent, err := f.get(ctx, tenant, ref.Sandbox)
		if err != nil {
			return want, err
		}
		parent.Size = request.Over(parent.Size)
		want = wantLike(parent, request.Boot)
		if want.Prefer = parent.Node; request.Placement.Labels != nil {
			want.Labels = request.Placement.Labels
		}
		return want, nil
	}
	t, err := f.Templates.Find(ctx, tenant, cmp.Or(request.Template, api.DefaultTemplate))
	if err != nil {
		return want, err
	}
	want.Warm, want.Size = t.BuildID, request.Over(t.Size)
	if t.FromCheckpoint && !request.Boot {
		want.Platform = new(t.Bake().Platform) // no recipe can bake it for another
	}
	return want, nil
}

// wantLike is for a sandbox that starts from a snapshot of s.
func wantLike(s api.Sandbox, boot bool) cluster.Want {
	want := cluster.Want{Size: s.Size, Labels: s.NodeLabels, Warm: s.BuildID}
	if !boot {
		want.Platform = &s.Platform
	}
	return want
}

// placementError explains a placement that has failed, given the first refusal if there was one.
// The fleet has been tried, so its advice is never to go elsewhere.
func (f *Fleet) placementError(ctx context.Context, want cluster.Want, refusal error) error {
	labelled := func(m cluster.Member) bool {
		return api.HasLabels(m.Labels, want.Labels) && !slices.Contains(want.Not, m.ID)
	}
	fitting := func(m cluster.Member) bool { return labelled(m) && (want.Platform == nil || m.Fits(*want.Platform)) }
	var p *api.Error
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case refusal != nil:
		first := problem.From(refusal, api.CodeInternal)
		p = api.Errorf(first.Code, "no node that was tried took the sandbox: %s", first.Detail)
	case len(want.Labels) > 0 && f.members(labelled) == nil:
		return api.Errorf(api.CodeNodeNotFound, "no node that could take the sandbox has the labels %s; `kiln cluster ls` shows each node's", formatLabels(want.Labels))
	case f.members(labelled) != nil && f.members(fitting) == nil:
		p = api.Errorf(api.CodePlatformMismatch, "no node that could take the sandbox has the platform of its snapshot; add one, or give up the memory and boot from the disk (--boot, or \"boot\": true)")
	default:
		p = api.Errorf(api.CodeNoCapacity, "no node that could take the sandbox is ready; `kiln cluster ls` shows which are cordoned or down")
	}
	if p.Retry = api.RetryHere; p.Code == api.CodePlatformMismatch {
		p.Retry = api.RetryNever
	}
	return p
}

func isReady(m cluster.Member) bool { return m.Liveness == cluster.Alive && m.State == cluster.Ready }

func formatLabels(labels map[string]string) string {
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(labels)) {
		pairs = append(pairs, name+"="+labels[name])
	}
	text := strings.Join(pairs, ",")
	return strings.ToValidUTF8(text[:min(len(text), 200)], "")
}
