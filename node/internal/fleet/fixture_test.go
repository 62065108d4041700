package fleet

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/fleet/rpc"
	"github.com/kilnvm/kiln/node/internal/network/ingress"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/sandbox"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/state/ids"
	"github.com/kilnvm/kiln/node/internal/templates"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

const tenant = state.DefaultTenant

// A world has real gossip, connections, databases and a store. Its sandboxes are only
// records, in one table that stands for the ownership records.
type world struct {
	t       *testing.T
	store   *flakyStore
	nodes   []*node
	lookups atomic.Int64 // of ownership records

	mu      sync.Mutex
	records map[string]*record
}

type record struct {
	state.Sandbox
	request api.CreateRequest
}

type node struct {
	*Fleet
	world  *world
	url    string // as a client's
	server *http.Server
	stop   func()

	// refuse, if set, decides each start of a sandbox, and serve is the node's dialect.
	refuse atomic.Pointer[func() error]
	serve  atomic.Pointer[func(http.ResponseWriter, *http.Request) error]
	starts atomic.Int64
	// waiting counts the creates in its queue, which are never served. With release1 it has none.
	waiting  atomic.Int64
	release1 atomic.Bool
}

// newWorld starts nodes with the label name=a, name=b and so on.
func newWorld(t *testing.T, count int) *world {
	t.Parallel()
	w := &world{t: t, store: &flakyStore{Store: must(store.Open("file://"+t.TempDir(), store.S3Options{}))(t)}, records: map[string]*record{}}
	for range count {
		w.add()
	}
	return w
}

func (w *world) add() *node {
	t, dir := w.t, w.t.TempDir()
	db := must(state.Open(filepath.Join(dir, "db")))(t)
	listener := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	config := cluster.Config{
		ID: db.NodeID, Gossip: "127.0.0.1:0", Secrets: []string{"the secret of this test"}, PeerPort: uint16(listener.Addr().(*net.TCPAddr).Port),
		Labels: map[string]string{"name": string(rune('a' + len(w.nodes)))},
	}
	for _, other := range w.nodes {
		if m, _ := other.Cluster.Member(other.self); m.Liveness == cluster.Alive {
			config.Join = append(config.Join, m.Address)
		}
	}
	member := must(cluster.Open(t.Context(), config))(t)
	n, peers := &node{world: w}, rpc.New()
	peers.Transport = member.Transport()
	n.Fleet = must(New(Config{
		Cluster: member, Peers: peers, DB: db, Store: w.store, Directory: sandboxes{n}, Sandboxes: sandboxes{n}, Templates: prefetcher{n}, Log: slog.New(slog.DiscardHandler),
		AwaitTenant: func(context.Context, string) {}, ForgetNode: func(context.Context, string) error { return nil },
		MoveAll: sandboxes{n}.Drain, Absent: sandboxes{n}.Absent, CordonFile: filepath.Join(dir, "cordoned"),
	}))(t)
	room := api.Resource{Total: 1 << 40, Admissible: 1 << 40}
	member.Report(func() cluster.Status {
		return cluster.Status{State: n.State(), Capacity: api.Capacity{CPU: room, Memory: room, Disk: room}}
	})

	var forwarder *Forwarder
	dialect := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		here := func() error {
			w.Header().Set("Test-Node", n.self)
			if serve := n.serve.Load(); serve != nil {
				return (*serve)(w, r)
			}
			return nil
		}
		if hash := r.Header.Get("Test-Key-Hash"); hash != "" && !Forwarded(r.Context()) {
			r = r.WithContext(tenancy.WithKeyHash(r.Context(), hash))
		}
		var err error
		if named := r.Header.Get(api.NodeHeader); named != "" {
			err = forwarder.ToNode(w, r, named, here)
		} else {
			err = forwarder.ToSandbox(w, r, Target{
				ID: r.Header.Get("Test-Sandbox"), Tenant: r.Header.Get("Test-Tenant"), Wakes: true,
				Opens: func(context.Context, string) bool { return r.Header.Get("Test-Token") == "right" },
			}, func(string) error { return here() })
		}
		if err != nil {
			p := problem.From(err, api.CodeInternal)
			w.Header().Set("Test-Error", string(p.Code))
			http.Error(w, p.Detail, p.Status)
		}
	})
	forwarder, n.server = n.Forwarder("test", dialect), &http.Server{Handler: n, ErrorLog: slog.NewLogLogger(slog.DiscardHandler, 0)}
	front := httptest.NewServer(dialect)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { _ = n.server.Serve(tls.NewListener(listener, member.ServerTLS())) })
	running.Go(func() { n.Run(ctx) })
	n.url, n.stop = front.URL, sync.OnceFunc(func() {
		cancel()
		_, _ = member.Close(), n.server.Close()
		running.Wait()
	})
	t.Cleanup(func() {
		n.stop()
		front.CloseClientConnections()
		front.Close()
		_ = db.Close()
	})
	w.nodes = append(w.nodes, n)
	w.settle()
	return n
}

