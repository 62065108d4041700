package fleet

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
)

func on(name string) api.Placement { return api.Placement{Labels: map[string]string{"name": name}} }

func TestPlacingACreate(t *testing.T) {
	w := newWorld(t, 3)
	a, b, c := w.nodes[0], w.nodes[1], w.nodes[2]
	create := func(p api.Placement) (api.Sandbox, error) {
		return a.Create(t.Context(), tenant, api.CreateRequest{Placement: p})
	}
	equal(t, "by a label", must(create(on("b")))(t).Node, b.self)
	equal(t, "by an id", must(create(api.Placement{Node: c.self}))(t).Node, c.self)
	wantError(t, failure(create(on("z"))), api.CodeNodeNotFound, api.RetryNever)
	wantError(t, failure(create(api.Placement{Node: "nobody"})), api.CodeNodeNotFound, api.RetryNever)
	wantError(t, failure(create(api.Placement{Node: c.self, Labels: on("b").Labels})), api.CodeNodeNotFound, api.RetryNever)
	wantError(t, failure(a.Create(t.Context(), tenant, api.CreateRequest{Template: "absent"})), api.CodeTemplateNotFound, api.RetryNever)

	a.refuseWith(api.CodeNoCapacity)
	b.refuseWith(api.CodeNoCapacity)
	for range 20 {
		equal(t, "after refusals", must(create(api.Placement{}))(t).Node, c.self)
	}
	wantError(t, failure(create(api.Placement{Node: b.self})), api.CodeNoCapacity, api.RetryElsewhere)
	c.refuseWith(api.CodeNoCapacity)
	wantError(t, failure(create(api.Placement{})), api.CodeNoCapacity, api.RetryHere)
	equal(t, "calls of the store", w.store.calls.Load(), 0)

	for _, code := range []api.Code{api.CodeStartFailed, api.CodeQuotaExceeded} {
		for _, n := range w.nodes {
			n.refuseWith(code)
			n.starts.Store(0)
		}
		equal(t, "the error", api.CodeOf(failure(create(api.Placement{}))), code)
		equal(t, "the nodes that tried", a.starts.Load()+b.starts.Load()+c.starts.Load(), 1)
	}
}

func TestACreateWhoseAnswerIsLostIsNotMadeAgainElsewhere(t *testing.T) {
	w := newWorld(t, 3)
	a, b, c := w.nodes[0], w.nodes[1], w.nodes[2]
	a.refuseWith(api.CodeNoCapacity)
	for _, n := range []*node{b, c} {
		n.refuse.Store(new(n.server.Close))
	}
	wantError(t, failure(a.Create(t.Context(), tenant, api.CreateRequest{})), api.CodeNodeUnreachable, api.RetryHere)
	equal(t, "the nodes that tried", b.starts.Load()+c.starts.Load(), 1)

	// One that is never sent can be.
	_, _ = b.server.Close(), c.server.Close()
	a.refuse.Store(nil)
	eventually(t, "a create", func() bool { return failure(a.Create(t.Context(), tenant, api.CreateRequest{})) == nil })
	for range 10 {
		equal(t, "the node", must(a.Create(t.Context(), tenant, api.CreateRequest{}))(t).Node, a.self)
	}
}

func TestTheLifeOfAKey(t *testing.T) {
	w := newWorld(t, 3)
	ctx, request := t.Context(), api.CreateRequest{IdempotencyKey: "key"}
	first := must(w.nodes[0].Create(ctx, tenant, request))(t)
	equal(t, "calls of the store", w.store.calls.Load(), 1)
	repeats := func(when string) {
		t.Helper()
		for _, n := range w.nodes {
			equal(t, "a repeat "+when, must(n.Create(ctx, tenant, request))(t).ID, first.ID)
			changed := api.CreateRequest{IdempotencyKey: "key", Boot: true}
			wantError(t, failure(n.Create(ctx, tenant, changed)), api.CodeIdempotencyMismatch, api.RetryNever)
		}
	}
	repeats("at once")
	for _, n := range w.nodes {
		w.move(first.ID, n)
		repeats("after a move")
	}
	for _, n := range w.nodes {
		check(t, n.Cordon())
	}
	w.settle()
	repeats("with no node ready")
	for _, n := range w.nodes {
		check(t, n.Uncordon())
	}
	w.settle()
	if must(w.nodes[0].Create(ctx, "another", request))(t).ID == first.ID {
		t.Error("two tenants share a key")
	}

	w.delete(first.ID)
	if first = must(w.nodes[1].Create(ctx, tenant, request))(t); len(w.find(func(r *record) bool { return r.ID == first.ID })) != 1 {
		t.Error("a key leads to a deleted sandbox")
	}
	check(t, w.nodes[0].sweep(ctx, "", time.Now().Add(keyLifetime-time.Hour)))
	repeats("within its lifetime")
	check(t, w.nodes[0].sweep(ctx, "", time.Now().Add(keyLifetime+time.Hour)))
	equal(t, "the claims after it", len(must(w.store.List(ctx, ""))(t)), 0)
}

