package fleet

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/fleet/rpc"
	"github.com/kilnvm/kiln/node/internal/network/inbound"
	"github.com/kilnvm/kiln/node/internal/sandbox"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

const (
	// maxHops bounds how often a request is forwarded. All hops but the last may follow
	// a guess.
	maxHops = 3
	// maxTries bounds how often one node looks for a sandbox that keeps moving.
	maxTries = 4
)

// A Target is the sandbox that a request is for.
type Target struct {
	ID string
	// Tenant is empty for a request that has not been let in, as one to a port cannot be
	// by a node that lacks the sandbox. Opens then says whether the store's record lets it in.
	Tenant string
	Opens  func(ctx context.Context, tenant string) bool
	// Wakes means that the request resumes a sandbox that has api.Lifecycle.AutoResume.
	Wakes bool

	client string // whose turn a look in the store takes, if there is no tenant
}

// ToSandbox has a sandbox's node serve a request. If that is this node, or there is none,
// it calls here, with the tenant as which the request is let in, if any. here returns an
// error only if it has not answered, and so does ToSandbox. After an owner.MovedError,
// here must leave r as it was, for the next node.
func (fw *Forwarder) ToSandbox(w http.ResponseWriter, r *http.Request, t Target, here func(tenant string) error) error {
	t.client = inbound.ClientOf(r.RemoteAddr)
	err := fw.toSandbox(w, r, t, here)
	if p := coded(err); t.Tenant == "" && p != nil && p.Status >= http.StatusInternalServerError && p.Status != http.StatusBadGateway {
		// Anyone can ask, so the addresses of nodes and the store's words are left out.
		p.Detail = "the fleet cannot reach or start the sandbox now; try again, or ask for it through the API to learn why"
		return p
	}
	return err
}

func (fw *Forwarder) toSandbox(w http.ResponseWriter, r *http.Request, t Target, here func(tenant string) error) (err error) {
	f, ctx := fw.fleet, r.Context()
	if !ids.Valid(t.ID) || len(via(ctx)) >= maxHops {
		return here(t.Tenant)
	}
	var lost *rpc.Unreachable
	for try := range maxTries {
		node, tenant := "", t.Tenant
		if try == 0 {
			node = f.guess(ctx, t.ID)
		}
		if node == "" {
			if node, tenant, err = f.find(ctx, t, lost); err != nil {
				return err
			}
		}
		if node == f.self {
			if err = here(tenant); !isMove(err) {
				return err
			}
			continue
		}
		err = fw.forward(w, r, node, func(by string) { f.hints.note(t.ID, by) })
		if lost, _ = errors.AsType[*rpc.Unreachable](err); lost == nil || lost.Sent {
			return err
		}
	}
	return err
}

// guess names another node that is likely to have a sandbox, or none. It asks nobody.
func (f *Fleet) guess(ctx context.Context, id string) string {
	if f.Directory.Has(id) || len(via(ctx)) >= maxHops-1 {
		return ""
	}
	if node := f.hints.get(id); node != f.self && f.up(node) && !slices.Contains(via(ctx), node) {
		return node
	}
	return ""
}

// find names the node that should serve a request, by the sandbox's record here or in the
// store. lost, if not nil, is the failure to reach the last node that was tried.
func (f *Fleet) find(ctx context.Context, t Target, lost *rpc.Unreachable) (node, tenant string, err error) {
	at, tenant, err := f.locate(ctx, t)
	switch {
	case err != nil && lost != nil:
		return "", "", lost // the sandbox may well be there
	case t.Tenant == "" && api.CodeOf(err) == api.CodeSandboxNotFound:
		return f.self, "", nil // to be refused as a wrong token is
	case err != nil && f.Directory.Has(t.ID):
		return f.self, t.Tenant, nil
	case err != nil:
		return "", "", err
	}
	reachable := at.Node != f.self && f.up(at.Node) && (lost == nil || lost.Node != at.Node)
	switch {
	case at.Place == sandbox.Here:
	case reachable:
		f.hints.note(t.ID, at.Node)
		return at.Node, "", nil
	case at.Place == sandbox.Elsewhere && lost != nil:
		return "", "", lost
	}
	if t.Tenant == "" && !t.Opens(ctx, tenant) {
		return f.self, "", nil
	}
	if err := inbound.Admit(ctx, tenant); err != nil {
		return "", "", err
	}
	if s := at.Sandbox; t.Wakes && s.AutoResume && isStored(s) {
		s, err = f.resumeStored(ctx, s, resumption{sandboxRef: sandboxRef{tenant, t.ID}, Wake: true})
		if isMove(err) {
			return f.self, tenant, nil // it lost a race, and here will say so too
		}
		if !admission.LacksRoom(err) { // for which the call will wait
			return s.Node, tenant, err
		}
	}
	if self, _ := f.Cluster.Member(f.self); at.Place == sandbox.Stored && !self.Fits(at.Sandbox.Platform) {
		// A fork or a rollback needs a node of the sandbox's platform.
		for _, node := range f.members(func(m cluster.Member) bool { return isReady(m) && m.Fits(at.Sandbox.Platform) }) {
			if lost == nil || lost.Node != node {
				return node, "", nil
			}
		}
	}
	return f.self, tenant, nil
}

