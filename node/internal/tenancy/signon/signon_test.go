package signon

import (
	"cmp"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

type claims = map[string]any

// A rig has a provider whose token endpoint takes a code for the ID token itself.
type rig struct {
	*Service
	t      *testing.T
	issuer string
	key    jose.JSONWebKey
	now    time.Time
}

func newKey() jose.JSONWebKey {
	return jose.JSONWebKey{Key: must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)), KeyID: "one"}
}

func newRig(t *testing.T, lifetime time.Duration) *rig {
	r := &rig{t: t, key: newKey(), now: time.Now()}
	keys := must(json.Marshal(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{r.key.Public()}}))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, cmp.Or(map[string]string{"/keys": string(keys), "/token": fmt.Sprintf(`{"access_token":"a","id_token":%q}`, request.FormValue("code"))}[request.URL.Path],
			fmt.Sprintf(`{"issuer":%q,"jwks_uri":"%[1]s/keys","authorization_endpoint":"%[1]s/auth","token_endpoint":"%[1]s/token"}`, r.issuer)))
	}))
	t.Cleanup(server.Close)
	db, keysFile, log := must(state.Open(filepath.Join(t.TempDir(), "db"))), filepath.Join(t.TempDir(), "keys"), slog.New(slog.DiscardHandler)
	t.Cleanup(func() { _ = db.Close() })
	must(0, os.WriteFile(keysFile, append([]byte("\ufeff"), keys...), 0o600))
	r.issuer, db.Now = server.URL, func() time.Time { return r.now }
	r.Service = &Service{Tenants: must(tenancy.Open(db)), Now: db.Now, HoldNewFormats: func() error { return nil }, Providers: map[string]*Provider{
		"corp": must(NewProvider(Settings{Issuer: r.issuer, ClientID: "console", CLIClientID: "cli", Audience: "jobs", KeyLifetime: lifetime, Roles: []Role{
			{Group: "admins", Tenant: "default", Scope: api.ScopeOperator},
			{Group: "devs", Tenant: "acme", Scope: api.ScopeTenant},
			{Group: "devs", Tenant: "default", Scope: api.ScopeReadOnly},
			{Claims: map[string]string{"sub": "repo:acme/app:*", "protected": "true"}, Tenant: "acme", Scope: api.ScopeTenant},
			{Group: "early", Tenant: "absent", Scope: api.ScopeTenant},
		}}, log)),
		"cluster": must(NewProvider(Settings{Issuer: "https://cluster.invalid", Audience: "jobs", KeysFile: keysFile, Roles: []Role{
			{Claims: map[string]string{"sub": "system:serviceaccount:ci:runner"}, Tenant: "acme", Scope: api.ScopeReadOnly},
		}}, log)),
	}}
	must(r.Tenants.Create(api.CreateTenantRequest{Name: "acme"}))
	return r
}

// token is a developer's at the command line, but for the changes.
func (r *rig) token(key jose.JSONWebKey, changes claims) string {
	all := claims{"iss": r.issuer, "aud": "cli", "sub": "u1", "email": "dev@example.com", "groups": []string{"devs"}, "exp": time.Now().Add(time.Hour).Unix()}
	maps.Copy(all, changes)
	return must(jwt.Signed(must(jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: key}, nil))).Claims(all).Serialize())
}

func (r *rig) outcome(request api.SignOnRequest, operators bool) string {
	key, _, err := r.SignOn(r.t.Context(), request, operators)
	if err != nil {
		return fmt.Sprint(api.CodeOf(err), ": ", err)
	}
	return fmt.Sprint(key.Scope, " in ", key.Tenant, " for ", key.ExpiresAt.Sub(r.now).Round(time.Hour))
}

var job = claims{"aud": []string{"jobs"}, "sub": "repo:acme/app:ref:main", "protected": true, "groups": nil}

