package tenancy

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy/auth"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func failure[T any](_ T, err error) error { return err }

func want(t *testing.T, err error, code api.Code) {
	t.Helper()
	if api.CodeOf(err) != code {
		t.Fatalf("got %v with the code %q, want %q", err, api.CodeOf(err), code)
	}
}

// A fixture has the tenant acme, with one key.
type fixture struct {
	*Registry
	t          *testing.T
	admin, key string
	now        time.Time
}

func newFixture(t *testing.T, quota api.Quota) *fixture {
	f, dir := &fixture{t: t, now: time.Now()}, t.TempDir()
	db, err := state.Open(filepath.Join(dir, "db"))
	check(t, err)
	t.Cleanup(func() { check(t, db.Close()) })
	db.Now = func() time.Time { return f.now }
	check(t, auth.EnsureAdminKey(db, dir+"/key"))
	f.admin, err = auth.ReadKeyFile(dir + "/key")
	check(t, err)
	f.Registry, err = Open(db)
	check(t, err)
	check(t, failure(f.Create(api.CreateTenantRequest{Name: "acme", Quota: quota})))
	f.key = f.newKey("acme")
	return f
}

func (f *fixture) enter(secret, as string) *Call {
	f.t.Helper()
	call, err := f.Enter(f.t.Context(), secret, as)
	check(f.t, err)
	return call
}

func (f *fixture) newKey(tenant string) string {
	call := f.enter(f.admin, tenant)
	defer call.Close()
	key, err := f.CreateKey(call.Key, api.CreateKeyRequest{})
	check(f.t, err)
	return key.Secret
}

func TestRequestsRefillAtTheRate(t *testing.T) {
	f := newFixture(t, api.Quota{RequestsPerMinute: 6})
	for _, step := range []struct {
		after        time.Duration
		admits, wait int64
	}{{0, 6, 10}, {4 * time.Second, 0, 6}, {6 * time.Second, 1, 10}, {-time.Hour, 0, 10}, {24 * time.Hour, 6, 10}} {
		f.now = f.now.Add(step.after)
		for range step.admits {
			f.enter(f.key, "").Close()
		}
		refusal, _ := errors.AsType[*api.Error](failure(f.Enter(t.Context(), f.key, "")))
		if refusal == nil || refusal.Code != api.CodeRateLimited || refusal.RetryAfterSeconds != step.wait {
			t.Fatalf("%+v: got %+v", step, refusal)
		}
	}
}

func TestConcurrentReservationsNeverPassAQuota(t *testing.T) {
	for _, quota := range []api.Holdings{{Running: 7}, {CPUs: 13}, {MemoryBytes: 700}} {
		f := newFixture(t, api.Quota{Holdings: quota})
		var granted atomic.Int32
		var reserving sync.WaitGroup
		for range 50 {
			reserving.Go(func() {
				if f.Admit(Reservation{Tenant: "acme", Size: api.Size{CPUs: 2, MemoryBytes: 100}, Sandboxes: 2}) == nil {
					granted.Add(1)
				}
			})
		}
		if reserving.Wait(); granted.Load() != 3 {
			t.Errorf("%+v granted %d pairs, want 3", quota, granted.Load())
		}
	}
}

func TestATenantPastItsQuotaCanShrink(t *testing.T) {
	f := newFixture(t, api.Quota{Holdings: api.Holdings{StoredBytes: 10}})
	subject := state.Subject{Tenant: "acme", Sandbox: "s"}
	f.CountStored(subject, 30)
	want(t, f.AdmitStored(subject, 31), api.CodeQuotaExceeded)
	check(t, f.AdmitStored(subject, 20))
	want(t, f.CheckStorage("acme"), api.CodeQuotaExceeded)
	check(t, f.Admit(Reservation{Tenant: "acme", Sandboxes: 1}))
	f.CountStored(subject, 0)
	check(t, f.CheckStorage("acme"))
}

func TestOnlyTheCallsThatLoseTheirAccessEnd(t *testing.T) {
	f := newFixture(t, api.Quota{})
	revoked, other, operator := f.enter(f.key, ""), f.enter(f.newKey("acme"), ""), f.enter(f.admin, "acme")
	expect := func(codes ...api.Code) {
		t.Helper()
		for i, call := range []*Call{revoked, other, operator} {
			want(t, context.Cause(call.Context), codes[i])
		}
	}
	check(t, f.RevokeKey(operator.Key, revoked.Key.ID()))
	expect(api.CodeUnauthorized, "", "")
	want(t, failure(f.CreateKey(revoked.Key, api.CreateKeyRequest{})), api.CodeUnauthorized)
	check(t, failure(f.Update("acme", api.UpdateTenantRequest{Suspended: new(true)})))
	expect(api.CodeUnauthorized, api.CodeTenantSuspended, "")
	check(t, failure(f.Delete("acme")))
	expect(api.CodeUnauthorized, api.CodeTenantSuspended, api.CodeTenantNotFound)
}

func TestOperatorsCannotBeLockedOut(t *testing.T) {
	f := newFixture(t, api.Quota{})
	operator, insider := f.enter(f.admin, "").Key, f.enter(f.newKey(state.DefaultTenant), "").Key
	want(t, failure(f.Delete(state.DefaultTenant)), api.CodeForbidden)
	want(t, failure(f.Update(state.DefaultTenant, api.UpdateTenantRequest{Suspended: new(true)})), api.CodeForbidden)
	want(t, f.RevokeKey(operator, operator.ID()), api.CodeForbidden)
	want(t, f.RevokeKey(insider, operator.ID()), api.CodeKeyNotFound)
	if keys, err := f.Keys(insider); err != nil || len(keys) != 1 || keys[0].Secret != "" {
		t.Errorf("a tenant's key lists %+v, %v", keys, err)
	}
}

func TestADeletionOutlastsCallsFailuresAndTheProcess(t *testing.T) {
	f := newFixture(t, api.Quota{})
	call := f.enter(f.key, "")
	check(t, failure(f.Delete("acme")))
	if f.finishDeletion(t.Context(), "acme", nil) == nil {
		t.Fatal("a tenant went while one of its calls was open")
	}
	call.Close()
	if f.finishDeletion(t.Context(), "acme", []Purge{func(context.Context, string) error { return errors.New("down") }}) == nil {
		t.Fatal("a tenant went although a purge failed")
	}

	next, err := Open(f.db)
	check(t, err)
	want(t, next.Admit(Reservation{Tenant: "acme", Sandboxes: 1}), api.CodeTenantNotFound)
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	next.FinishDeletions(ctx, slog.New(slog.DiscardHandler), func(context.Context, string) error {
		stop()
		return nil
	})
	check(t, failure(next.Create(api.CreateTenantRequest{Name: "acme"})))
	want(t, failure(next.Enter(t.Context(), f.key, "")), api.CodeUnauthorized)
}
