package e2e

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/kilnvm/kiln/api"
)

func TestFleetAnyNodeServesAnySandbox(t *testing.T) {
	f := startFleet(t, "")
	for _, step := range []struct {
		name string
		test func(*testing.T, *testFleet)
	}{
		{"prefetch and capacity", prefetchAndCapacity},
		{"made through A, on B, used through C", madeThroughAOnBUsedThroughC},
		{"one sandbox for one key", oneSandboxForOneKey},
		{"a cordon sends a resume elsewhere", aCordonSendsAResumeElsewhere},
		{"a killed scheduler reconciles", aKilledSchedulerReconciles},
		{"a node stops and is removed", aNodeStopsAndIsRemoved},
	} {
		t.Run(step.name, func(t *testing.T) { step.test(t, f) })
	}
}

func (m *member) labelled() api.Placement {
	return api.Placement{Labels: map[string]string{"name": m.name}}
}

// through is the same sandbox as a client of another node meets it.
func (b box) through(m *member) box { return box{b.Sandbox, m.testNode, b.t} }

// awaitState waits until every node that runs sees m in a state.
func (m *member) awaitState(t testing.TB, state api.NodeState) {
	t.Helper()
	eventually(t, func() error {
		for _, other := range m.fleet.members {
			if other.running() && !slices.ContainsFunc(must(other.Cluster(t.Context()))(t).Nodes, func(n api.ClusterNode) bool { return n.ID == m.id && n.State == state }) {
				return fmt.Errorf("the node %s does not see %s as %s", other.name, m.name, state)
			}
		}
		return nil
	})
}

func prefetchAndCapacity(t *testing.T, f *testFleet) {
	for _, m := range f.members {
		m.awaitState(t, api.NodeReady)
	}
	equal(t, "the nodes that have the template", len(strings.Fields(f.c.cli(t, "cluster", "prefetch", busybox))), 3)
	for _, n := range must(f.a.Cluster(t.Context()))(t).Nodes {
		exact := must(f.a.OnNode(n.ID).Node(t.Context()))(t)
		if exact.ID != n.ID || exact.State != api.NodeReady || n.Labels["name"] != f.byID(t, n.ID).name || n.Capacity.Memory.Admissible == 0 || n.AgeSeconds < 0 || n.AgeSeconds > 3600 {
			t.Errorf("the fleet lists %+v, which says %+v", n, exact)
		}
	}
	wantText(t, f.b.cli(t, "cluster", "ls"), f.a.id, "ready", "name=c")
	wantError(t, failure(f.a.OnNode("nobody").Node(t.Context())), api.CodeNodeNotFound, "nobody")
	wantError(t, failure(f.a.OnNode(f.b.id).CreateSandbox(t.Context(), api.CreateRequest{Placement: api.Placement{Node: f.c.id}})), api.CodeInvalidRequest)
}

