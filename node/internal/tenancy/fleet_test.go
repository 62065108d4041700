package tenancy

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/fleet/kv/kvtest"
	"github.com/kilnvm/kiln/node/internal/fleet/worklock"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy/auth"
)

// A testFleet is registries on one store, with one tally.
type testFleet struct {
	*kvtest.Fleet
	t         *testing.T
	lookEvery time.Duration
	tally     Tally
	noTally   atomic.Bool
	purged    atomic.Int32 // times that the store was cleared of a tenant
}

type member struct {
	*fixture
	fleet   *testFleet
	keyFile string
	reaped  atomic.Int32
	stop    func()
}

func newTestFleet(t *testing.T, lookEvery time.Duration) *testFleet {
	// The tally is whole from the start, and forgets nothing.
	return &testFleet{Fleet: kvtest.New(t), t: t, lookEvery: lookEvery, tally: Tally{
		Every: time.Hour, last: time.Now(), nodes: map[string]*reported{}, sums: map[string]api.Holdings{},
	}}
}

// alone returns a node that has not joined yet.
func (f *testFleet) alone() *member {
	m := &member{fixture: &fixture{t: f.t, Registry: &Registry{db: kvtest.DB(f.t)}}, fleet: f, keyFile: f.t.TempDir() + "/key"}
	m.open()
	return m
}

func (f *testFleet) join() *member {
	m := f.alone()
	check(f.t, m.start(true))
	return m
}

func (m *member) open() {
	var err error
	check(m.t, auth.EnsureAdminKey(m.db, m.keyFile))
	m.admin, err = auth.ReadKeyFile(m.keyFile)
	check(m.t, err)
	m.Registry, err = Open(m.db)
	check(m.t, err)
}

func (m *member) start(joining bool) error {
	m.open()
	f, r, log := m.fleet, m.Registry, slog.New(slog.DiscardHandler)
	records, stopMap := f.Open(m.t, m.db, f.lookEvery)
	if joining {
		if _, err := r.Contribute(records); err != nil {
			stopMap()
			return err
		}
	}
	check(m.t, r.Share(FleetConfig{
		Records: records, Locks: worklock.Locks{Store: f, Lapse: 10 * time.Second}, Log: log, ReportEvery: 20 * time.Millisecond,
		Report: func(_ context.Context, report Report) (Totals, error) {
			if f.noTally.Load() {
				return Totals{}, errors.New("unreachable")
			}
			return f.tally.Take(report), nil
		},
		Purge: func(context.Context, string) error {
			f.purged.Add(1)
			return nil
		},
	}))
	ctx, cancel := context.WithCancel(context.Background())
	var work sync.WaitGroup
	work.Go(func() { r.KeepTally(ctx) })
	work.Go(func() {
		r.FinishDeletions(ctx, log, func(_ context.Context, tenant string) error {
			m.reaped.Add(1)
			r.mu.Lock()
			defer r.mu.Unlock()
			// A real purge succeeds only when the node's own sandboxes have gone.
			if r.accounts[tenant].used.Running > 0 {
				return errors.New("a sandbox still runs")
			}
			return nil
		})
	})
	m.stop = func() {
		cancel()
		stopMap()
		work.Wait()
	}
	m.t.Cleanup(m.stop)
	return r.ShareOwnKeys()
}

func (m *member) create(name string, quota api.Holdings) (key string) {
	m.t.Helper()
	check(m.t, failure(m.Create(api.CreateTenantRequest{Name: name, Quota: api.Quota{Holdings: quota}})))
	return m.newKey(name)
}

// answer is the code with which a key is refused, if it is.
func (m *member) answer(key string) api.Code {
	call, err := m.Enter(m.t.Context(), key, "")
	if err == nil {
		call.Close()
	}
	return api.CodeOf(err)
}

func (m *member) await(key string, code api.Code) {
	m.t.Helper()
	kvtest.Eventually(m.t, "the answer to a key is "+string(code), func() bool { return m.answer(key) == code })
}