func TestWhoGetsWhichKey(t *testing.T) {
	r := newRig(t, 0)
	for _, c := range []struct {
		changes      claims
		tenant, want string
	}{
		{nil, "", "tenant in acme for 12h"},
		{nil, "default", "read-only in default"},
		{claims{"groups": "admins"}, "", "operator in default"},
		{job, "", "tenant in acme for 1h"},
		{claims{"iss": "https://cluster.invalid", "aud": "jobs", "sub": "system:serviceaccount:ci:runner"}, "", "read-only in acme for 1h"},

		{nil, "other", `no role in the tenant "other"`},
		{claims{"groups": []string{"devs2"}}, "", `forbidden: the subject "u1", whose token has the groups ["devs2"]`},
		{claims{"groups": "early"}, "", "does not exist"},
		{claims{"aud": "jobs", "sub": "repo:acme/app2:ref:main", "protected": true, "groups": nil}, "", "no role"},
		{claims{"aud": "jobs", "sub": "repo:acme/app:ref:main", "groups": nil}, "", "no role"},
		{claims{"iss": "https://cluster.invalid", "aud": "jobs"}, "", "no role"}, // another provider's group
		{claims{"exp": time.Now().Unix() - 1}, "", "expired"},
		{claims{"exp": nil}, "", "unauthorized"},
		{claims{"nbf": time.Now().Add(time.Hour).Unix()}, "", "unauthorized"},
		{claims{"aud": "another"}, "", "no provider"},
		{claims{"aud": "console"}, "", "no provider"},
		{claims{"aud": []string{"another", "cli"}, "azp": "another"}, "", "another client"},
		{claims{"iss": r.issuer + "/"}, "", "no provider"},
		{claims{"sub": ""}, "", "its subject"},
	} {
		if got := r.outcome(api.SignOnRequest{Token: r.token(r.key, c.changes), Tenant: c.tenant}, true); !strings.Contains(got, c.want) {
			t.Errorf("%v: got %s, want %s", c.changes, got, c.want)
		}
	}
	unsigned := "eyJhbGciOiJub25lIn0." + strings.Split(r.token(r.key, nil), ".")[1] + "."
	for _, token := range []string{r.token(newKey(), nil), unsigned, "word"} {
		if got := r.outcome(api.SignOnRequest{Token: token}, true); !strings.HasPrefix(got, "unauthorized") {
			t.Errorf("a forged token gave %s", got)
		}
	}
	if got := r.outcome(api.SignOnRequest{Token: r.token(r.key, claims{"groups": []string{"admins", "devs"}})}, false); !strings.HasPrefix(got, "tenant in acme") {
		t.Errorf("an address for tenants gave %s", got)
	}
}

func TestACodeIsGoodOnlyForItsOwnSignIn(t *testing.T) {
	r, begin := newRig(t, 0), api.StartSignOnRequest{Provider: "corp", RedirectURI: "https://kiln.test/console/"}
	started, other := must(r.Start(t.Context(), begin)), must(r.Start(t.Context(), begin))
	query := must(url.Parse(started.URL)).Query()
	if query.Get("code_challenge_method") != "S256" || query.Get("state") != started.State || strings.Contains(started.URL, started.Verifier) {
		t.Errorf("the flow begins at %s", started.URL)
	}
	code := r.token(r.key, claims{"aud": "console", "nonce": query.Get("nonce")})
	for want, c := range map[string]api.SignOnCode{
		"tenant in acme":    {Code: code, Verifier: started.Verifier, Issuer: r.issuer},
		"another sign-in":   {Code: code, Verifier: other.Verifier},
		"the sign-in began": {Code: code, Verifier: started.Verifier, Issuer: "https://other.test"},
		"audience":          {Code: r.token(r.key, claims{"nonce": query.Get("nonce")}), Verifier: started.Verifier},
	} {
		c.StartSignOnRequest = begin
		if got := r.outcome(api.SignOnRequest{Code: &c}, true); !strings.Contains(got, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestAKeyEndsWithItsCallsAndItsHeirs(t *testing.T) {
	r, ctx := newRig(t, time.Second), t.Context()
	signOn := func(changes claims) (key, heir api.Key, call *tenancy.Call) {
		key, _, err := r.SignOn(ctx, api.SignOnRequest{Token: r.token(r.key, changes)}, true)
		call = must(r.Tenants.Enter(ctx, must(key, err).Secret, ""))
		t.Cleanup(call.Close)
		return key, must(r.Tenants.CreateKey(call.Key, api.CreateKeyRequest{})), call
	}
	jobs, jobsHeir, call := signOn(job)
	persons, lasting, _ := signOn(nil)
	if <-call.Context.Done(); !strings.Contains(context.Cause(call.Context).Error(), "expired") {
		t.Errorf("the call ended by %v", context.Cause(call.Context))
	}
	r.now = r.now.Add(time.Second)
	for _, key := range []api.Key{jobs, jobsHeir, persons} {
		if _, err := r.Tenants.Enter(ctx, key.Secret, ""); api.CodeOf(err) != api.CodeUnauthorized {
			t.Errorf("%+v gets %v", key, err)
		}
	}
	if _, err := r.Tenants.SignOff(ctx, lasting.Secret); api.CodeOf(err) != api.CodeInvalidRequest {
		t.Errorf("a sign-off with a key that lasts gave %v", err)
	}

	last, _, _ := signOn(nil)
	must(r.Tenants.SignOff(ctx, last.Secret))
	r.now = r.now.Add(-time.Second) // which would bring back any that had not been cleared away
	if left := must(r.Tenants.Keys(call.Key)); len(left) != 2 || left[0].Principal != nil || left[1].Principal != nil {
		t.Errorf("the keys are %+v", left)
	}
}

func TestRolesThatLetAnyoneInAreRefused(t *testing.T) {
	for _, claims := range []map[string]string{nil, {"sub": "*"}, {"sub": ""}, {"sub": "a*b"}, {"email": "me@example.com"}} {
		if (Role{Claims: claims, Tenant: "acme", Scope: api.ScopeTenant}).Check() == nil {
			t.Errorf("a role for %v was accepted", claims)
		}
	}
}