func madeThroughAOnBUsedThroughC(t *testing.T, f *testFleet) {
	ctx, c := t.Context(), f.c
	cursor := must(c.ListSandboxes(ctx, api.ListOptions{}))(t).Cursor
	b := f.a.create(t, api.CreateRequest{Placement: f.b.labelled()}).through(c)
	equal(t, "the node", b.Node, f.b.id)
	wantText(t, b.Phases, "commit;dur=")
	for _, m := range f.members {
		equal(t, "the sandboxes in the fleet", len(must(m.ListSandboxes(ctx, api.ListOptions{}))(t).Sandboxes), 1)
		equal(t, "whether "+m.name+" has it", len(must(c.OnNode(m.id).ListSandboxes(ctx, api.ListOptions{}))(t).Sandboxes) == 1, m == f.b)
	}
	b.expect("hostname", b.ID)
	equal(t, "the sandbox of a short id", c.cli(t, "exec", b.ID[:8], "hostname"), b.ID)
	activity := must(c.Activity(ctx))(t)
	equal(t, "the latest start", activity.Starts[len(activity.Starts)-1].Sandbox, b.ID)
	for _, m := range f.members {
		log := ""
		check(t, m.ReadBuildLog(ctx, activity.Builds[0].ID, true, func(line string) { log += line }))
		wantText(t, log, "Booting")
	}
	c.ask(t, c.key, http.MethodPost, "/v1/sandboxes/"+b.ID+"/exec", `{"shell": "true"}`, api.RequestIDHeader, "passed-on")
	for _, m := range []*member{f.b, c} {
		trail := m.audited(t, api.AuditOptions{Request: "passed-on"})
		equal(t, "whether the trail of "+m.name+" has the call", len(trail) == 1 && trail[0].Forwarded == (m == f.b), true)
	}

	// The command goes on only once its first words have arrived.
	var said string
	for event, err := range c.ExecStream(ctx, b.ID, api.ExecRequest{Shell: "echo first; until [ -e /run/heard ]; do sleep 0.1; done; echo second"}) {
		check(t, err)
		if said += string(event.Data); len(event.Data) > 0 {
			b.sh("touch /run/heard")
		}
	}
	equal(t, "the stream", said, "first\nsecond\n")

	content := make([]byte, 5<<20) // more than a node keeps in order to repeat a request
	rand.Read(content)
	check(t, c.WriteFile(ctx, b.ID, "/big", bytes.NewReader(content)))
	file := must(c.ReadFile(ctx, b.ID, "/big"))(t)
	defer file.Close()
	equal(t, "whether the file is whole", bytes.Equal(must(io.ReadAll(file))(t), content), true)
	wantError(t, failure(c.StatFile(ctx, b.ID, "/absent")), api.CodeFileNotFound)

	s := b.serveInGuest()
	s.URL = "http://" + api.PortMark + "-" + b.ID + ".localhost" + c.url[strings.LastIndex(c.url, ":"):]
	s.wantName(onLoopback)
	wantError(t, failure(visit(t, s.PortURL(onLoopback)+namePath)), api.CodeUnauthorized)
	wantError(t, failure(s.visit(closedPort, "/")), api.CodePortClosed)
	seen := must(s.visit(showsRequest, "/peer/v1/list?a=1", "Authorization: Bearer "+c.key))(t)
	wantText(t, seen, "GET /peer/v1/list?a=1 ", "X-Forwarded-For: 127.0.0.1", "Host: 8004-"+b.ID)
	wantText(t, seen+" ", "X-Forwarded-Proto: http ") // though it crossed between nodes in TLS
	if strings.Contains(seen, "Kiln-") || strings.Contains(seen, c.key) {
		t.Errorf("the guest sees what was meant for nodes: %s", seen)
	}
	ws := s.webSocket()
	check(t, ws.Write(ctx, websocket.MessageText, []byte("hello")))
	_, echo, err := ws.Read(ctx)
	check(t, err)
	equal(t, "the WebSocket's echo", string(echo), "hello")
	wantEcho(t, s.dial(echoesBytes), 256<<10)

	stranger := c.customer(t, "stranger", api.Quota{})
	wantError(t, failure(stranger.GetSandbox(ctx, b.ID)), api.CodeSandboxNotFound)
	equal(t, "a stranger's listing", len(must(stranger.ListSandboxes(ctx, api.ListOptions{}))(t).Sandboxes), 0)
	equal(t, "a route between nodes, asked of one", c.ask(t, c.key, http.MethodPost, "/peer/v1/list", "{}", api.NodeHeader, f.b.id).status, http.StatusNotFound)

	// The test's own way to a node would turn a reset into a close.
	direct := &http.Transport{DialContext: func(ctx context.Context, _, address string) (net.Conn, error) { return c.ns.dial(ctx, address) }}
	tunnel := must(must(api.NewClient(c.url, c.key, api.WithHTTPClient(&http.Client{Transport: direct})))(t).Dial(ctx, b.ID, echoesBytes))(t)
	defer tunnel.Close()
	check(t, tunnel.SetDeadline(time.Now().Add(patience)))
	b.delete()
	wantEnded(t, ws, tunnel)
	wantError(t, failure(f.a.GetSandbox(ctx, b.ID)), api.CodeSandboxNotFound)
	wantError(t, c.WriteFile(ctx, b.ID, "/big", bytes.NewReader(content)), api.CodeSandboxNotFound)
	var events []string
	for event, err := range f.a.Events(ctx, cursor, false) {
		check(t, err)
		events = append(events, event.Node+" "+event.Type)
	}
	equal(t, "the events", strings.Join(events, ", "), f.b.id+" sandbox.created, "+f.b.id+" sandbox.deleted")
}

