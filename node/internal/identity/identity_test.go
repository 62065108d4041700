package identity

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/node/internal/secret/seal"
	"github.com/kilnvm/kiln/node/internal/state"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A fleet is nodes with one store and one clock. The first serves the documents.
type fleet struct {
	t       *testing.T
	url     string
	objects store.Store
	sealer  *seal.Sealer
	first   *Issuer
	ahead   atomic.Int64
}

func (f *fleet) now() time.Time { return time.Now().Add(time.Duration(f.ahead.Load())) }

func (f *fleet) pass(d time.Duration) { f.ahead.Add(int64(d)) }

func newFleet(t *testing.T) *fleet {
	f := &fleet{t: t, objects: &storetest.Memory{}, sealer: &seal.Sealer{File: storetest.AgeIdentity(t)}}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_ = json.NewEncoder(w).Encode(map[string]any{api.DiscoveryPath: f.first.Discovery(), api.KeySetPath: must(f.first.KeySet(r.Context()))}[r.URL.Path])
	}))
	t.Cleanup(server.Close)
	f.url = server.URL
	f.first = f.node(nil, f.objects)
	return f
}

func (f *fleet) node(db *state.DB, objects store.Store) *Issuer {
	if db == nil {
		db = must(state.Open(filepath.Join(f.t.TempDir(), "db")))
		db.Now = f.now
		f.t.Cleanup(func() { _ = db.Close() })
	}
	return must(Open(f.t.Context(), Config{URL: f.url, RotateEvery: 24 * time.Hour, DB: db, Store: objects, Sealer: f.sealer, Log: slog.New(slog.DiscardHandler)}))
}

// verify is go-oidc with nothing cached.
func (f *fleet) verify(token string) (*oidc.IDToken, error) {
	return must(oidc.NewProvider(f.t.Context(), f.url)).Verifier(&oidc.Config{ClientID: "api", Now: f.now}).Verify(f.t.Context(), token)
}

var (
	claims = Claims{Tenant: "acme", TenantID: "acme.1", Sandbox: "box", Execution: "run", Template: "base", Labels: map[string]string{"sub": "another"}}
	forAPI = api.IdentityToken{Name: "t", Audience: "api"}
)

func workloadOn(i *Issuer) *Workload {
	return &Workload{Issuer: i, Claims: func() Claims { return claims }}
}

func (f *fleet) token(i *Issuer) string {
	return must(workloadOn(i).Token(forAPI).Get(f.t.Context())).Token
}

func TestTokensOutlastARotationAndNotARevocation(t *testing.T) {
	f, ctx := newFleet(t), t.Context()
	other := f.node(nil, f.objects)
	before := f.token(other)
	verified := must(f.verify(before))
	var got Claims
	if check(t, verified.Claims(&got)); verified.Subject != "tenant:acme.1:sandbox:box" || fmt.Sprint(got) != fmt.Sprint(claims) {
		t.Errorf("the token is %s's, with %+v", verified.Subject, got)
	}
	exported := &oidc.StaticKeySet{}
	for _, key := range must(f.first.KeySet(ctx)).Keys {
		if exported.PublicKeys = append(exported.PublicKeys, key.Key); !key.IsPublic() {
			t.Fatal("a private key is published")
		}
	}

	check(t, f.first.Rotate(ctx, false))
	lagging, after := f.token(other), f.token(f.first)
	for _, token := range []string{before, lagging, after} {
		must(f.verify(token))
		must(exported.VerifySignature(ctx, token))
	}
	if header := func(token string) string { return strings.Split(token, ".")[0] }; header(after) == header(before) {
		t.Error("the key has not changed")
	}

	held := workloadOn(f.first).Token(forAPI)
	must(held.Get(ctx))
	check(t, f.first.Rotate(ctx, true))
	for _, token := range []string{before, after} {
		if _, err := f.verify(token); err == nil {
			t.Error("a token has outlived the revocation of its key")
		}
	}
	must(f.verify(must(held.Get(ctx)).Token))
}

func TestKeysRotateUnaskedAndOnce(t *testing.T) {
	f, ctx := newFleet(t), t.Context()
	other := f.node(nil, f.objects)
	old := f.token(f.first)
	next := f.first.keys.Load().Next.KeyID
	f.pass(24 * time.Hour)
	check(t, errors.Join(other.Sync(ctx), f.first.Sync(ctx)))
	if keys := must(f.first.KeySet(ctx)).Keys; len(keys) != 3 || keys[0].KeyID != next {
		t.Errorf("after one period there are %d keys, and %s signs in place of %s", len(keys), keys[0].KeyID, next)
	}
	if _, err := f.verify(old); err == nil {
		t.Error("a token has not expired")
	}
	if f.pass(retiredFor); len(must(f.first.KeySet(ctx)).Keys) != 2 {
		t.Error("a retired key is still published")
	}
}

type downStore struct{ store.Store }

func (downStore) Get(context.Context, string) ([]byte, store.Version, error) {
	return nil, store.Absent, fmt.Errorf("%w: the-bucket", store.ErrUnavailable)
}

func TestTheNodesCopyStandsInForTheStore(t *testing.T) {
	f, ctx := newFleet(t), t.Context()
	before := f.token(f.first)
	must(f.verify(f.token(f.node(f.first.DB, downStore{}))))
	if _, err := workloadOn(f.node(nil, downStore{})).Token(forAPI).Get(ctx); err == nil || strings.Contains(err.Error(), "the-bucket") {
		t.Errorf("a node with no keys tells its guest: %v", err)
	}
	content, _, _ := f.objects.Get(ctx, object)
	if check(t, f.objects.Delete(ctx, object)); strings.Contains(string(content), `"d"`) {
		t.Error("the keys are stored in the clear")
	}
	check(t, f.first.Sync(ctx))
	f.first = f.node(nil, f.objects)
	must(f.verify(before))
}

func TestALoginIsKeptRenewedAndNeverQuoted(t *testing.T) {
	f, ctx := newFleet(t), t.Context()
	var logins atomic.Int32
	var refusing atomic.Bool
	vault := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if n := logins.Add(1); !refusing.Load() {
			fmt.Fprintf(w, `{"auth":{"client_token":"vault-token-%d","lease_duration":300}}`, n)
			return
		}
		w.WriteHeader(http.StatusBadRequest)
		fmt.Fprintf(w, `{"errors":[%q]}`, must(io.ReadAll(r.Body)))
	}))
	defer vault.Close()
	w := workloadOn(f.first)
	w.Connect = func() (*http.Client, func(), error) { return vault.Client(), func() {}, nil }
	want := func(after time.Duration, role, text string, calls int32) {
		t.Helper()
		f.pass(after)
		c, err := w.Vault(api.VaultAccess{Address: vault.URL, Role: role}).Get(ctx)
		if got := fmt.Sprint(c.Token, err); !strings.Contains(got, text) || strings.Contains(got, "eyJ") || logins.Load() != calls {
			t.Fatalf("after %d logins got %s, want %s after %d", logins.Load(), got, text, calls)
		}
	}
	want(0, "a", "vault-token-1", 1)
	want(190*time.Second, "a", "vault-token-1", 1)
	want(20*time.Second, "a", "vault-token-2", 2)
	refusing.Store(true)
	want(210*time.Second, "a", "vault-token-2", 3)
	want(0, "b", "did not log in tenant:acme.1:sandbox:box", 4) // the other role's token must not stand in
	want(0, "b", "it answered 400", 4)
	refusing.Store(false)
	want(retryAfter, "b", "vault-token-5", 5)
}
