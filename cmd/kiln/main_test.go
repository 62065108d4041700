package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/kilnvm/kiln/api"
)

// recorder stands in for a node. It notes each request, and answers by the ids in it.
type recorder struct {
	mu       sync.Mutex
	requests []string
	ids      []string // of the sandboxes that it lists
	onCreate func()
}

func record(t *testing.T) *recorder {
	r := &recorder{onCreate: func() {}}
	server := httptest.NewServer(r)
	t.Cleanup(server.Close)
	t.Setenv("KILN_URL", server.URL)
	t.Setenv("KILN_API_KEY", "key")
	t.Setenv("KILN_CA_FILE", "")
	t.Setenv("KILN_FINGERPRINT", "")
	return r
}

func (r *recorder) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	body, _ := io.ReadAll(req.Body)
	line := strings.TrimSpace(fmt.Sprint(req.Method, " ", strings.TrimPrefix(req.RequestURI, "/v1/sandboxes"), " ", string(body)))
	r.mu.Lock()
	defer r.mu.Unlock()
	r.requests = append(r.requests, line)
	answer := json.NewEncoder(w)
	if prefix := req.URL.Query(); req.URL.Path == "/v1/sandboxes" && req.Method == http.MethodGet {
		r.requests = r.requests[:len(r.requests)-1]
		var list api.SandboxList
		for _, id := range r.ids {
			if strings.HasPrefix(id, prefix.Get("id_prefix")) {
				list.Sandboxes = append(list.Sandboxes, api.Sandbox{ID: id, Template: "base", State: api.StateRunning})
			}
		}
		_ = answer.Encode(list)
		return
	}
	for word, code := range map[string]api.Code{
		"gone": api.CodeSandboxNotFound, "absent": api.CodeProgramNotFound, "data.txt": api.CodeProgramNotExecutable,
	} {
		if problem := api.Errorf(code, "no \x1b[2J"); strings.Contains(line, word) {
			w.WriteHeader(problem.Status)
			_ = answer.Encode(problem)
			return
		}
	}
	if req.Method == http.MethodPost && req.URL.Path == "/v1/sandboxes" {
		r.onCreate()
	}
	if strings.HasSuffix(req.URL.Path, "/stream") {
		_ = answer.Encode(api.ProcessEvent{Type: api.EventProcess, Process: &api.Process{ID: "p"}})
		_ = answer.Encode(api.ProcessEvent{Type: api.EventExit, Exit: &api.Exit{Code: 7}})
		return
	}
	_ = answer.Encode(api.Sandbox{ID: "s", Labels: map[string]string{"a": "1", "b": "2"}})
}

func (r *recorder) last() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.requests) == 0 {
		return ""
	}
	return r.requests[len(r.requests)-1]
}

func kiln(ctx context.Context, line string) (status int, output string) {
	var out strings.Builder
	root := newRoot()
	root.SetArgs(strings.Fields(line))
	root.SetIn(strings.NewReader(""))
	root.SetOut(&out)
	root.SetErr(&out)
	return execute(ctx, root), out.String()
}

func TestCommandLines(t *testing.T) {
	for _, test := range []struct {
		line   string
		status int
		last   string // request
	}{
		{"exec s ls -l --help", 7, `POST /s/exec/stream {"command":["ls","-l","--help"]}`},
		{"exec s -- ls -- -l", 7, `POST /s/exec/stream {"command":["ls","--","-l"]}`},
		{"exec -u me s -w /x -e A=1,2 --timeout 1.5 -- -x", 7,
			`POST /s/exec/stream {"command":["-x"],"env":{"A":"1,2"},"workdir":"/x","user":"me","timeout_seconds":1.5}`},
		{"exec -d s sleep 9", 0, `POST /s/processes {"command":["sleep","9"]}`},
		{"exec gone id", 125, `POST /gone/exec/stream {"command":["id"]}`},
		{"exec s data.txt", 126, `POST /s/exec/stream {"command":["data.txt"]}`},
		{"exec s absent", 127, `POST /s/exec/stream {"command":["absent"]}`},
		{"exec s --help", 0, ""},
		{"exec s --", 125, ""},
		{"exec s --nonsense id", 125, ""},
		{"exec -it s sh", 125, ""},
		{"run t id", 7, "DELETE /s"},
		{"run t -v -- absent", 127, "DELETE /s"},
		{"run -it t sh", 125, "DELETE /s"},
		{"create t --timeout 7d --idle 100ms -l a=b=c", 0, `POST  {"template":"t","labels":{"a":"b=c"},"timeout_seconds":604800,"idle_seconds":1}`},
		{"create --checkpoint s:c", 0, `POST  {"checkpoint":{"sandbox":"s","checkpoint":"c"}}`},
		{"create t --checkpoint s:c", 2, ""},
		{"create --timeout -1", 2, ""},
		{"create --timeout NaN", 2, ""},
		{"create --on-timeout stop", 2, ""},
		{"update s --timeout 0 --auto-resume=false", 0, `PATCH /s {"timeout_seconds":0,"auto_resume":false}`},
		{"update s -l c=3 --remove-label a", 0, `PATCH /s {"labels":{"b":"2","c":"3"}}`},
		{"update s", 2, ""},
		{"rm gone s", 1, "DELETE /s"},
		{"rm -f gone", 0, "DELETE /gone"},
		{"rm -f", 0, ""},
		{"rm", 2, ""},
		{"fork -n 0 s", 2, ""},
		{"rollback s", 0, `POST /s/rollback {"checkpoint":"latest"}`},
		{"checkpoint s c --wait stored", 0, `POST /s/checkpoints {"name":"c","wait":"stored"}`},
		{"checkpoint rm s c", 0, "DELETE /s/checkpoints/c"},
		{"template build t", 2, ""},
		{"template build t --image i --memory lots", 2, ""},
		{"template nonsense", 2, ""},
		{"egress nonsense", 2, ""},
		{"delete s", 0, "DELETE /s"},
		{"doctor --for nonsense", 2, ""},
		{"nonsense", 2, ""},
	} {
		node := record(t)
		status, output := kiln(t.Context(), test.line)
		if status != test.status || node.last() != test.last || strings.Contains(output, "\x1b") {
			t.Errorf("kiln %s\nstatus %d, want %d\nsent %s\nwant %s\n%q", test.line, status, test.status, node.last(), test.last, output)
		}
	}
}

func TestRunDeletesASandboxThatWasInterruptedWhileBeingCreated(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	node := record(t)
	node.onCreate = cancel
	if status, _ := kiln(ctx, "run t id"); status == 0 || node.last() != "DELETE /s" {
		t.Fatal(status, node.last())
	}
}

func TestEmptyListingsAreJSONArrays(t *testing.T) {
	record(t)
	for _, line := range []string{"ls", "ps s", "template ls", "checkpoint ls s"} {
		if status, output := kiln(t.Context(), line+" --json"); status != 0 || output != "[]\n" {
			t.Errorf("%s: %d, %q", line, status, output)
		}
	}
}