func (f *Fleet) locate(ctx context.Context, t Target) (at sandbox.Whereabouts, tenant string, err error) {
	if tenant = t.Tenant; tenant == "" {
		if f.Directory.Has(t.ID) {
			return at, "", api.Errorf(api.CodeSandboxNotFound, "the request was not let in")
		}
		if tenant, err = f.tenantOf(ctx, t); err != nil {
			return at, "", err
		}
	}
	at, err = f.Directory.Locate(ctx, tenant, t.ID)
	return at, tenant, err
}

func (f *Fleet) tenantOf(ctx context.Context, t Target) (string, error) {
	done, err := f.lookups.Wait(ctx, t.client)
	if err != nil {
		return "", err
	}
	defer done()
	return f.Directory.TenantOf(ctx, t.ID)
}

type sandboxRef struct {
	Tenant string `json:"tenant"`
	ID     string `json:"id"`
}

var getCall = call[sandboxRef, api.Sandbox]{"get-sandbox", func(f *Fleet, ctx context.Context, ref sandboxRef) (api.Sandbox, error) {
	return f.Directory.Get(ctx, ref.Tenant, ref.ID)
}}

// get describes a sandbox by its node's record if that answers, and else by the store's.
func (f *Fleet) get(ctx context.Context, tenant, id string) (api.Sandbox, error) {
	ref, node := sandboxRef{tenant, id}, f.self
	if ids.Valid(id) && !f.Directory.Has(id) && f.up(f.hints.get(id)) {
		node = f.hints.get(id)
	}
	s, err := getCall.on(ctx, f, node, ref)
	if api.CodeOf(err) == api.CodeNodeUnreachable {
		stored, storeErr := f.Directory.Get(ctx, tenant, id)
		if storeErr != nil {
			return s, err
		}
		s, err = stored, nil
	}
	if err == nil && s.Node != node {
		if fresh, err := getCall.on(ctx, f, s.Node, ref); api.CodeOf(err) != api.CodeNodeUnreachable {
			return fresh, err
		}
	}
	return s, err
}

type taken struct {
	sandboxRef
	By string `json:"by"`
}

var takenCall = call[taken, struct{}]{"taken", func(f *Fleet, ctx context.Context, t taken) (struct{}, error) {
	f.hints.note(t.ID, t.By)
	f.Directory.DropIfStale(ctx, t.Tenant, t.ID)
	return struct{}{}, nil
}}

// Taken tells a sandbox's former node, if it listens, that this node has the sandbox now.
func (f *Fleet) Taken(ctx context.Context, former, tenant, id string) {
	ctx, cancel := promptly(ctx)
	defer cancel()
	_, _ = takenCall.on(ctx, f, former, taken{sandboxRef{tenant, id}, f.self})
}

// hints remembers where sandboxes were last seen, for those that have left the node of
// their birth.
type hints struct {
	mu    sync.Mutex
	nodes map[string]string
}

const maxHints = 100_000

// get takes a valid id.
func (h *hints) get(id string) string {
	h.mu.Lock()
	defer h.mu.Unlock()
	if node, ok := h.nodes[id]; ok {
		return node
	}
	return ids.Birth(id)
}

func (h *hints) note(id, node string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if delete(h.nodes, id); !ids.Valid(id) || node == ids.Birth(id) {
		return
	}
	if h.nodes == nil {
		h.nodes = map[string]string{}
	}
	for other := range h.nodes {
		if len(h.nodes) < maxHints {
			break
		}
		delete(h.nodes, other)
	}
	h.nodes[id] = node
}
