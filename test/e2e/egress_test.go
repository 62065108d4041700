package e2e

import (
	"bufio"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
)

// A witness is a web server that keeps a log of its own.
type witness struct {
	mu          sync.Mutex
	connections []string // by peer
	hosts       []string // of the requests
}

// serveWitness answers each request with the given word and the request's Host.
func serveWitness(listener net.Listener, word string) *witness {
	s := &witness{}
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.hosts = append(s.hosts, r.Host)
			fmt.Fprintln(w, word, "serves", r.Host)
		}),
		ConnState: func(conn net.Conn, state http.ConnState) {
			s.mu.Lock()
			defer s.mu.Unlock()
			if state == http.StateNew {
				s.connections = append(s.connections, conn.RemoteAddr().String())
			}
		},
	}
	go func() { _ = server.Serve(listener) }()
	return s
}

func (s *witness) log() (connections, hosts []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.connections), slices.Compact(slices.Sorted(slices.Values(s.hosts)))
}

// greet serves a protocol in which the server speaks first, and then echoes.
func greet(listener net.Listener, banner string) {
	go acceptEach(listener, func(conn net.Conn) {
		fmt.Fprintln(conn, banner)
		_, _ = io.Copy(conn, conn)
	})
}

// askSite is a script that asks an address for a site, and prints the answer's last line.
func askSite(address, host string) string {
	return fmt.Sprintf(`printf 'GET / HTTP/1.0\r\nHost: %s\r\n\r\n' | nc %s 80 -w 60 | tail -n 1`, host, address)
}

// keepHello writes the start of a TLS connection to /NAME.
func (b box) keepHello(name string) {
	b.t.Helper()
	near, far := net.Pipe()
	defer far.Close()
	go func() { _ = tls.Client(near, &tls.Config{ServerName: name}).Handshake() }()
	record := make([]byte, 16<<10)
	record = record[:must(far.Read(record))(b.t)]
	b.sh("echo " + base64.StdEncoding.EncodeToString(record) + " | base64 -d >/" + name)
}

func (b box) addressOf(name string) string {
	b.t.Helper()
	return b.sh(`nslookup -type=a ` + name + ` | sed -n 's/^Address: //p'`)
}

func (b box) setEgress(policy api.EgressPolicy) {
	b.t.Helper()
	must(b.node.UpdateSandbox(b.t.Context(), b.ID, api.UpdateRequest{Access: api.Access{Egress: &policy}}))(b.t)
}

func allowing(rules ...string) api.CreateRequest {
	return api.CreateRequest{Access: api.Access{Egress: &api.EgressPolicy{Allow: rules}}}
}

func (n *testNode) decisions(t testing.TB, options api.EgressLogOptions) (all []api.EgressDecision) {
	t.Helper()
	for decision, err := range n.EgressLog(t.Context(), options) {
		check(t, err)
		all = append(all, decision)
	}
	return all
}

