package e2b

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
)

// ask makes a GET as an SDK would, of a node whose /v1 answers every call with answer.
func ask(t *testing.T, path string, answer any) *httptest.ResponseRecorder {
	v1 := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { writeJSON(w, http.StatusOK, answer) })
	w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(t.Context(), http.MethodGet, path, nil)
	r.Header.Set("X-API-Key", "key")
	New(Config{Log: slog.New(slog.DiscardHandler)}).Beside(v1).ServeHTTP(w, r)
	return w
}

func listed(t *testing.T, path string, answer any) (states []string) {
	t.Helper()
	var items []struct{ SandboxID, State string }
	if w := ask(t, path, answer); json.Unmarshal(w.Body.Bytes(), &items) != nil {
		t.Fatalf("%s gave %d %s", path, w.Code, w.Body)
	}
	for _, item := range items {
		states = append(states, item.SandboxID+" is "+item.State)
	}
	slices.Sort(states)
	return states
}

func TestOnlyAPausedSandboxIsShownAsPaused(t *testing.T) {
	var list api.SandboxList
	for _, state := range []api.State{api.StateRunning, api.StatePaused, api.StateFailed, api.StateUnavailable} {
		list.Sandboxes = append(list.Sandboxes, api.Sandbox{ID: string(state), State: state, CreatedAt: time.Now(), Failure: &api.Failure{Reason: "its kernel panicked"}})
	}
	for path, want := range map[string][]string{
		"/v2/sandboxes":              {"paused is paused", "running is running", "unavailable is running"},
		"/v2/sandboxes?state=paused": {"paused is paused"},
		"/sandboxes":                 {"running is running", "unavailable is running"},
	} {
		if got := listed(t, path, list); !slices.Equal(got, want) {
			t.Errorf("%s lists %q, want %q", path, got, want)
		}
	}
	if w := ask(t, "/sandboxes/failed", list.Sandboxes[2]); w.Code != http.StatusConflict || !strings.Contains(w.Body.String(), "its kernel panicked") {
		t.Errorf("a failed sandbox is described as %d %s", w.Code, w.Body)
	}
	if w := ask(t, "/sandboxes/unavailable", list.Sandboxes[3]); w.Code != http.StatusServiceUnavailable {
		t.Errorf("an unavailable sandbox is described as %d %s", w.Code, w.Body)
	}
}

func TestAListingThatLacksANodeFails(t *testing.T) {
	for _, path := range []string{"/sandboxes", "/v2/sandboxes"} {
		if w := ask(t, path, api.SandboxList{Unanswered: []string{"silent"}}); w.Code != http.StatusServiceUnavailable || !strings.Contains(w.Body.String(), "silent") {
			t.Errorf("%s gave %d %s", path, w.Code, w.Body)
		}
	}
}

func TestTheRouteWithNoPagesListsAll(t *testing.T) {
	var sandboxes api.SandboxList
	for i := range 250 {
		sandboxes.Sandboxes = append(sandboxes.Sandboxes, api.Sandbox{ID: fmt.Sprint(i), State: api.StateRunning, CreatedAt: time.Now()})
	}
	for path, want := range map[string]int{"/sandboxes": 250, "/sandboxes?limit=7": 7, "/v2/sandboxes": maxPage} {
		if got := len(listed(t, path, sandboxes)); got != want {
			t.Errorf("%s lists %d, want %d", path, got, want)
		}
	}
}
