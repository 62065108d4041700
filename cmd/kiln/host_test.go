package main

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/kilnvm/kiln/api"
)

func TestCheckConfigTakesTheManualsExample(t *testing.T) {
	_, made := kiln(t.Context(), "host new-key")
	setting, key, _ := strings.Cut(strings.TrimSpace(made), "\n")
	if want := fmt.Sprintf(`operator_key_sha256 = "%x"`, sha256.Sum256([]byte(key))); setting != want {
		t.Errorf("new-key printed %q", made)
	}
	manual, err := os.ReadFile("../../docs/host-config.md")
	if err != nil {
		t.Fatal(err)
	}
	example := regexp.MustCompile("(?s)```toml\n(.*?)```").FindStringSubmatch(string(manual))[1]
	example = strings.Replace(example, `operator_key_sha256 = "…"`, setting, 1)
	for more, want := range map[string]string{
		"":                             "is valid; machines with settings of their own: 2",
		"node.sandbox.memroy = '1G'":   `machines."52:54:00:12:34:56": [node]: there is no key "sandbox.memroy"`,
		"node.sandbox.memory = 'lots'": `[node]: "lots" is not a size`,
		"node.ingress.domain = 'a:1'":  "[node]: ingress.domain",
	} {
		file := filepath.Join(t.TempDir(), "host.toml")
		if err := os.WriteFile(file, []byte(example+more), 0o600); err != nil {
			t.Fatal(err)
		}
		if status, output := kiln(t.Context(), "host check-config "+file); (status == 0) != (more == "") || !strings.Contains(output, want) {
			t.Errorf("with %q: status %d, %s", more, status, output)
		}
	}
}

func TestHostCommandsTellHowTheHostCameBack(t *testing.T) {
	a, b := api.Slot{Name: "a", Version: "A"}, api.Slot{Name: "b", Version: "B", State: api.SlotNext}
	staged, before := api.HostChange{Next: b}, api.Host{BootID: "1", Running: a, Other: b}
	busy, unknown := api.Errorf(api.CodeHostBusy, "busy"), api.Errorf(api.CodeUnauthorized, "unknown key")
	for _, test := range []struct {
		line    string
		answers []any // in turn
		status  int
		says    string
	}{
		{"update main.go", []any{staged, before, api.Host{BootID: "2", Running: b, NotReady: "on trial"}, api.Host{BootID: "2", Running: b}}, 0, "on trial\nB\n"},
		{"update main.go", []any{staged, before, before, api.Host{BootID: "3", Running: a}}, 1, "B failed its trial, and the host has returned to A"},
		{"update main.go --no-reboot", []any{staged}, 0, "next boot runs B"},
		{"rollback", []any{api.HostChange{Next: a}}, 0, "next boot runs A"},
		{"apply-config main.go", []any{api.HostConfig{SHA256: "abc"}, busy, struct{}{}}, 0, "abc\n"},
		{"apply-config main.go", []any{api.HostConfig{}, unknown, api.Host{Config: api.HostConfig{Reverted: "too late"}}}, 1, "taken back: too late"},
	} {
		var mu sync.Mutex
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			mu.Lock()
			defer mu.Unlock()
			if problem, ok := test.answers[0].(*api.Error); ok {
				w.WriteHeader(problem.Status)
			}
			_ = json.NewEncoder(w).Encode(test.answers[0])
			test.answers = test.answers[1:]
		}))
		t.Setenv("KILN_URL", server.URL)
		t.Setenv("KILN_API_KEY", "key")
		status, output := kiln(t.Context(), "host "+test.line)
		if server.Close(); status != test.status || !strings.Contains(output, test.says) || len(test.answers) > 0 {
			t.Errorf("%s: status %d, with %d answers left:\n%s", test.line, status, len(test.answers), output)
		}
	}
}
