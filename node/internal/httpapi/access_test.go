package httpapi

import (
	"context"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"

	"github.com/danielgtaylor/huma/v2"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/observe/audit"
	"github.com/kilnvm/kiln/node/internal/observe/metrics"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
	"github.com/kilnvm/kiln/node/internal/tenancy/auth"
)

func TestTheTableOfScopesMatchesTheRoutes(t *testing.T) {
	unseen := slices.Concat(leastScope[api.ScopeReadOnly], leastScope[api.ScopeTenant], leastScope[api.ScopeOperator], []string{"health", "readiness"})
	for _, item := range New(Config{}).OpenAPI().Paths {
		for _, op := range []*huma.Operation{item.Get, item.Post, item.Put, item.Patch, item.Delete} {
			if op == nil {
				continue
			}
			if i := slices.Index(unseen, op.OperationID); i >= 0 {
				unseen = slices.Delete(unseen, i, i+1)
			} else {
				t.Errorf("%s is for operators by default; put it in leastScope", op.OperationID)
			}
		}
	}
	if len(unseen) > 0 {
		t.Errorf("leastScope lists %v twice, or there are no such routes", unseen)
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
	register(s, route{pattern: "GET /v1/later", id: "later"}, func(context.Context, *nothing) (*nothing, error) { return nil, nil })
	s.mux.HandleFunc("/by-hand", func(http.ResponseWriter, *http.Request) {})

	for _, test := range []struct {
		handler http.Handler
		path    string
		want    [3]int // from the narrowest scope
	}{
		{s, "/v1/later", [3]int{403, 403, 204}},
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
