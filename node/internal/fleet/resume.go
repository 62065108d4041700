package fleet

import (
	"context"
	"fmt"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/problem"
)

type resumption struct {
	sandboxRef
	Request api.ResumeRequest `json:"request"`
	// Wake means that traffic asks for it, and no client.
	Wake bool  `json:"wake,omitempty"`
	Turn *turn `json:"turn,omitempty"`
}

var resumeCall = call[resumption, started]{"resume", func(f *Fleet, ctx context.Context, r resumption) (s started, err error) {
	f.AwaitTenant(ctx, r.Tenant)
	arrived, err := f.expectArrival()
	if err != nil {
		return s, err
	}
	defer arrived()
	return pack(f.resumeHere(ctx, r))
}}

// resumeInTurnCall has a name of its own, as createInTurnCall has.
var resumeInTurnCall = call[resumption, started]{"resume-in-turn", func(f *Fleet, ctx context.Context, r resumption) (started, error) {
	f.AwaitTenant(ctx, r.Tenant)
	var arriving undo.Stack
	defer arriving.Run()
	return pack(f.resumeHere(f.inTurn(ctx, r.Turn, func() error {
		if f.Directory.Has(r.ID) { // a cordon is no reason to refuse one's own
			return nil
		}
		arrived, err := f.expectArrival()
		if err == nil {
			arriving.Push(arrived)
		}
		return err
	}), r))
}}

func (f *Fleet) resumeHere(ctx context.Context, r resumption) (api.Sandbox, error) {
	if r.Wake {
		return f.Sandboxes.Wake(ctx, r.Tenant, r.ID)
	}
	return f.Sandboxes.Resume(ctx, r.Tenant, r.ID, r.Request)
}

func isStored(s api.Sandbox) bool {
	return s.State == api.StatePaused && s.Durability == api.DurabilityStored
}

// Resume serves a resume that ToSandbox has brought to this node. A sandbox that the
// store has goes to another node if this one lacks it, is cordoned, or refuses.
// It waits for room as ctx says.
func (f *Fleet) Resume(ctx context.Context, tenant, id string, request api.ResumeRequest) (api.Sandbox, error) {
	return f.resume(ctx, resumption{sandboxRef: sandboxRef{tenant, id}, Request: request})
}

// Wake is Resume for a call to a sandbox's guest. If the sandbox then runs on another node,
// the error is an owner.MovedError, so that the call follows.
func (f *Fleet) Wake(ctx context.Context, tenant, id string) error {
	s, err := f.resume(ctx, resumption{sandboxRef: sandboxRef{tenant, id}, Wake: true})
	if err == nil && s.Node != f.self {
		return &owner.MovedError{Node: s.Node, Detail: fmt.Sprintf("the sandbox was woken on node %s, which had room; call again", s.Node)}
	}
	return err
}

func (f *Fleet) resume(ctx context.Context, r resumption) (api.Sandbox, error) {
	s, err := f.Directory.Get(ctx, r.Tenant, r.ID)
	if err != nil {
		return s, err
	}
	s.Size = r.Request.Over(s.Size)
	want := wantLike(s, r.Request.Boot || s.DiskOnly)
	want.Prefer = s.Node
	return f.startInTurn(ctx, start{
		want: want,
		now: func(ctx context.Context) (api.Sandbox, error) {
			if !isStored(s) {
				return f.resumeHere(ctx, r)
			}
			return f.resumeStored(ctx, s, r)
		},
		onlyPrefer: func(ctx context.Context) bool { // its upload may be under way
			if !f.Directory.Has(r.ID) {
				return false
			}
			s, err := f.Directory.Get(ctx, r.Tenant, r.ID)
			return err != nil || !isStored(s)
		},
		on: func(ctx context.Context, node string, t *turn) (api.Sandbox, error) {
			if t == nil {
				return unpack(resumeCall.on(ctx, f, node, r))
			}
			return unpack(resumeInTurnCall.on(ctx, f, node, resumption{r.sandboxRef, r.Request, r.Wake, t}))
		},
	})
}

func (f *Fleet) resumeStored(ctx context.Context, s api.Sandbox, r resumption) (api.Sandbox, error) {
	want := wantLike(s, r.Request.Boot || s.DiskOnly)
	if !f.Directory.Has(s.ID) {
		return f.placeResume(ctx, r, want, nil)
	}
	resumed, err := unpack(resumeCall.on(ctx, f, f.self, r))
	if !refused(err) {
		return resumed, err
	}
	want.Not = []string{f.self}
	resumed, placeErr := f.placeResume(ctx, r, want, err)
	if api.CodeOf(placeErr) == api.CodeNodeCordoned && f.State() == cluster.Cordoned {
		// No other node would have it, and a cordon is no reason to refuse one's own.
		return f.resumeHere(ctx, r)
	}
	return resumed, placeErr
}

// placeResume offers a stored sandbox to one node after another. Taking it is a
// conditional write, so it is safe to go on after a node that gave no answer.
func (f *Fleet) placeResume(ctx context.Context, r resumption, want cluster.Want, refusal error) (api.Sandbox, error) {
	for m := range f.Cluster.Place(ctx, want) {
		s, err := unpack(resumeCall.on(ctx, f, m.ID, r))
		if err == nil {
			f.hints.note(s.ID, s.Node)
		}
		if !refused(err) && api.CodeOf(err) != api.CodeNodeUnreachable {
			return s, err
		}
		if api.CodeOf(refusal) != api.CodeNodeCordoned || !f.Directory.Has(r.ID) {
			refusal = telling(refusal, err)
		}
	}
	return api.Sandbox{}, f.placementError(ctx, want, refusal)
}

// Move resumes a stored sandbox on another node, and returns that node's id.
func (f *Fleet) Move(ctx context.Context, s api.Sandbox) (string, error) {
	want := wantLike(s, s.DiskOnly)
	want.Not = []string{f.self}
	moved, err := f.placeResume(ctx, resumption{sandboxRef: sandboxRef{s.Tenant, s.ID}}, want, nil)
	return moved.Node, err
}

// coded gives an error the form in which it is a field of an answer.
func coded(err error) *api.Error {
	if err == nil {
		return nil
	}
	return problem.From(err, api.CodeInternal)
}