func TestAChangeHoldsOnAllNodesWhenItReturns(t *testing.T) {
	f := newTestFleet(t, time.Hour)
	a, b := f.join(), f.join()
	key, other := a.create("acme", api.Holdings{}), b.newKey("acme")
	want(t, failure(b.Create(api.CreateTenantRequest{Name: "acme"})), api.CodeAlreadyExists)
	revoked, suspended, operator := b.enter(key, ""), b.enter(other, ""), a.enter(b.admin, "").Key

	check(t, a.RevokeKey(operator, revoked.Key.ID()))
	want(t, context.Cause(revoked.Context), api.CodeUnauthorized)
	want(t, failure(b.CreateKey(revoked.Key, api.CreateKeyRequest{})), api.CodeUnauthorized)
	want(t, context.Cause(suspended.Context), "")
	check(t, failure(a.Update("acme", api.UpdateTenantRequest{Suspended: new(true)})))
	want(t, context.Cause(suspended.Context), api.CodeTenantSuspended)
}

func TestANodeThatIsNotToldLooksInTheStore(t *testing.T) {
	f := newTestFleet(t, time.Hour)
	a, b := f.join(), f.join()
	f.Mute.Store(true)
	key := a.create("acme", api.Holdings{})
	b.await(key, "") // by a miss

	b.stop()
	f.lookEvery = 20 * time.Millisecond
	check(t, b.start(false))
	open := b.enter(key, "")
	check(t, a.RevokeKey(open.Key, open.Key.ID()))
	<-open.Context.Done()
	want(t, context.Cause(open.Context), api.CodeUnauthorized)
}

func TestKeysWorkThroughAnOutageAndARestart(t *testing.T) {
	f := newTestFleet(t, 20*time.Millisecond)
	a, b := f.join(), f.join()
	key, revoked, replaced := a.create("acme", api.Holdings{}), a.newKey("acme"), b.admin
	operator := a.enter(a.admin, "").Key
	check(t, a.RevokeKey(operator, a.enter(revoked, "").Key.ID()))
	want(t, a.RevokeKey(operator, a.enter(b.admin, "").Key.ID()), api.CodeForbidden)

	f.Down.Store(true)
	b.stop()
	check(t, os.Remove(b.keyFile))
	for _, err := range []error{b.start(false), failure(b.Create(api.CreateTenantRequest{Name: "new"})), b.RevokeKey(operator, b.enter(key, "").Key.ID())} {
		if !errors.Is(err, store.ErrUnavailable) {
			t.Errorf("a change without the store gave %v", err)
		}
	}
	for key, code := range map[string]api.Code{key: "", a.admin: "", b.admin: "", revoked: api.CodeUnauthorized, replaced: api.CodeUnauthorized} {
		if got := b.answer(key); got != code {
			t.Errorf("got %q, want %q", got, code)
		}
	}

	f.Down.Store(false)
	check(t, b.ShareOwnKeys())
	a.await(b.admin, "")
	a.await(replaced, api.CodeUnauthorized)
	b.stop()
	check(t, a.RevokeKeysOf(b.db.NodeID))
	a.await(b.admin, api.CodeUnauthorized)
}

func TestConcurrentReservationsOnManyNodesFillAQuotaExactly(t *testing.T) {
	f := newTestFleet(t, time.Hour)
	nodes := []*member{f.join(), f.join(), f.join()}
	nodes[0].create("acme", api.Holdings{Running: 7})
	one := Reservation{Tenant: "acme", Sandboxes: 1}
	var granted [3]atomic.Int64
	var reserving sync.WaitGroup
	for i := range 60 {
		reserving.Go(func() {
			if nodes[i%3].Admit(one) == nil {
				granted[i%3].Add(1)
			}
		})
	}
	reserving.Wait()
	if sum := granted[0].Load() + granted[1].Load() + granted[2].Load(); sum != 7 {
		t.Fatalf("%d reservations were granted, want 7", sum)
	}
	for _, m := range nodes {
		kvtest.Eventually(t, "each node knows the total", func() bool { return m.List()[0].Used.Running == 7 })
	}

	// Without the tally, each goes by what it last heard.
	f.noTally.Store(true)
	want(t, nodes[0].Admit(one), api.CodeQuotaExceeded)
	f.noTally.Store(false)
	for i, m := range nodes {
		m.Release(Reservation{Tenant: "acme", Sandboxes: int(granted[i].Load())})
	}
	kvtest.Eventually(t, "the quota is free", func() bool { return nodes[1].Admit(Reservation{Tenant: "acme", Sandboxes: 7}) == nil })
}

