package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/debian"
	"github.com/kilnvm/kiln/test/testenv"
)

// relayDebian gives the world a deb.debian.org, whose files the test fetches from this
// machine's mirror. The guests still reach nothing but the test.
func (w *world) relayDebian(t testing.TB) {
	w.resolve("deb.debian.org", "203.0.113.80")
	server := &http.Server{ReadHeaderTimeout: patience, Handler: http.HandlerFunc(func(to http.ResponseWriter, r *http.Request) {
		rest, ok := strings.CutPrefix(r.URL.EscapedPath(), "/debian")
		if !ok || strings.Contains(r.URL.Path, "..") || !strings.HasPrefix(strings.TrimPrefix(rest, "-security"), "/") {
			http.NotFound(to, r)
			return
		}
		request, _ := http.NewRequestWithContext(r.Context(), http.MethodGet, debian.MirrorURL()+rest, nil)
		reply, err := http.DefaultClient.Do(request)
		if err != nil {
			http.Error(to, err.Error(), http.StatusBadGateway)
			return
		}
		defer reply.Body.Close()
		if reply.ContentLength >= 0 {
			to.Header().Set("Content-Length", fmt.Sprint(reply.ContentLength))
		}
		to.WriteHeader(reply.StatusCode)
		_, _ = io.Copy(to, reply.Body)
	})}
	listener := w.listen(t, "203.0.113.80:80")
	go func() { _ = server.Serve(listener) }()
}

// tryPage makes one request to a port of the sandbox, from outside.
func (b box) tryPage(port int, path string) (string, error) {
	client := http.Client{Timeout: patience, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(ctx context.Context, _, _ string) (net.Conn, error) { return b.node.Dial(ctx, b.ID, port) },
	}}
	reply, err := client.Get("http://localhost" + path)
	if err != nil {
		return "", err
	}
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	if reply.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s", reply.Status, body)
	}
	return strings.TrimSpace(string(body)), err
}

func (b box) page(port int, path string) string {
	b.t.Helper()
	return must(b.tryPage(port, path))(b.t)
}

// buildExample runs the command that an example's Dockerfile gives in its comment.
func (n *testNode) buildExample(t *testing.T, name string) {
	t.Helper()
	root := filepath.Join("..", "..")
	_, line, found := strings.Cut(string(must(os.ReadFile(filepath.Join(root, "docs", "examples", name, "Dockerfile")))(t)), "#   kiln ")
	if !found {
		t.Fatal("the Dockerfile does not say how to build it")
	}
	line, _, _ = strings.Cut(line, "\n")
	build := n.command(t.Context(), append(strings.Fields(line), "--ready-timeout", "30m")...)
	build.Dir, build.Stdout, build.Stderr = root, t.Output(), t.Output()
	check(t, build.Run())
}

func TestExamples(t *testing.T) {
	if os.Getenv("KILN_TEST_EXAMPLES") == "" {
		t.Skip("installs Debian's packages in guests, which takes long: run `make test-examples`")
	}
	w := newWorld(t)
	w.relayDebian(t)
	n := w.newNode(t, "[sandbox]\nstart_timeout = \"5m\"\n")
	n.start(t)
	n.show(t, "template", "base")

	exercises := map[string]func(*testing.T, *testNode, *world){"python": pythonHasImported, "node": nodeIsListening, "docker": dockerRunsContainers}
	for _, dockerfile := range must(filepath.Glob("../../docs/examples/*/Dockerfile"))(t) {
		name := filepath.Base(filepath.Dir(dockerfile))
		t.Run(name, func(t *testing.T) {
			if exercises[name] == nil {
				t.Fatal("no test exercises this example")
			}
			n.buildExample(t, name)
			exercises[name](t, n, w)
		})
	}
}

func pythonHasImported(t *testing.T, n *testNode, _ *world) {
	var answers [2]struct {
		Slope      float64
		ImportedAt float64 `json:"imported_at"`
		RequestID  string  `json:"request_id"`
	}
	before := time.Now()
	for i := range answers {
		check(t, json.Unmarshal([]byte(n.create(t, api.CreateRequest{Template: "python-server"}).page(8000, "/fit?y=1,4,7")), &answers[i]))
	}
	a, b := answers[0], answers[1]
	if a.Slope != 3 || a.ImportedAt != b.ImportedAt || a.ImportedAt > float64(before.Unix()) || a.RequestID == b.RequestID {
		t.Errorf("two sandboxes made after %d answer %+v", before.Unix(), answers)
	}
}

