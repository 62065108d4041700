// Package fleet has any node answer for all. It passes requests to the node of their
// sandbox, places creates and resumes, and gathers listings and events.
//
// It keeps no truth of its own. A wrong guess of where a sandbox is costs a hop, and
// a wrong guess of where there is room costs a refusal.
package fleet

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"net/http"
	"os"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/internal/fair"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/fleet/rpc"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/network/inbound"
	"github.com/kilnvm/kiln/node/internal/network/ingress"
	"github.com/kilnvm/kiln/node/internal/observe/activity"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/sandbox"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates"
)

// Directory is what the fleet needs of a sandbox.Directory.
type Directory interface {
	Has(id string) bool
	Signer(ctx context.Context, client string, s ingress.Signature) string
	TenantOf(ctx context.Context, id string) (string, error)
	Locate(ctx context.Context, tenant, id string) (sandbox.Whereabouts, error)
	DropIfStale(ctx context.Context, tenant, id string)
	Get(ctx context.Context, tenant, id string) (api.Sandbox, error)
	ListAbsent(ctx context.Context, tenant, node string, options api.ListOptions) (*api.SandboxList, error)
}

// Manager is what the fleet needs of a sandbox.Manager.
type Manager interface {
	CheckCreate(tenant string, request api.CreateRequest) (earlier *api.Sandbox, err error)
	CreateAs(ctx context.Context, tenant, id string, request api.CreateRequest) (api.Sandbox, error)
	Resume(ctx context.Context, tenant, id string, request api.ResumeRequest) (api.Sandbox, error)
	Update(ctx context.Context, tenant, id string, request api.UpdateRequest) (api.Sandbox, error)
	Wake(ctx context.Context, tenant, id string) (api.Sandbox, error)
}

// Templates is what the fleet needs of a templates.Catalog.
type Templates interface {
	Find(ctx context.Context, tenant, ref string) (*state.Build, error)
	Prefetch(ctx context.Context, want templates.Want) (*state.Build, error)
}

// Config is what one node's part in a fleet works with.
type Config struct {
	Cluster   *cluster.Cluster
	Peers     *rpc.Net
	DB        *state.DB
	Store     store.Store
	Directory Directory
	Sandboxes Manager
	Volumes   Volumes
	Templates Templates
	Recent    *activity.Recent
	Log       *slog.Logger

	// AwaitTenant returns once this node knows a tenant that another has named.
	AwaitTenant func(ctx context.Context, tenant string)
	// ForgetNode clears what other parts keep of a node that is being removed.
	ForgetNode func(ctx context.Context, node string) error
	// MoveAll moves this node's sandboxes away, as sandbox.Maintenance.Drain does.
	MoveAll func(ctx context.Context, move sandbox.Mover, report func(sandbox.Drained)) error
	// MoveOne is that for one sandbox.
	MoveOne func(ctx context.Context, tenant, id string, move sandbox.Mover) sandbox.Drained
	// Absent lists the nodes that do not answer, and may own sandboxes.
	Absent func() []string
	// CordonFile exists while the node is cordoned.
	CordonFile string
}

// Fleet is safe for concurrent use.
type Fleet struct {
	Config
	self string

	// stopping ends when the node begins to stop, and stopped a moment later.
	stopping, stopped context.Context
	stop, finish      context.CancelFunc

	hints  hints
	intake intake
	keys   keylock.Set // by the object of each idempotency key
	turns  sync.Map    // has what answers a confirmCall, by the id of each turn
	// Clients with no key take turns at asking the other nodes for a link's signer, and the
	// store for a sandbox's tenant.
	searches, lookups *fair.Turns

	mu     sync.Mutex
	living map[string]lifetime // of the members that calls are bound to
}

type lifetime struct {
	context.Context
	end context.CancelFunc
}

const keylessAtOnce = 8

// New registers the calls that other nodes make of this one.
func New(config Config) (*Fleet, error) {
	f := &Fleet{Config: config, self: config.Cluster.ID(), living: map[string]lifetime{}}
	f.searches, f.lookups = fair.NewTurns(keylessAtOnce), fair.NewTurns(keylessAtOnce)
	f.stopping, f.stop = context.WithCancel(context.Background())
	f.stopped, f.finish = context.WithCancel(context.Background())
	_, err := os.Stat(f.CordonFile)
	if f.intake.cordoned = err == nil; err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	createCall.serve(f)
	createInTurnCall.serve(f)
	resumeCall.serve(f)
	resumeInTurnCall.serve(f)
	confirmCall.serve(f)
	getCall.serve(f)
	takenCall.serve(f)
	listCall.serve(f)
	eventsCall.serve(f)
	historyCall.serve(f)
	prefetchCall.serve(f)
	signerCall.serve(f)
	activityCall.serve(f)
	vacateCall.serve(f)
	f.Peers.Mux.HandleFunc("GET "+sharePath, f.serveShare)
	return f, nil
}