func oneSandboxForOneKey(t *testing.T, f *testFleet) {
	request := api.CreateRequest{Template: busybox, IdempotencyKey: "one"}
	made, failures := make([]*api.Sandbox, 9), make([]error, 9)
	var clients sync.WaitGroup
	for i := range made {
		clients.Go(func() { made[i], failures[i] = f.members[i%3].CreateSandbox(t.Context(), request) })
	}
	clients.Wait()
	for i := range made {
		check(t, failures[i])
		equal(t, "a client's sandbox", made[i].ID, made[0].ID)
	}
	f.a.own(t, *made[0])
	equal(t, "the sandboxes", f.b.cli(t, "ls", "-q"), made[0].ID)
	request.Labels = map[string]string{"another": "body"}
	for _, m := range f.members {
		wantError(t, failure(m.CreateSandbox(t.Context(), request)), api.CodeIdempotencyMismatch, made[0].ID)
	}
}

func aCordonSendsAResumeElsewhere(t *testing.T, f *testFleet) {
	ctx := t.Context()
	b := f.a.create(t, api.CreateRequest{Placement: api.Placement{Node: f.b.id}})
	s := b.serveInGuest()
	b.pause(api.PauseRequest{})
	equal(t, "the node that has it locally", b.through(f.c).resume().Node, f.b.id)
	b.pause(api.PauseRequest{})

	f.a.cli(t, "cluster", "cordon", f.b.id)
	f.b.restart(t)
	f.b.awaitState(t, api.NodeCordoned)
	_, err := f.a.CreateSandbox(ctx, api.CreateRequest{Template: busybox, Placement: api.Placement{Node: f.b.id}})
	wantError(t, err, api.CodeNodeCordoned, "uncordon")
	equal(t, "the advice", api.RetryOf(err), api.RetryElsewhere)
	if moved := b.resume(); moved.Node == f.b.id {
		t.Errorf("it resumed on the cordoned node")
	}
	for _, m := range f.members {
		equal(t, "the name through "+m.name, must(visit(t, m.url+namePath, api.SandboxHeader+": "+b.ID, api.PortHeader+": 8001", api.TokenHeader+": "+s.Token))(t), b.ID)
		equal(t, "the listing through "+m.name, m.cli(t, "ls", "-q", "--state", "running"), b.ID)
		b.through(m).expect("hostname", b.ID)
	}
	f.c.cli(t, "cluster", "uncordon", f.b.id)
	f.b.awaitState(t, api.NodeReady)
}