func TestEgress(t *testing.T) {
	w := newWorld(t)
	a, other := serveWitness(w.listen(t, "203.0.113.10:80"), "A"), serveWitness(w.listen(t, "203.0.113.20:80"), "B")
	greet(w.listen(t, "203.0.113.10:22"), "hello")
	w.resolve("a.test", "203.0.113.10")
	w.resolve("second.test", "203.0.113.10")
	w.resolve("db.pool.test", "203.0.113.10")
	w.resolve("b.test", "203.0.113.20")
	n := w.newNode(t, "")
	n.start(t)
	n.publishBusybox(t)

	t.Run("one allowed domain opens nothing else", func(t *testing.T) {
		go acceptEach(w.listen(t, "203.0.113.10:443"), func(conn net.Conn) {
			_ = tls.Server(conn, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
				equal(t, "a name in A's log of hellos", hello.ServerName, "a.test")
				fmt.Fprintln(conn, "A")
				return nil, conn.Close()
			}}).Handshake()
		})
		go acceptEach(w.listen(t, "203.0.113.20:443"), func(net.Conn) { t.Error("B has had a TLS connection") })
		b := n.create(t, allowing("a.test", "*.pool.test:22"))
		b.keepHello("a.test")
		b.keepHello("second.test")
		exact, pooled := b.addressOf("a.test"), b.addressOf("db.pool.test")
		try := func(b box) {
			t.Helper()
			// The cached addresses come first, before a lookup could renew them.
			b.expect("echo | nc "+exact+" 22; echo | nc "+pooled+" 22", "hello\n\nhello")
			b.expect("wget -qO- http://a.test/", "A serves a.test")
			wantText(t, b.sh("wget -qO- http://b.test/ 2>&1 || true"), "bad address")
			wantText(t, b.sh(askSite("203.0.113.20", "b.test")), "kiln: the sandbox's policy does not allow tcp://203.0.113.20:80")
			b.expect(askSite("203.0.113.20", "a.test"), "A serves a.test")
			wantText(t, b.sh(askSite("a.test", "second.test")), "second.test", "on a connection to a.test")
			wantText(t, b.sh(askSite("203.0.113.10", "second.test")), "does not allow")
			const accessDenied = "15 03 03 00 02 02 31"
			b.expect("nc 203.0.113.20 443 </a.test | head -n 1; nc a.test 443 </second.test | od -An -tx1", "A\n "+accessDenied)
		}
		try(b)
		b.cycle()
		try(b)
		try(b.fork(1)[0])

		connections, _ := other.log()
		_, hosts := a.log()
		equal(t, "B's log of connections", strings.Join(connections, " "), "")
		equal(t, "A's log of sites", strings.Join(hosts, " "), "a.test")
		equal(t, "whether b.test was looked up", w.wasAsked("b.test"), false)
	})

	t.Run("the default is the public internet", func(t *testing.T) {
		private, own := serveWitness(w.listen(t, "10.99.0.5:80"), "private"), serveWitness(w.host.listen(t, worldHost+":80"), "host")
		greet(w.listen(t, "203.0.113.10:25"), "mail")
		serveWitness(w.listen(t, "[2001:db8:1::10]:80"), "six")
		w.resolve("six.test", "2001:db8:1::10")
		b := n.create(t, api.CreateRequest{})
		equal(t, "the address of b.test", b.addressOf("b.test"), "203.0.113.20")
		b.expect("wget -qO- http://b.test/ http://six.test/; echo hi | nc a.test 22", "B serves b.test\nsix serves six.test\nhello\nhi")
		b.expect("nc a.test 25 </dev/null || true", "")
		wantText(t, b.sh(askSite("10.99.0.5", "x")), "a private address")
		wantText(t, b.sh(askSite(worldHost, "x")), "the host's own address")
		for _, closed := range []*witness{private, own} {
			connections, _ := closed.log()
			equal(t, "the count of connections to a closed address", len(connections), 0)
		}
	})

	t.Run("the log traces a connection to its tenant", func(t *testing.T) {
		acme, rival := n.customer(t, "acme", api.Quota{}), n.customer(t, "rival", api.Quota{})
		b := acme.create(t, allowing("a.test"))
		b.sh("wget -qO- http://a.test/; wget -qO- http://b.test/ || true")
		connections, _ := a.log()
		peer := connections[len(connections)-1]
		b.delete()
		out, _, _ := n.kiln(t, "", "egress", "log", "--since", "1h", "--host", "203.0.113.10", "--source-port", strings.TrimPrefix(peer, worldHost+":"))
		wantText(t, out, "acme  "+b.ID+"  allowed  tcp  a.test  203.0.113.10:80  from "+peer)
		out, _, _ = acme.kiln(t, "", "egress", "log", b.ID, "--denied", "--json")
		wantText(t, out, `"protocol":"dns","name":"b.test","allowed":false`)
		equal(t, "whether --denied shows what was allowed", strings.Contains(out, `"allowed":true`), false)

		equal(t, "what another tenant sees", len(rival.decisions(t, api.EgressLogOptions{})), 0)
		for _, err := range rival.EgressLog(t.Context(), api.EgressLogOptions{Tenant: "acme"}) {
			wantError(t, err, api.CodeForbidden)
		}
	})

	t.Run("a policy changes while the sandbox runs", func(t *testing.T) {
		listener := w.listen(t, "203.0.113.10:7000")
		b := n.create(t, allowing("a.test"))
		b.start(api.ExecRequest{Shell: "sleep 100000 | nc a.test 7000"})
		held := must(listener.Accept())(t)
		defer held.Close()
		_, stderr, status := n.kiln(t, "", "update", b.ID, "--deny", "b.test")
		equal(t, "the status of an update that would open it unasked", status != 0 && strings.Contains(stderr, "replaces the whole"), true)
		_, stderr, _ = n.kiln(t, "", "update", b.ID, "--allow", "b.test")
		equal(t, "the update's complaint", stderr, "")
		_, _ = io.Copy(io.Discard, held) // until the node ends it
		b.expect("wget -qO- http://b.test/; wget -qO- http://a.test/ || echo no", "B serves b.test\nno")
		b.setEgress(api.EgressPolicy{Mode: api.EgressClosed})
		b.expect("wget -qO- http://b.test/ || wget -qO- http://203.0.113.20/ || echo no", "no")
	})

	t.Run("the policy can be asked", func(t *testing.T) {
		for destination, want := range map[string]string{
			"a.test": "allowed, at 203.0.113.10", "a.test:25": "port 25", "169.254.169.254:80": "metadata",
			"[::ffff:127.0.0.1]:7070": "loopback", worldHostAlias: "the host's own", "nowhere.test": "no such name",
		} {
			out, _, status := n.kiln(t, "", "egress", "check", destination)
			wantText(t, out, want)
			equal(t, "whether the status says yes to "+destination, status == 0, destination == "a.test")
		}
		const gained = "203.0.113.99"
		equal(t, "an address before the host has it", must(n.CheckEgress(t.Context(), "", gained))(t).Allowed, true)
		check(t, w.host.do(func() error {
			return netlink.AddrAdd(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}, &netlink.Addr{IPNet: netlink.NewIPNet(net.ParseIP(gained))})
		}))
		wantText(t, must(n.CheckEgress(t.Context(), "", gained))(t).Reason, "the host's own")
		wantError(t, failure(n.CheckEgress(t.Context(), "", "0x7f.1")), api.CodeInvalidRequest, "usual form")
		wantError(t, failure(n.CheckEgress(t.Context(), "nosuch", "a.test")), api.CodeSandboxNotFound)
		for rule, code := range map[string]api.Code{"https://a.test/": api.CodeInvalidRequest, "10.0.0.0/8": api.CodeForbidden} {
			request := allowing(rule)
			request.Template = busybox
			wantError(t, failure(n.CreateSandbox(t.Context(), request)), code, rule)
		}
	})

	t.Run("a checkpoint leaves connections open", func(t *testing.T) {
		listener := w.listen(t, "203.0.113.10:7001")
		b := n.create(t, allowing("a.test"))
		b.start(api.ExecRequest{Shell: "nc a.test 7001 -e cat"})
		held := must(listener.Accept())(t)
		defer held.Close()
		b.checkpoint(api.CheckpointRequest{})
		fmt.Fprintln(held, "still here")
		equal(t, "the echo", must(bufio.NewReader(held).ReadString('\n'))(t), "still here\n")
	})

	t.Run("the network survives a restart", func(t *testing.T) {
		running, paused := n.create(t, allowing("*.pool.test")), n.create(t, allowing("a.test"))
		running.startKeeper("kept")
		cached := running.addressOf("db.pool.test")
		paused.pause(api.PauseRequest{})
		for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
			n.stop(signal)
			n.start(t)
			running.expect(askKeeper+"; echo | nc "+cached+" 22", "kept\nhello")
			running.expect("wget -qO- http://db.pool.test/; wget -qO- http://203.0.113.20/ || echo no", "A serves db.pool.test\nno")
		}
		paused.resume()
		paused.expect("wget -qO- http://a.test/; wget -qO- http://b.test/ || echo no", "A serves a.test\nno")
		n.wantNoStrays(t)
		equal(t, "whether the log has kept what came before", len(n.decisions(t, api.EgressLogOptions{Host: "six.test"})) > 0, true)
	})
}