// ServeHTTP serves other nodes, on a listener with cluster.Cluster.ServerTLS.
func (f *Fleet) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if _, ok := f.Cluster.Peer(r); !ok {
		panic(http.ErrAbortHandler) // the connection has outlived its secret
	}
	if r.Header.Get(envelopeHeader) == "" { // else it is a client's, who has yet to be let in
		inbound.Trust(r.Context())
	}
	f.Peers.Mux.ServeHTTP(w, r)
}

// lastCalls is how long the requests that a stopping node has passed on may go on.
const lastCalls = 2 * time.Second

// Run does the fleet's chores until ctx ends, as it must when the node begins to stop.
func (f *Fleet) Run(ctx context.Context) {
	var sweeper sync.WaitGroup
	defer sweeper.Wait()
	sweeper.Go(func() { f.sweepClaims(ctx) })
	for {
		changed := f.Cluster.Changes()
		f.mu.Lock()
		for node, life := range f.living {
			if !f.up(node) {
				life.end()
				delete(f.living, node)
			}
		}
		f.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			f.stop()
			time.AfterFunc(lastCalls, f.finish)
			return
		}
	}
}

func (f *Fleet) up(node string) bool {
	m, ok := f.Cluster.Member(node)
	return ok && m.Liveness == cluster.Alive
}

// whileUp returns a context that ends once gossip gives a node up. TCP alone would wait
// for a frozen node for ever.
func (f *Fleet) whileUp(ctx context.Context, node string) (context.Context, func(), error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.up(node) {
		return nil, nil, &rpc.Unreachable{Node: node, Cause: errors.New("it is down")}
	}
	life, ok := f.living[node]
	if !ok {
		life.Context, life.end = context.WithCancel(context.Background())
		f.living[node] = life
	}
	ctx, cancel := context.WithCancelCause(ctx)
	unbind := context.AfterFunc(life, func() { cancel(rpc.ErrSilent) })
	return ctx, func() {
		unbind()
		cancel(nil)
	}, nil
}

// Resolve returns the id of the member that a client has named.
func (f *Fleet) Resolve(node string) (string, error) {
	if node == api.ThisNode {
		return f.self, nil
	}
	if _, ok := f.Cluster.Member(node); !ok {
		return "", api.Errorf(api.CodeNodeNotFound, "the fleet has no node %.64q; `kiln cluster ls` lists them", node)
	}
	return node, nil
}

// A call is something that a node can ask of any node, itself included.
type call[I, O any] struct {
	name string
	do   func(*Fleet, context.Context, I) (O, error)
}

func (c call[I, O]) serve(f *Fleet) {
	rpc.Handle(f.Peers.Mux, c.name, func(ctx context.Context, in I) (O, error) { return c.do(f, ctx, in) })
}

// on makes the call. As if it had crossed the network, a node's own error has a code.
// A move is an owner.MovedError, whichever node reports it.
func (c call[I, O]) on(ctx context.Context, f *Fleet, node string, in I) (out O, err error) {
	if node == f.self {
		if out, err = c.do(f, ctx, in); err != nil && !isMove(err) {
			err = problem.From(err, api.CodeInternal)
		}
		return out, err
	}
	ctx, release, err := f.whileUp(ctx, node)
	if err != nil {
		return out, err
	}
	defer release()
	if out, err = rpc.Call[O](ctx, f.Peers, node, c.name, in); api.CodeOf(err) == api.CodeSandboxElsewhere {
		err = &owner.MovedError{Detail: err.Error()}
	}
	return out, err
}

func isMove(err error) bool {
	_, moved := errors.AsType[*owner.MovedError](err)
	return moved
}

// patience is how long a node has to answer what it knows already.
const patience = 10 * time.Second

func promptly(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, patience, rpc.ErrSilent)
}

// An answer is one node's part of a gather.
type answer[O any] struct {
	node  string
	value O
	err   error
}

// gather asks many nodes at a time, and returns their answers in the same order.
func gather[O any](nodes []string, ask func(node string) (O, error)) []answer[O] {
	answers := make([]answer[O], len(nodes))
	var group errgroup.Group
	group.SetLimit(128)
	for i, node := range nodes {
		group.Go(func() error {
			value, err := ask(node)
			answers[i] = answer[O]{node, value, err}
			return nil
		})
	}
	_ = group.Wait()
	return answers
}

// members lists the ids of the members that are wanted, or of all.
func (f *Fleet) members(wanted func(cluster.Member) bool) (nodes []string) {
	for _, m := range f.Cluster.Members() {
		if wanted == nil || wanted(m) {
			nodes = append(nodes, m.ID)
		}
	}
	return nodes
}