func aKilledSchedulerReconciles(t *testing.T, f *testFleet) {
	if _, err := exec.LookPath("go"); err != nil {
		t.Skip("needs the go command, to build the example")
	}
	const count = 8
	program := filepath.Join(t.TempDir(), "scheduler")
	if output, err := exec.Command("go", "build", "-o", program, "github.com/kilnvm/kiln/docs/examples/scheduler").CombinedOutput(); err != nil {
		t.Fatalf("build the example: %v\n%s", err, output)
	}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	scheduler := func(count int, urls ...string) *exec.Cmd {
		cmd := exec.CommandContext(ctx, program, "-once", "-template", busybox, "-count", fmt.Sprint(count))
		cmd.Env = append(os.Environ(), "KILN_URL="+strings.Join(urls, ","), "KILN_API_KEY="+f.a.key)
		return cmd
	}
	finish := func(cmd *exec.Cmd) []api.Sandbox {
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("the scheduler: %v\n%s", err, output)
		}
		return must(f.b.ListSandboxes(ctx, api.ListOptions{}))(t).Sandboxes
	}

	// The last create is held up, so that the burst is not over however late the kill comes.
	var creates atomic.Int64
	proxy := httputil.NewSingleHostReverseProxy(must(url.Parse(f.a.url))(t))
	proxy.ErrorHandler = func(http.ResponseWriter, *http.Request, error) {}
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost && creates.Add(1) == count {
			_, _ = io.Copy(io.Discard, r.Body)
			<-r.Context().Done()
			return
		}
		proxy.ServeHTTP(w, r)
	}))
	defer front.Close()
	first := scheduler(count, front.URL)
	log := must(first.StderrPipe())(t)
	check(t, first.Start())
	line := must(bufio.NewReader(log).ReadString('\n'))(t)
	check(t, first.Process.Kill())
	_ = first.Wait()
	before := must(f.b.ListSandboxes(ctx, api.ListOptions{}))(t).Sandboxes
	if len(before) == 0 || len(before) >= count {
		t.Fatalf("the scheduler said %q and was killed with %d sandboxes, which is not in mid-burst", line, len(before))
	}

	front.Close() // so that the next must go on to its second node
	after := finish(scheduler(count, front.URL, f.c.url))
	slots, nodes := map[string]string{}, map[string]int{}
	for _, s := range after {
		slots[s.Labels["slot"]] = s.ID
		nodes[f.byID(t, s.Node).name]++
	}
	t.Logf("killed with %d of %d sandboxes; in the end the nodes have %v", len(before), count, nodes)
	equal(t, "the sandboxes", len(after), count)
	equal(t, "the slots", len(slots), count)
	equal(t, "whether they are on several nodes", len(nodes) > 1, true)
	for _, s := range before {
		equal(t, "a slot that was filled before", slots[s.Labels["slot"]], s.ID)
	}
	var paged []string
	for s, err := range f.c.Sandboxes(ctx, api.ListOptions{Limit: 3}) {
		check(t, err)
		paged = append(paged, s.ID)
	}
	equal(t, "the pages", slices.EqualFunc(paged, after, func(id string, s api.Sandbox) bool { return id == s.ID }), true)
	equal(t, "the sandboxes when none are wanted", len(finish(scheduler(0, f.b.url))), 0)
}

func aNodeStopsAndIsRemoved(t *testing.T, f *testFleet) {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	wantError(t, f.a.RemoveNode(ctx, f.b.id), api.CodeNodeAlive, "drain")
	b := f.a.create(t, api.CreateRequest{Placement: api.Placement{Node: f.b.id}, Lifecycle: api.Lifecycle{AutoResume: true}})
	s := b.serveInGuest()
	b.pause(api.PauseRequest{})
	cursor := must(f.a.ListSandboxes(ctx, api.ListOptions{}))(t).Cursor

	f.b.stop(syscall.SIGTERM)
	f.b.awaitState(t, api.NodeDown)
	for event, err := range f.c.Events(ctx, cursor, true) {
		if check(t, err); event.Type == api.EventNodeUnreachable && event.Node == f.b.id {
			break
		}
	}
	eventually(t, func() error {
		list := must(f.c.ListSandboxes(ctx, api.ListOptions{}))(t)
		if len(list.Sandboxes) != 1 || list.Sandboxes[0].State != api.StatePaused || !slices.Equal(list.Unanswered, []string{f.b.id}) {
			return fmt.Errorf("the listing is %+v", list)
		}
		return nil
	})
	_, warning, status := f.c.kiln(t, "", "ls")
	equal(t, "the status of kiln ls", status, 0)
	wantText(t, warning, "did not answer", f.b.id)
	wantError(t, failure(f.a.OnNode(f.b.id).Node(ctx)), api.CodeNodeUnreachable, f.b.id)

	byHeaders := []string{api.SandboxHeader + ": " + b.ID, api.PortHeader + ": 8001"}
	wantError(t, failure(visit(t, f.c.url+namePath, byHeaders...)), api.CodeUnauthorized)
	equal(t, "the state after a visit with no token", b.get().State, api.StatePaused)
	equal(t, "the name, after a visit with it", must(visit(t, f.c.url+namePath, append(byHeaders, api.TokenHeader+": "+s.Token)...))(t), b.ID)

	f.a.cli(t, "cluster", "remove", f.b.id)
	eventually(t, func() error {
		if nodes := must(f.c.Cluster(ctx))(t).Nodes; len(nodes) != 2 {
			return fmt.Errorf("the fleet has %+v", nodes)
		}
		return nil
	})
	equal(t, "the nodes that do not answer", len(must(f.c.ListSandboxes(ctx, api.ListOptions{}))(t).Unanswered), 0)
	b.through(f.c).expect("hostname", b.ID)
}
