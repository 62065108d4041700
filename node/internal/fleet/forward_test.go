package fleet

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol/duplex"
	"github.com/kilnvm/kiln/node/internal/fleet/rpc"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// send makes a request as a client does. headers are names and values in turn.
func (n *node) send(t *testing.T, path string, body io.Reader, headers ...string) *http.Response {
	t.Helper()
	request := must(http.NewRequestWithContext(t.Context(), http.MethodPost, n.url+path, body))(t)
	request.Header.Set("Test-Tenant", tenant)
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	response, err := http.DefaultTransport.RoundTrip(request)
	check(t, err)
	t.Cleanup(func() { _ = response.Body.Close() })
	return response
}

// reach returns the node that serves a request for a sandbox, or else the error's code.
func (n *node) reach(t *testing.T, id string, headers ...string) string {
	t.Helper()
	response := n.send(t, "/", strings.NewReader("body"), append(headers, "Test-Sandbox", id)...)
	defer response.Body.Close()
	if code := response.Header.Get("Test-Error"); code != "" {
		return code
	}
	return response.Header.Get("Test-Node")
}

func (n *node) serveWith(serve func(http.ResponseWriter, *http.Request) error) { n.serve.Store(&serve) }

func TestAForwardedRequestArrivesAsItWasSent(t *testing.T) {
	w := newWorld(t, 2)
	a, b := w.nodes[0], w.nodes[1]
	rpc.Handle(b.Peers.Mux, "private", func(context.Context, any) (any, error) {
		t.Error("a client reached a route between nodes")
		return nil, nil
	})
	b.serveWith(func(w http.ResponseWriter, r *http.Request) error {
		body, err := io.ReadAll(r.Body)
		host, _, _ := net.SplitHostPort(r.RemoteAddr)
		fmt.Fprint(w, r.Method, r.Host, r.URL.RequestURI(), r.TLS != nil, host, r.Header["Authorization"], r.Header[envelopeHeader], via(r.Context()), string(body))
		return err
	})
	id := b.create(t).ID
	for _, path := range []string{"/", "/peer/v1/private", "/../private", "//host/x", "/a%2Fb/%ff?q=%zz;a=b&&", "/x?"} {
		for _, route := range [][]string{{"Test-Sandbox", id}, {api.NodeHeader, b.self}} {
			response := a.send(t, path, strings.NewReader("{}"), append(route,
				"Authorization", "Bearer key", envelopeHeader, "via=x&via=y&via=z&tls=", "Connection", envelopeHeader)...)
			want := fmt.Sprint("POST", strings.TrimPrefix(a.url, "http://"), path, false, "127.0.0.1", []string{"Bearer key"}, []string(nil), []string{a.self}, "{}")
			equal(t, path, string(must(io.ReadAll(response.Body))(t)), want)
			equal(t, "the header between nodes", response.Header[servedByHeader], []string(nil))
			_ = response.Body.Close()
		}
	}
	equal(t, "a node that the fleet lacks", a.reach(t, "", api.NodeHeader, "nobody"), api.CodeNodeNotFound)
	equal(t, "this node", a.reach(t, id, api.NodeHeader, api.ThisNode), a.self)
}

func TestOnlyANodeCanVouchForAKey(t *testing.T) {
	w := newWorld(t, 2)
	a, b := w.nodes[0], w.nodes[1]
	b.serveWith(func(w http.ResponseWriter, r *http.Request) error {
		hash, _ := tenancy.KeyHash(r.Context())
		_, err := io.WriteString(w, hash)
		return err
	})
	hashAtB := func(entry *node, headers ...string) string {
		response := entry.send(t, "/", nil, append(headers, api.NodeHeader, b.self)...)
		defer response.Body.Close()
		return string(must(io.ReadAll(response.Body))(t))
	}
	equal(t, "a node's word", hashAtB(a, "Test-Key-Hash", "vouched"), "vouched")
	for _, entry := range w.nodes {
		equal(t, "a client's word", hashAtB(entry, envelopeHeader, "uri=/&key_hash=claimed"), "")
	}
}

func TestBothBodiesStreamUntilTheNodeIsDown(t *testing.T) {
	w := newWorld(t, 2)
	a, b := w.nodes[0], w.nodes[1]
	b.serveWith(func(w http.ResponseWriter, r *http.Request) error {
		control := http.NewResponseController(w)
		_, _ = control.EnableFullDuplex(), control.Flush()
		for lines := bufio.NewScanner(r.Body); lines.Scan(); {
			fmt.Fprintln(w, strings.ToUpper(lines.Text()))
			_ = control.Flush()
		}
		return nil
	})
	body, input := io.Pipe()
	defer input.Close()
	response := a.send(t, "/", body, "Test-Sandbox", b.create(t).ID)
	defer response.Body.Close()
	output := bufio.NewReader(response.Body)
	for _, line := range []string{"one\n", "two\n"} {
		must(io.WriteString(input, line))(t)
		equal(t, "the echo", must(output.ReadString('\n'))(t), strings.ToUpper(line))
	}
	// Its connections stay open, as those of a frozen node do.
	check(t, b.Cluster.Close())
	if _, err := io.ReadAll(output); err == nil {
		t.Error("a stream that was cut short looks whole")
	}
}