func (n *node) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if n.release1.Load() && strings.HasSuffix(r.URL.Path, "-in-turn") {
		http.NotFound(w, r)
	} else {
		n.Fleet.ServeHTTP(w, r)
	}
}

// settle waits until gossip has told the living nodes all that is so.
func (w *world) settle() {
	w.t.Helper()
	eventually(w.t, "gossip to settle", func() bool {
		for _, n := range w.nodes {
			for _, other := range w.nodes {
				m, known := n.Cluster.Member(other.self)
				living := other.stopping.Err() == nil
				if n.stopping.Err() == nil && (living && (!known || m.State != other.State()) || living != (m.Liveness == cluster.Alive)) {
					return false
				}
			}
		}
		return true
	})
}

func (n *node) create(t *testing.T) api.Sandbox {
	t.Helper()
	return must(n.Create(t.Context(), tenant, api.CreateRequest{Placement: api.Placement{Node: api.ThisNode}}))(t)
}

func (n *node) refuseWith(code api.Code) {
	n.refuse.Store(new(func() error { return api.Errorf(code, "refused by %s", n.self) }))
}

func (w *world) byID(id string) *node {
	return w.nodes[slices.IndexFunc(w.nodes, func(n *node) bool { return n.self == id })]
}

// change edits a sandbox's record, and keeps the nodes' databases in step with it.
func (w *world) change(id, event string, edit func(*record)) api.Sandbox {
	w.mu.Lock()
	defer w.mu.Unlock()
	r := w.records[id]
	before := r.Sandbox
	if edit(r); r.Node != before.Node {
		before.State, r.Sequence = state.Deleted, 0
		_ = w.byID(before.Node).DB.Save([]*state.Sandbox{&before})
	}
	if err := w.byID(r.Node).DB.Save([]*state.Sandbox{&r.Sandbox}, api.Event{Type: event, Sandbox: id, Time: time.Now()}); err != nil {
		w.t.Error(err)
	}
	if r.State == state.Deleted {
		delete(w.records, id)
	}
	return r.View()
}

func (w *world) move(id string, to *node) {
	w.change(id, api.EventMoved, func(r *record) { r.Node = to.self })
}

func (w *world) pause(id string) {
	w.change(id, api.EventPaused, func(r *record) { r.State, r.Pause = api.StatePaused, &state.Snapshot{Stored: true} })
}

func (w *world) delete(id string) {
	w.change(id, api.EventDeleted, func(r *record) { r.State = state.Deleted })
}

func (w *world) find(wanted func(*record) bool) (found []record) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, r := range w.records {
		if wanted(r) {
			found = append(found, *r)
		}
	}
	return found
}

type sandboxes struct{ *node }

func (n sandboxes) Has(id string) bool {
	return n.world.find(func(r *record) bool { return r.ID == id && r.Node == n.self }) != nil
}

func (n sandboxes) TenantOf(ctx context.Context, id string) (string, error) {
	s, err := n.Get(ctx, tenant, id)
	return s.Tenant, err
}

func (n sandboxes) Get(_ context.Context, tenant, id string) (api.Sandbox, error) {
	if !n.Has(id) {
		n.world.lookups.Add(1)
	}
	if found := n.world.find(func(r *record) bool { return r.ID == id && r.Tenant == tenant }); len(found) > 0 {
		r := found[0]
		if !n.up(r.Node) && r.State == api.StateRunning {
			r.State = api.StateUnavailable
		}
		return r.View(), nil
	}
	return api.Sandbox{}, api.Errorf(api.CodeSandboxNotFound, "no such sandbox")
}

func (n sandboxes) Locate(ctx context.Context, tenant, id string) (sandbox.Whereabouts, error) {
	s, err := n.Get(ctx, tenant, id)
	at := sandbox.Whereabouts{Node: s.Node, Sandbox: s, Place: map[api.State]sandbox.Place{
		api.StateRunning: sandbox.Elsewhere, api.StatePaused: sandbox.Stored, api.StateUnavailable: sandbox.Unavailable,
	}[s.State]}
	if s.Node == n.self {
		at.Place = sandbox.Here
	}
	return at, err
}

func (n *node) start() error {
	if n.starts.Add(1); n.refuse.Load() != nil {
		return (*n.refuse.Load())()
	}
	return nil
}

func (sandboxes) DropIfStale(context.Context, string, string) {}

func (n sandboxes) CheckCreate(tenant string, request api.CreateRequest) (*api.Sandbox, error) {
	key := request.IdempotencyKey
	made := n.world.find(func(r *record) bool {
		return key != "" && r.Node == n.self && r.Tenant == tenant && r.request.IdempotencyKey == key
	})
	if len(made) == 0 {
		return nil, nil
	}
	if !reflect.DeepEqual(made[0].request, request) {
		return nil, api.Errorf(api.CodeIdempotencyMismatch, "another request")
	}
	return new(made[0].View()), nil
}