func TestTemplatesCountOnceAndSandboxesAddUp(t *testing.T) {
	f := newTestFleet(t, time.Hour)
	a, b := f.join(), f.join()
	template := state.Subject{Tenant: "acme", Template: "t"}
	b.CountStored(template, 100) // before it knows the tenant
	a.create("acme", api.Holdings{StoredBytes: 120})
	a.CountStored(template, 100)
	a.CountStored(state.Subject{Tenant: "acme", Sandbox: "a"}, 10)
	b.CountStored(state.Subject{Tenant: "acme", Sandbox: "b"}, 1)
	for _, m := range []*member{a, b} {
		kvtest.Eventually(t, "the bytes add up", func() bool { return m.List()[0].Used.StoredBytes == 111 })
	}
	want(t, b.AdmitStored(template, 110), api.CodeQuotaExceeded)
}

func TestATallyForgetsASilentNode(t *testing.T) {
	tally := Tally{Every: 20 * time.Millisecond}
	if tally.Take(Report{Node: "dead", Held: map[string]api.Holdings{"acme": {Running: 1}}}).Whole {
		t.Error("a new tally calls itself whole")
	}
	kvtest.Eventually(t, "the tally is whole, without the node", func() bool {
		totals := tally.Take(Report{Node: "alive"})
		return totals.Whole && len(totals.Elsewhere) == 0
	})
}

func TestADeletedTenantLeavesNothingToItsNamesake(t *testing.T) {
	f := newTestFleet(t, 20*time.Millisecond)
	a, b, away := f.join(), f.join(), f.join()
	old, busy := a.create("acme", api.Holdings{}), Reservation{Tenant: "acme", Sandboxes: 1}
	check(t, b.Admit(busy))
	kvtest.Eventually(t, "the sandbox is known", func() bool { return a.List()[0].Used.Running == 1 })
	away.stop()

	check(t, failure(a.Delete("acme")))
	b.await(old, api.CodeUnauthorized)
	kvtest.Eventually(t, "the deletion waits for the sandbox", func() bool { return a.reaped.Load() > 1 && a.List()[0].Delay != "" })
	b.Release(busy)
	kvtest.Eventually(t, "the tenant is gone", func() bool { return len(a.List())+len(b.List()) == 2 })
	key := b.create("acme", api.Holdings{})

	check(t, away.start(false))
	away.await(key, "")
	if away.reaped.Load() == 0 || f.purged.Load() != 1 || away.answer(old) != api.CodeUnauthorized {
		t.Errorf("the node that was away purged itself %d times, the store was purged %d times, and the old key gets %q", away.reaped.Load(), f.purged.Load(), away.answer(old))
	}
}

func TestANodeBringsItsTenantsOrIsRefused(t *testing.T) {
	f := newTestFleet(t, time.Hour)
	a, b, twin := f.join(), f.alone(), f.alone()
	own, brought, twins := a.create("own", api.Holdings{}), b.create("brought", api.Holdings{}), twin.create("own", api.Holdings{})
	check(t, b.start(true))
	if err := twin.start(true); err == nil || !strings.Contains(err.Error(), "called own") {
		t.Errorf("a node with a namesake of the fleet's tenant got %v", err)
	}
	for _, m := range []*member{a, b} {
		if m.answer(own) != "" || m.answer(brought) != "" || m.answer(twins) != api.CodeUnauthorized {
			t.Errorf("the keys get %q, %q and %q", m.answer(own), m.answer(brought), m.answer(twins))
		}
	}

	// To join again does not bring back what the fleet has revoked.
	b.stop()
	key := a.enter(brought, "").Key
	check(t, errors.Join(a.RevokeKey(key, key.ID()), b.start(true)))
	b.await(brought, api.CodeUnauthorized)
}