func TestAnUpgradedConnectionKeepsHalfCloseAndReset(t *testing.T) {
	w := newWorld(t, 3)
	a, b, c := w.nodes[0], w.nodes[1], w.nodes[2]
	c.serveWith(func(w http.ResponseWriter, _ *http.Request) error {
		conn, err := duplex.Accept(w, "test")
		if err != nil {
			return err
		}
		defer conn.Close()
		if said, _ := io.ReadAll(conn); string(said) == "reset" {
			duplex.Reset(conn)
		} else {
			fmt.Fprintf(conn, "heard %s", said)
		}
		return nil
	})
	id := b.create(t).ID
	w.move(id, c) // so that there are two hops
	talk := func(words string) (string, error) {
		conn := must(net.Dial("tcp", strings.TrimPrefix(a.url, "http://")))(t)
		defer conn.Close()
		fmt.Fprintf(conn, "POST / HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: test\r\nTest-Tenant: %s\r\nTest-Sandbox: %s\r\n\r\n", tenant, id)
		reader := bufio.NewReader(conn)
		response, err := http.ReadResponse(reader, nil)
		check(t, err)
		defer response.Body.Close()
		equal(t, "the answer", fmt.Sprint(response.StatusCode, response.Header["Upgrade"]), "101 [test]")
		fmt.Fprint(conn, words)
		check(t, duplex.CloseWrite(conn))
		said, err := io.ReadAll(reader)
		return string(said), err
	}
	equal(t, "after a half-close", must(talk("hello"))(t), "heard hello")
	if _, err := talk("reset"); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("a reset arrives as %v", err)
	}
}

func TestFindingASandbox(t *testing.T) {
	w := newWorld(t, 4)
	a, b, c, d := w.nodes[0], w.nodes[1], w.nodes[2], w.nodes[3]
	id := b.create(t).ID
	step := func(what string, want any, lookups int, headers ...string) {
		t.Helper()
		w.lookups.Store(0)
		equal(t, what, a.reach(t, id, headers...), want)
		equal(t, what+": reads of the store", w.lookups.Load(), lookups)
	}
	step("on the node of its birth", b.self, 0)
	w.move(id, c)
	step("after a move", c.self, 1)
	step("again", c.self, 0)
	w.move(id, d)
	step("after another", d.self, 1)
	step("again", d.self, 0)

	for _, n := range w.nodes {
		for _, wrong := range w.nodes {
			for _, other := range w.nodes {
				a.hints.note(id, n.self)
				b.hints.note(id, wrong.self)
				c.hints.note(id, other.self)
				equal(t, "whatever the hints say", a.reach(t, id), d.self)
			}
		}
	}

	b.stop()
	w.settle()
	a.hints.note(id, b.self)
	step("with the node of its birth down", d.self, 1)
	a.hints.note(id, b.self)
	step("and no key", d.self, 2, "Test-Tenant", "")

	// Gossip still shows c and d.
	a.hints.note(id, c.self)
	check(t, c.server.Close())
	eventually(t, "a way round a node that refuses connections", func() bool { return a.reach(t, id) == d.self })
	check(t, d.server.Close())
	equal(t, "on a node that refuses connections", a.reach(t, id), api.CodeNodeUnreachable)
	for tenant, want := range map[string]bool{tenant: true, "": false} {
		response := a.send(t, "/", nil, "Test-Sandbox", id, "Test-Tenant", tenant)
		equal(t, "whether the error names an address", strings.Contains(string(must(io.ReadAll(response.Body))(t)), "127.0.0.1"), want)
		_ = response.Body.Close()
	}

	equal(t, "a sandbox that never was", a.reach(t, w.unknownID()), api.CodeSandboxNotFound)
	equal(t, "with no key, it is for the dialect to refuse", a.reach(t, w.unknownID(), "Test-Tenant", ""), a.self)
	equal(t, "as is a malformed id", a.reach(t, "../x"), a.self)
}

func TestARequestFollowsASandboxThatMovesUnderIt(t *testing.T) {
	w := newWorld(t, 2)
	a, b := w.nodes[0], w.nodes[1]
	id := a.create(t).ID
	flee := func(to *node) func(http.ResponseWriter, *http.Request) error {
		return func(http.ResponseWriter, *http.Request) error {
			w.move(id, to)
			return &owner.MovedError{Node: to.self, Detail: "it has left"}
		}
	}
	a.serveWith(flee(b))
	equal(t, "the node", a.reach(t, id), b.self)
	b.serveWith(flee(a))
	equal(t, "a chase without end", a.reach(t, id), api.CodeSandboxElsewhere)
}

func TestHintsAreBounded(t *testing.T) {
	var h hints
	for i := range maxHints + 10 {
		h.note(fmt.Sprintf("%026d", i), "node")
	}
	equal(t, "their number", len(h.nodes), maxHints)
	equal(t, "the newest", h.get(fmt.Sprintf("%026d", maxHints+9)), "node")
}
