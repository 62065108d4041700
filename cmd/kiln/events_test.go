package main

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

// The pause falls between the cursor and the history, and so is in both.
func TestEventsOfASandboxGoOnFromItsHistoryToItsDelete(t *testing.T) {
	created, paused := api.Event{Sandbox: one, Type: api.EventCreated}, api.Event{Sandbox: one, Type: api.EventPaused}
	mux := http.NewServeMux()
	answer := func(pattern string, values ...any) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, _ *http.Request) {
			for _, value := range values {
				_ = json.NewEncoder(w).Encode(value)
			}
		})
	}
	answer("/v1/sandboxes", api.SandboxList{Cursor: "n-1"})
	answer("/v1/sandboxes/{id}/events", api.History{Events: []api.Event{created, paused}, Unanswered: []string{"node01"}})
	answer("/v1/events", paused, api.Event{Sandbox: other, Type: api.EventFailed}, api.Event{Sandbox: one, Type: api.EventDeleted})
	record(t)
	node := httptest.NewServer(mux)
	defer node.Close()
	t.Setenv("KILN_URL", node.URL)

	for flag, want := range map[string]string{
		"--follow=true":  "node01 sandbox.created sandbox.paused sandbox.deleted",
		"--follow=false": "node01 sandbox.created sandbox.paused",
	} {
		status, output := kiln(t.Context(), "events "+flag+" "+one)
		if got := strings.Join(regexp.MustCompile(`node01|sandbox\.\w+`).FindAllString(output, -1), " "); status != 0 || got != want {
			t.Errorf("%s gave %d:\n%s", flag, status, output)
		}
	}
}