func nodeIsListening(t *testing.T, n *testNode, _ *world) {
	b := n.create(t, api.CreateRequest{Template: "node-server"})
	equal(t, "the first page", b.page(3000, "/"), "visit 1 to "+b.ID)
	child := b.fork(1)[0]
	equal(t, "a fork's page", child.page(3000, "/"), "visit 2 to "+child.ID)
	b.cycle()
	equal(t, "the page after a pause", b.page(3000, "/"), "visit 2 to "+b.ID)
}

func dockerRunsContainers(t *testing.T, n *testNode, w *world) {
	w.resolve("site.test", "203.0.113.10")
	site := w.listen(t, "203.0.113.10:80")
	go func() {
		_ = http.Serve(site, http.HandlerFunc(func(to http.ResponseWriter, _ *http.Request) { fmt.Fprint(to, "outside") }))
	}()
	b := n.create(t, api.CreateRequest{Template: "dockerd", Access: api.Access{Egress: &api.EgressPolicy{Allow: []string{"site.test"}}}})
	program := must(os.Open(testenv.Program(t, "busybox")))(t)
	defer program.Close()
	check(t, n.WriteFile(t.Context(), b.ID, "/tmp/busybox", program))
	b.sh("chmod +x /tmp/busybox; tar -C /tmp -c busybox | docker import - tiny")

	b.expect("docker info --format '{{.Driver}}' | cut -c-7", "overlay")
	b.expect(`docker run --rm --memory 64m tiny /busybox sh -c 'echo $$ $(/busybox cat /sys/fs/cgroup/memory.max)'`, "1 67108864")
	// Containers are under the sandbox's egress policy.
	b.expect("docker run --rm tiny /busybox sh -c '/busybox wget -qO- http://site.test; /busybox wget -qO- http://203.0.113.80 2>/dev/null || echo \" only\"'", "outside only")
	b.sh("docker run --detach --publish 8080:80 tiny /busybox sh -c 'echo inside >/index.html; exec /busybox httpd -f'")
	eventually(t, func() error { return failure(b.tryPage(8080, "/")) })
	b.cycle()
	equal(t, "a container's page after a pause", b.page(8080, "/"), "inside")
}

// heavyServer needs nothing but base, where the libraries that pip carries are the heaviest imports.
const heavyServer = `FROM base
COPY <<EOF server.py
import asyncio, decimal, email.mime.multipart, http.server, multiprocessing, sqlite3, ssl, unittest.mock, xml.dom.minidom
import pip._vendor.requests, pip._vendor.rich.console
http.server.HTTPServer(("127.0.0.1", 8000), http.server.SimpleHTTPRequestHandler).serve_forever()
EOF
HEALTHCHECK CMD curl -fs localhost:8000/server.py
CMD ["python", "server.py"]
`

// BenchmarkFirstRequest times a create and the first answer of a Python server with heavy
// imports: restored from the snapshot, and booted from the same template's disk.
func BenchmarkFirstRequest(b *testing.B) {
	n, dir := withBase(b), b.TempDir()
	check(b, os.WriteFile(filepath.Join(dir, "Dockerfile"), []byte(heavyServer), 0o644))
	n.cli(b, "template", "build", "heavy", dir, "--autostart", "--memory", "512MiB", "--ready-timeout", "14m")
	compare(b, [2]string{"restore", "boot"}, func(which int) time.Duration {
		start := time.Now()
		sandbox := n.create(b, api.CreateRequest{Template: "heavy", Boot: which == 1})
		defer sandbox.delete()
		// Each try takes time from the guest, so they grow rarer.
		for _, err := sandbox.tryPage(8000, "/server.py"); err != nil; _, err = sandbox.tryPage(8000, "/server.py") {
			if time.Since(start) > patience {
				b.Fatal(err)
			}
			time.Sleep(time.Since(start) / 25)
		}
		return time.Since(start)
	})
}