func TestEgressMovesWithItsSandbox(t *testing.T) {
	testenv.Slow(t)
	w := newWorld(t)
	greet(w.listen(t, "203.0.113.10:22"), "hello")
	w.resolve("db.pool.test", "203.0.113.10")
	store := fmt.Sprintf("store = %q\n", "file://"+t.TempDir())
	first, second := w.startNode(t, store), w.newNode(t, store+"[egress]\nsource = [\""+worldHostAlias+"\"]\n")
	second.start(t)
	b := first.create(t, allowing("*.pool.test"))
	cached := b.addressOf("db.pool.test")
	b.pause(api.PauseRequest{Wait: api.DurabilityStored})

	moved := second.own(t, b.Sandbox)
	moved.resume()
	moved.expect("echo | nc "+cached+" 22; nc 203.0.113.10 22 </dev/null || true", "hello")
	wantText(t, second.decisions(t, api.EgressLogOptions{Host: "db.pool.test"})[0].Source, worldHostAlias+":")
}

func TestEgressWithoutNamespaces(t *testing.T) {
	testenv.Slow(t)
	if os.Geteuid() != 0 || vmmtest.VMM() == "firecracker" {
		t.Skip("this needs root, to give up privileges, and the emulator, to run without them")
	}
	const lost = "-sys_admin,-net_admin"
	n := newNode(t, "[egress]\n") // an open ceiling, which with no namespace leads nowhere
	n.wrapper = []string{testenv.Program(t, "setpriv"), "--bounding-set=" + lost, "--inh-caps=" + lost}
	n.start(t)
	n.bakeBusybox(t)
	request := allowing("a.test")
	request.Template = busybox
	wantError(t, failure(n.CreateSandbox(t.Context(), request)), api.CodeInvalidRequest, "network namespaces", "closed")
	b := n.create(t, api.CreateRequest{})
	b.setEgress(api.EgressPolicy{Mode: api.EgressClosed})
	b.expect("echo works", "works")
	wantText(t, must(n.CheckEgress(t.Context(), b.ID, "203.0.113.10"))(t).Reason, "reach nothing")
}
