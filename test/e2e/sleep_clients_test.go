package e2e

import (
	"cmp"
	"embed"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"log"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testimage"
)

//go:embed testdata/sleep
var modelClients embed.FS

// A slowModel is api.test. It answers as OpenAI and Anthropic do, once it is told to.
type slowModel struct {
	token  string
	answer chan struct{}

	mu    sync.Mutex
	asked map[string]int // by the model's name
}

func answerTo(name string) []string { return []string{name, " has", " its", " whole", " answer"} }

func (m *slowModel) calls() map[string]int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.asked)
}

func (m *slowModel) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	question := struct {
		Model  string
		Stream bool
	}{Model: "websocket"}
	_ = json.NewDecoder(r.Body).Decode(&question)
	if cmp.Or(r.Header.Get("X-Api-Key"), strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")) != m.token {
		http.Error(w, "wrong key", http.StatusUnauthorized)
		return
	}
	m.mu.Lock()
	m.asked[question.Model]++
	m.mu.Unlock()
	words, anthropic := answerTo(question.Model), r.URL.Path == "/v1/messages"
	const message = `{"id":"1","type":"message","role":"assistant","model":"m","usage":{"input_tokens":1,"output_tokens":1},"content":[%s]}`
	switch whole := strings.Join(words, ""); {
	case r.URL.Path == "/socket":
		if socket, err := websocket.Accept(w, r, nil); err == nil {
			<-m.answer
			_ = socket.Write(r.Context(), websocket.MessageText, []byte(whole))
			_ = socket.Close(websocket.StatusNormalClosure, "")
		}
	case question.Stream:
		w.Header().Set("Content-Type", "text/event-stream")
		send := func(kind, format string, args ...any) {
			if anthropic {
				fmt.Fprintf(w, "event: %s\n", kind)
				format = `{"type":"` + kind + `"` + format + "}"
			}
			fmt.Fprintf(w, "data: "+format+"\n\n", args...)
			w.(http.Flusher).Flush()
		}
		if w.(http.Flusher).Flush(); anthropic {
			send("message_start", `,"message":`+message, "")
			send("content_block_start", `,"index":0,"content_block":{"type":"text","text":""}`)
			defer send("message_stop", "")
		} else {
			defer send("", "[DONE]")
		}
		<-m.answer
		for _, word := range words {
			if time.Sleep(200 * time.Millisecond); anthropic {
				send("content_block_delta", `,"index":0,"delta":{"type":"text_delta","text":%q}`, word)
			} else {
				send("", `{"choices":[{"index":0,"delta":{"content":%q}}]}`, word)
			}
		}
	case anthropic:
		<-m.answer
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, message, fmt.Sprintf(`{"type":"text","text":%q}`, whole))
	default:
		<-m.answer
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"choices":[{"index":0,"message":{"role":"assistant","content":%q}}]}`, whole)
	}
}

// clientsImage has busybox, and the Python and the Node.js of a folder that test/sdk/install.sh has made,
// less the packages that match without. It also has the scripts.
func clientsImage(t *testing.T, sdk string, scripts fs.FS, without string) string {
	files := map[string]bool{"/etc/ssl/certs/ca-certificates.crt": true}
	python := filepath.Join(sdk, "lib/python3.12")
	programs := slices.Concat([]string{sdk + "/bin/node", sdk + "/bin/python3.12"}, must(filepath.Glob(python+"/lib-dynload/*.so"))(t))
	libraries := must(exec.Command("ldd", programs...).Output())(t)
	for _, path := range slices.Concat(programs, regexp.MustCompile(`/\S+\.so[.\d]*`).FindAllString(string(libraries), -1)) {
		files[filepath.Clean(path)] = true
	}
	needless := regexp.MustCompile(`/(pip|setuptools|e2b\w*|idlelib|ensurepip|config-[^/]*|` + without + `)$`)
	check(t, filepath.WalkDir(python, func(path string, entry fs.DirEntry, err error) error {
		if needless.MatchString(path) && entry.IsDir() {
			return fs.SkipDir
		}
		files[path] = entry.Type().IsRegular()
		return err
	}))
	layer := append(vmmtest.BusyboxLayer(t), testimage.Symlink("sdk", sdk))
	for _, path := range slices.Sorted(maps.Keys(files)) {
		if files[path] {
			// Python compiles a module again unless it has the time that its cache remembers.
			layer = append(layer, testimage.HostFile(path[1:], path).Time(must(os.Stat(path))(t).ModTime().Truncate(time.Second)))
		}
	}
	for _, name := range must(fs.Glob(scripts, "*"))(t) {
		layer = append(layer, testimage.File(name, string(must(fs.ReadFile(scripts, name))(t))))
	}
	return testimage.New(layer).Layout(t)
}

func TestModelClientsSleepThroughATurn(t *testing.T) {
	sdk, w := sdkFolder(t), newWorld(t)
	model, authority := &slowModel{token: madeUpToken(), answer: make(chan struct{}), asked: map[string]int{}}, newSiteAuthority(t, "api.test")
	server, listener := &http.Server{Handler: model, ErrorLog: log.New(io.Discard, "", 0), TLSConfig: authority.config()}, w.listen(t, "203.0.113.10:443")
	go func() { _ = server.ServeTLS(listener, "", "") }()
	defer server.Close()
	w.resolve("api.test", "203.0.113.10")
	n := w.newNode(t, fmt.Sprintf("[secrets]\nca_file = %q\n", authority.file))
	n.start(t)
	must(n.SetSecret(t.Context(), "key", api.SecretRequest{Value: model.token, Hosts: []string{"api.test"}}))(t)
	must(n.bake(t, api.BuildRequest{Name: "clients", Size: api.Size{MemoryBytes: 512 << 20}}, clientsImage(t, sdk, must(fs.Sub(modelClients, "testdata/sleep"))(t), "awscli|botocore|moto")))(t)
	b := n.create(t, api.CreateRequest{
		Template: "clients", Lifecycle: api.Lifecycle{SleepAfterSeconds: 5}, Secrets: []api.SecretBinding{{Secret: "key", Env: "OPENAI_API_KEY"}},
	})

	// Python is slow to start in a guest here, and Node would give up on a call after five minutes.
	outputs := make(chan string, 2)
	var want []string
	for _, client := range [][]string{
		{"ANTHROPIC_API_KEY=$OPENAI_API_KEY /sdk/bin/python3.12 /clients.py", "openai-whole", "openai-stream", "anthropic-whole", "anthropic-stream"},
		{"/sdk/bin/node /clients.mjs", "fetch-whole", "fetch-stream", "http2-stream", "websocket"},
	} {
		go func() {
			result, err := b.exec(api.ExecRequest{Shell: client[0]})
			if err != nil {
				result = &api.ExecResult{Stderr: err.Error()}
			}
			outputs <- result.Stdout + result.Stderr
		}()
		for want = append(want, client[1:]...); len(model.calls()) < len(want); time.Sleep(100 * time.Millisecond) {
			if len(outputs) > 0 {
				t.Fatalf("a client has ended early: %s", <-outputs)
			}
		}
	}
	awake, least, asleep, looks := n.guestMemory(t), int64(1<<60), 0, 0
	for began := time.Now(); time.Since(began) < time.Minute; looks++ {
		if time.Sleep(500 * time.Millisecond); b.get().Asleep {
			asleep, least = asleep+1, min(least, n.guestMemory(t))
		}
	}
	b.awaitAsleep()
	close(model.answer)
	got := <-outputs + <-outputs
	for _, name := range want {
		wantText(t, got, strings.Join(answerTo(name), "")+"\n")
		equal(t, "the requests of "+name, model.calls()[name], 1)
	}
	t.Logf("it slept for %d%% of the minute, and its VMM's memory fell from %d to %d KiB", 100*asleep/looks, awake>>10, least>>10)
	if least > awake/20 {
		t.Error("the host has not got the guest's memory back")
	}
}
