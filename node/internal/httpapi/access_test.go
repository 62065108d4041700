package httpapi

import (
	"context"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/observe/audit"
	"github.com/kilnvm/kiln/node/internal/observe/metrics"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
	"github.com/kilnvm/kiln/node/internal/tenancy/auth"
)

func TestARouteMustSayWhoMayUseIt(t *testing.T) {
	s := New(Config{})
	for _, r := range []route{
		{pattern: "GET /v1/no-scope"},
		{pattern: "GET /v1/unknown-scope", scope: "admin"},
		{pattern: "GET /v1/open-and-scoped", open: true, scope: api.ScopeTenant},
		{pattern: "GET /v1/open-and-waking", open: true, wakes: true},
		{pattern: "GET /v1/read-only-and-waking", scope: api.ScopeReadOnly, wakes: true},
	} {
		t.Run(r.pattern, func(t *testing.T) {
			defer func() {
				if recover() == nil {
					t.Error("it was registered")
				}
			}()
			register(s, r, func(context.Context, *nothing) (*nothing, error) { return nil, nil })
		})
	}
}

func TestNoRouteOfTheAPIIsOpenAndNoReadOnlyOneWrites(t *testing.T) {
	for pattern, r := range New(Config{}).routes {
		if r.open && strings.Contains(pattern, "/v1/") || r.scope == api.ScopeReadOnly && pattern != "/" && !strings.HasPrefix(pattern, "GET ") {
			t.Errorf("%s asks too little of its caller", pattern)
		}
	}
}

func TestWhoGetsIn(t *testing.T) {
	db, err := state.Open(t.TempDir() + "/db")
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	secrets := map[api.Scope]string{}
	for _, scope := range widening {
		secret, key := auth.NewKey()
		key.Tenant, key.Operator, key.ReadOnly = state.DefaultTenant, scope == api.ScopeOperator, scope == api.ScopeReadOnly
		if secrets[scope], err = secret, db.PutKey(key); err != nil {
			t.Fatal(err)
		}
	}
	tenants, err := tenancy.Open(db)
	if err != nil {
		t.Fatal(err)
	}
	log := slog.New(slog.DiscardHandler)
	trail, err := audit.Open(t.TempDir(), 1<<20, false, log)
	if err != nil {
		t.Fatal(err)
	}
	defer trail.Close()
	s := New(Config{DB: db, Tenants: tenants, Log: log, Audit: trail, Metrics: metrics.New()})
	register(s, route{pattern: "GET /v1/later", id: "later", scope: api.ScopeOperator}, func(context.Context, *nothing) (*nothing, error) { return nil, nil })
	s.mux.HandleFunc("/by-hand", func(http.ResponseWriter, *http.Request) {})

	for _, test := range []struct {
		handler http.Handler
		path    string
		want    [3]int // from the narrowest scope
	}{
		{s, "/v1/later", [3]int{403, 403, 204}},
		{s, "/metrics", [3]int{403, 403, 200}},
		{s.ForTenants(), "/openapi.json", [3]int{200, 200, 200}},
		{s.ForTenants(), "/healthz", [3]int{204, 204, 204}},
		{s, "/by-hand", [3]int{403, 403, 200}},
		{s, "/v1/nonsense", [3]int{404, 404, 404}},
		{s, "/v1/keys", [3]int{403, 200, 200}},
		{s.ForTenants(), "/v1/tenants", [3]int{200, 200, 403}},
	} {
		for i, scope := range widening {
			request, answer := httptest.NewRequest(http.MethodGet, test.path, nil), httptest.NewRecorder()
			request.Header.Set("Authorization", "Bearer "+secrets[scope])
			if test.handler.ServeHTTP(answer, request); answer.Code != test.want[i] {
				t.Errorf("%s with the scope %s: %d, want %d", test.path, scope, answer.Code, test.want[i])
			}
		}
	}
}