func TestAKeyWithTheStoreDown(t *testing.T) {
	w := newWorld(t, 2)
	a, b := w.nodes[0], w.nodes[1]
	w.store.fault.Store(new(func(func() error) error { return store.ErrUnavailable }))
	wantError(t, failure(a.Create(t.Context(), tenant, api.CreateRequest{IdempotencyKey: "placed"})), api.CodeStoreUnavailable, api.RetryHere)
	equal(t, "the starts", a.starts.Load()+b.starts.Load(), 0)

	must(a.Create(t.Context(), tenant, api.CreateRequest{}))(t)
	pinned := must(a.Create(t.Context(), tenant, api.CreateRequest{IdempotencyKey: "pinned", Placement: api.Placement{Node: b.self}}))(t)
	again := must(b.Create(t.Context(), tenant, api.CreateRequest{IdempotencyKey: "pinned", Placement: api.Placement{Node: api.ThisNode}}))(t)
	equal(t, "a pinned repeat", again.ID, pinned.ID)
}

func TestAKeyWhoseNodeDiedIsFreeOnceThatIsRemoved(t *testing.T) {
	w := newWorld(t, 2)
	a, b := w.nodes[0], w.nodes[1]
	request := api.CreateRequest{IdempotencyKey: "key"}
	must(b.claim(t.Context(), order{Tenant: tenant, Request: request, Key: "key"}, "00000000000000000000"+b.self))(t)
	wantError(t, a.Remove(t.Context(), b.self), api.CodeNodeAlive, api.RetryNever)
	b.stop()
	w.settle()
	wantError(t, failure(a.Create(t.Context(), tenant, request)), api.CodeNodeUnreachable, api.RetryHere)
	check(t, a.Remove(t.Context(), b.self))
	equal(t, "the node", must(a.Create(t.Context(), tenant, request))(t).Node, a.self)
	equal(t, "the members", len(a.Describe().Nodes), 1)
	wantError(t, a.Remove(t.Context(), b.self), api.CodeNodeNotFound, api.RetryNever)
}

// Clients race through all nodes, which refuse at random, while the store drops requests,
// loses answers, and carries writes out late or twice.
func TestOneSandboxForOneKey(t *testing.T) {
	w := newWorld(t, 3)
	var mu sync.Mutex
	random := rand.New(rand.NewPCG(1, 2))
	roll := func(sides int) int {
		mu.Lock()
		defer mu.Unlock()
		return random.IntN(sides)
	}
	for _, n := range w.nodes {
		n.refuse.Store(new(func() error {
			if time.Sleep(time.Duration(roll(3)) * time.Millisecond); roll(3) > 0 {
				return api.Errorf(api.CodeNoCapacity, "full")
			}
			return nil
		}))
	}
	var late sync.WaitGroup
	defer late.Wait()
	w.store.fault.Store(new(func(do func() error) error {
		switch roll(16) {
		case 0:
		case 1:
			_ = do()
		case 2:
			late.Go(func() {
				time.Sleep(time.Duration(roll(20)) * time.Millisecond)
				_ = do()
			})
		case 3:
			_ = do()
			return do()
		default:
			return do()
		}
		return store.ErrUnavailable
	}))

	for round := range 60 {
		request := api.CreateRequest{IdempotencyKey: fmt.Sprint("key ", round)}
		got := make([]api.Sandbox, 6)
		var clients sync.WaitGroup
		for i := range got {
			clients.Go(func() {
				for {
					s, err := w.nodes[roll(3)].Create(t.Context(), tenant, request)
					if got[i] = s; err == nil {
						w.move(s.ID, w.nodes[roll(3)])
						return
					} else if api.RetryOf(err) == api.RetryNever {
						t.Errorf("%s: %v", api.CodeOf(err), err)
						return
					}
				}
			})
		}
		clients.Wait()
		made := w.find(func(r *record) bool { return r.request.IdempotencyKey == request.IdempotencyKey })
		if len(made) != 1 {
			t.Fatalf("%s made %d sandboxes", request.IdempotencyKey, len(made))
		}
		for _, s := range got {
			equal(t, "a client's sandbox", s.ID, made[0].ID)
		}
	}
}

func TestACreateFromACheckpointPrefersItsNode(t *testing.T) {
	w := newWorld(t, 3)
	a, b, c := w.nodes[0], w.nodes[1], w.nodes[2]
	request := api.CreateRequest{Checkpoint: &api.CheckpointRef{Sandbox: b.create(t).ID, Checkpoint: api.LatestCheckpoint}}
	for range 10 {
		equal(t, "the node", must(a.Create(t.Context(), tenant, request))(t).Node, b.self)
	}
	b.refuseWith(api.CodeNoCapacity)
	must(a.Create(t.Context(), tenant, request))(t)
	a.refuseWith(api.CodeCheckpointNotFound)
	c.refuseWith(api.CodeCheckpointNotFound)
	equal(t, "if the store lacks it", api.CodeOf(failure(a.Create(t.Context(), tenant, request))), api.CodeNoCapacity)
}
