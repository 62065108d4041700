package fleet

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
)

func TestPagesHoldEachSandboxOnceWhileAllMove(t *testing.T) {
	w := newWorld(t, 3)
	random := rand.New(rand.NewPCG(1, 2))
	some := func() *node { return w.nodes[random.IntN(3)] }
	var all []string
	for range 13 {
		all = append(all, some().create(t).ID)
	}
	must(some().Create(t.Context(), "another", api.CreateRequest{}))(t)
	for _, limit := range []int{1, 4, 13, 1000} {
		var got []string
		for options := (api.ListOptions{Limit: limit}); ; {
			page := must(some().List(t.Context(), tenant, options))(t)
			for _, s := range page.Sandboxes {
				got = append(got, s.ID)
			}
			if options.Page = page.NextPage; options.Page == "" {
				break
			}
			equal(t, "a page's size", len(page.Sandboxes), limit)
			for range 4 {
				w.move(all[random.IntN(len(all))], some())
			}
		}
		equal(t, "the sandboxes", got, all)
	}
	w.pause(all[5])
	equal(t, "the paused ones", len(must(some().List(t.Context(), tenant, api.ListOptions{State: api.StatePaused, Limit: 9}))(t).Sandboxes), 1)
	wantError(t, failure(some().List(t.Context(), tenant, api.ListOptions{Page: "0000000000000001", Limit: 1})), api.CodeInvalidRequest, api.RetryNever)
}

func TestAStaleCopyIsNotListed(t *testing.T) {
	stale := api.Sandbox{ID: "id", Node: "former", State: api.StatePaused, PausedAt: time.Unix(1, 0)}
	for _, fresh := range []api.Sandbox{{ID: "id", State: api.StateRunning}, {ID: "id", State: api.StatePaused, PausedAt: time.Unix(2, 0)}} {
		equal(t, "stale first", firstFrom([]api.Sandbox{stale, fresh}, "", 9), []api.Sandbox{fresh})
		equal(t, "stale last", firstFrom([]api.Sandbox{fresh, stale}, "", 9), []api.Sandbox{fresh})
	}
}

func TestAListingSaysWhoDidNotAnswer(t *testing.T) {
	w := newWorld(t, 3)
	a, b, c := w.nodes[0], w.nodes[1], w.nodes[2]
	a.create(t)
	b.create(t)
	w.pause(b.create(t).ID)
	b.stop()
	w.settle()
	check(t, c.server.Close())
	list := must(a.List(t.Context(), tenant, api.ListOptions{Limit: 9}))(t)
	var states []api.State
	for _, s := range list.Sandboxes {
		states = append(states, s.State)
	}
	equal(t, "the states", states, "[running unavailable paused]")
	equal(t, "unanswered", list.Unanswered, slices.Sorted(slices.Values([]string{b.self, c.self})))
	for _, n := range a.Describe().Nodes {
		equal(t, "whether a node is down", n.State == api.NodeDown && !n.DownSince.IsZero(), n.ID == b.self)
	}
}

func (n *node) cursor(t *testing.T) string {
	return must(n.List(t.Context(), tenant, api.ListOptions{Limit: 1}))(t).Cursor
}

func (n *node) events(t *testing.T, cursor string) (events []api.Event) {
	t.Helper()
	check(t, must(n.Events(t.Context(), tenant, cursor))(t).Send(t.Context(), false, func(e api.Event) bool {
		events = append(events, e)
		return true
	}))
	return events
}

func subjects(events []api.Event) (sandboxes []string) {
	for _, e := range events {
		sandboxes = append(sandboxes, e.Node+" "+e.Type+" "+e.Sandbox)
	}
	return slices.Sorted(slices.Values(sandboxes))
}

func TestEveryCursorResumesOnEveryNode(t *testing.T) {
	w := newWorld(t, 2)
	w.nodes[0].create(t)
	cursor := w.nodes[0].cursor(t)
	w.add() // of which the cursor knows nothing
	var want []api.Event
	for _, n := range w.nodes {
		id := n.create(t).ID
		must(n.Create(t.Context(), "another", api.CreateRequest{}))(t)
		w.delete(id)
		want = append(want, api.Event{Node: n.self, Type: api.EventCreated, Sandbox: id}, api.Event{Node: n.self, Type: api.EventDeleted, Sandbox: id})
	}
	all := w.nodes[1].events(t, cursor)
	equal(t, "the events since a listing", subjects(all), subjects(want))
	for i, e := range all {
		equal(t, "the events after one", subjects(w.nodes[i%3].events(t, e.Cursor)), subjects(all[i+1:]))
	}
	equal(t, "the events from now", len(w.nodes[0].events(t, "")), 0)
}

func TestBadCursors(t *testing.T) {
	w := newWorld(t, 2)
	a, b := w.nodes[0], w.nodes[1]
	b.DB.EventHistory = 2
	old := a.cursor(t)
	for range 4 {
		b.create(t)
	}
	for cursor, code := range map[string]api.Code{
		old: api.CodeCursorExpired, "1": api.CodeCursorExpired, a.self + "-0": api.CodeCursorExpired, "1." + a.self + "-99": api.CodeCursorExpired,
		"nonsense": api.CodeInvalidRequest, "1.": api.CodeInvalidRequest, "1.x-1.x-2": api.CodeInvalidRequest,
		"1." + a.self + "-x." + b.self + "-4": api.CodeInvalidRequest, "99999999999999.x-1": api.CodeInvalidRequest,
	} {
		equal(t, cursor, api.CodeOf(failure(a.Events(t.Context(), tenant, cursor))), code)
	}
}

func TestFollowingAsNodesComeAndGo(t *testing.T) {
	w := newWorld(t, 2)
	a, b := w.nodes[0], w.nodes[1]
	ctx, cancel := context.WithCancel(t.Context())
	stream, events := must(a.Events(ctx, tenant, ""))(t), make(chan api.Event, 16)
	var following sync.WaitGroup
	defer following.Wait()
	defer cancel()
	following.Go(func() {
		defer close(events)
		_ = stream.Send(ctx, true, func(e api.Event) bool { events <- e; return true })
	})
	next := func(n *node, kind, sandbox string) {
		t.Helper()
		equal(t, "the next event", subjects([]api.Event{<-events}), subjects([]api.Event{{Node: n.self, Type: kind, Sandbox: sandbox}}))
	}
	next(b, api.EventCreated, b.create(t).ID)
	c := w.add()
	next(c, api.EventCreated, c.create(t).ID)

	check(t, b.server.Close())
	next(b, api.EventNodeUnreachable, "")
	meanwhile := b.create(t).ID
	next(a, api.EventCreated, a.create(t).ID)
	b.listenAgain(t)
	next(b, api.EventNodeReachable, "")
	next(b, api.EventCreated, meanwhile)
}