func (n sandboxes) CreateAs(ctx context.Context, tenant, id string, request api.CreateRequest) (api.Sandbox, error) {
	if admission.WaitOf(ctx).Left() > 0 {
		n.waiting.Add(1)
		<-ctx.Done()
		return api.Sandbox{}, ctx.Err()
	}
	if err := n.start(); err != nil {
		return api.Sandbox{}, err
	}
	n.world.mu.Lock()
	n.world.records[id] = &record{request: request, Sandbox: state.Sandbox{
		ID: id, Tenant: tenant, Node: n.self, State: api.StateRunning, CreatedAt: time.Now().UTC(),
		Labels: request.Labels, NodeLabels: request.Placement.Labels, Lifecycle: request.Lifecycle,
	}}
	n.world.mu.Unlock()
	return n.world.change(id, api.EventCreated, func(*record) {}), nil
}

func (n sandboxes) Resume(_ context.Context, _, id string, _ api.ResumeRequest) (api.Sandbox, error) {
	if err := n.start(); err != nil {
		return api.Sandbox{}, err
	}
	return n.world.change(id, api.EventResumed, func(r *record) { r.Node, r.State, r.Pause = n.self, api.StateRunning, nil }), nil
}

func (n sandboxes) Wake(ctx context.Context, tenant, id string) (api.Sandbox, error) {
	return n.Resume(ctx, tenant, id, api.ResumeRequest{})
}

func (n sandboxes) Absent() (nodes []string) {
	for _, r := range n.world.find(func(r *record) bool { return !n.up(r.Node) }) {
		nodes = append(nodes, r.Node)
	}
	return slices.Compact(slices.Sorted(slices.Values(nodes)))
}

func (n sandboxes) ListAbsent(ctx context.Context, tenant, node string, _ api.ListOptions) (*api.SandboxList, error) {
	list := &api.SandboxList{}
	for _, r := range n.world.find(func(r *record) bool { return r.Node == node && r.Tenant == tenant }) {
		s, _ := n.Get(ctx, tenant, r.ID)
		list.Sandboxes = append(list.Sandboxes, s)
	}
	return list, nil
}

func (sandboxes) Signer(context.Context, string, ingress.Signature) string { return "" }

func (n sandboxes) Drain(ctx context.Context, move sandbox.Mover, report func(sandbox.Drained)) error {
	for _, r := range n.world.find(func(r *record) bool { return r.Node == n.self }) {
		n.world.pause(r.ID)
		to, err := move(ctx, r.View())
		report(sandbox.Drained{Sandbox: r.View(), To: to, Err: err})
	}
	return ctx.Err()
}

type prefetcher struct{ *node }

func (prefetcher) Find(_ context.Context, _, ref string) (*state.Build, error) {
	if ref == "absent" {
		return nil, api.Errorf(api.CodeTemplateNotFound, "no such template")
	}
	return &state.Build{Template: api.Template{BuildID: "build", Size: api.Size{CPUs: 1}}}, nil
}

func (n prefetcher) Prefetch(ctx context.Context, want templates.Want) (*state.Build, error) {
	if err := n.start(); err != nil {
		return nil, err
	}
	return n.Find(ctx, want.Tenant, want.Template)
}

// A flakyStore has fault, if set, carry out each read and conditional write.
type flakyStore struct {
	store.Store
	fault atomic.Pointer[func(do func() error) error]
	calls atomic.Int64
}

func (s *flakyStore) through(do func() error) error {
	if s.calls.Add(1); s.fault.Load() != nil {
		return (*s.fault.Load())(do)
	}
	return do()
}

func (s *flakyStore) Get(ctx context.Context, key string) ([]byte, store.Version, error) {
	content, version, err := s.Store.Get(ctx, key)
	return content, version, s.through(func() error { return err })
}

func (s *flakyStore) PutIf(ctx context.Context, key string, content []byte, at store.Version) (store.Version, error) {
	written := make(chan store.Version, 2)
	err := s.through(func() error {
		version, err := s.Store.PutIf(context.WithoutCancel(ctx), key, content, at)
		written <- version
		return err
	})
	if err != nil {
		return "", err
	}
	return <-written, nil
}

func (w *world) unknownID() string { return ids.New(w.nodes[0].self) }

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		check(t, err)
		return value
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal(t *testing.T, what string, got, want any) {
	t.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func failure[T any](_ T, err error) error { return err }

func wantError(t *testing.T, err error, code api.Code, retry api.Retry) {
	t.Helper()
	if api.CodeOf(err) != code || api.RetryOf(err) != retry {
		t.Errorf("got %s, retry %s (%v); want %s, retry %s", api.CodeOf(err), api.RetryOf(err), err, code, retry)
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// listenAgain undoes n.server.Close.
func (n *node) listenAgain(t *testing.T) {
	self, _ := n.Cluster.Member(n.self)
	listener, server := must(net.Listen("tcp", self.PeerAddress))(t), &http.Server{Handler: n.Fleet}
	go func() { _ = server.Serve(tls.NewListener(listener, n.Cluster.ServerTLS())) }()
	t.Cleanup(func() { _ = server.Close() })
}
