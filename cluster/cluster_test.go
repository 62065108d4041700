package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/memberlist"
	"github.com/miekg/dns"

	"github.com/kilnvm/kiln/api"
)

const oldSecret, newSecret = "the secret of last year", "the secret of this year"

// A wire is a transport that counts what is sent, and can be cut.
type wire struct {
	memberlist.NodeAwareTransport
	cut     sync.Map // addresses that cannot be reached
	sent    atomic.Int64
	packets atomic.Int64
	tap     func([]byte)
}

func (w *wire) WriteToAddress(packet []byte, to memberlist.Address) (time.Time, error) {
	if _, cut := w.cut.Load(to.Addr); cut {
		return time.Now(), nil
	}
	w.packets.Add(1)
	w.cardMessage(packet)
	return w.NodeAwareTransport.WriteToAddress(packet, to)
}

func (w *wire) cardMessage(data []byte) {
	if w.sent.Add(int64(len(data))); w.tap != nil {
		w.tap(data)
	}
}

func (w *wire) DialAddressTimeout(to memberlist.Address, timeout time.Duration) (net.Conn, error) {
	if _, cut := w.cut.Load(to.Addr); cut {
		return nil, errors.New("cut")
	}
	conn, err := w.NodeAwareTransport.DialAddressTimeout(to, timeout)
	if err != nil {
		return nil, err
	}
	return countedConn{conn, w}, nil
}

// countedConn counts both ways, since the end that accepts counts nothing.
type countedConn struct {
	net.Conn
	w *wire
}

func (c countedConn) Write(data []byte) (int, error) {
	c.w.cardMessage(data)
	return c.Conn.Write(data)
}

func (c countedConn) Read(data []byte) (int, error) {
	n, err := c.Conn.Read(data)
	c.w.cardMessage(data[:n])
	return n, err
}

// A testNode answers each call from a peer with "CALLER to CALLEE".
type testNode struct {
	*Cluster
	wire   *wire
	status atomic.Pointer[Status]
	// config is for starting it again, at the same address.
	config Config
}

func room(reserved, whole int64) api.Capacity {
	resource := func(unit int64) api.Resource {
		return api.Resource{Total: whole * unit, Reserved: reserved * unit, Used: reserved * unit / 3, Admissible: (whole - reserved) * unit}
	}
	return api.Capacity{CPU: resource(1), Memory: resource(1 << 30), Disk: resource(8 << 30)}
}

// unit is a sandbox that takes 1 of room.
var unit = api.Size{CPUs: 1, MemoryBytes: 1 << 30, DiskBytes: 8 << 30}

func hurry(c *Cluster, m *memberlist.Config) {
	c.timing = timing{measure: 20 * time.Millisecond, rejoin: 100 * time.Millisecond, patience: 10 * time.Second}
	m.GossipInterval, m.PushPullInterval = 10*time.Millisecond, time.Second
	m.ProbeInterval, m.ProbeTimeout, m.GossipToTheDeadTime = 200*time.Millisecond, 100*time.Millisecond, 200*time.Millisecond
}

func start(t testing.TB, config Config, adjustments ...func(*Cluster, *memberlist.Config)) *testNode {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(err)
	if config.Secrets == nil {
		config.Secrets = []string{oldSecret}
	}
	if config.Gossip == "" {
		config.Gossip = "127.0.0.1:0"
	}
	config.PeerPort = listener.Addr().(*net.TCPAddr).AddrPort().Port()
	n := &testNode{wire: &wire{}, config: config}
	n.Cluster, err = open(context.Background(), config, func(c *Cluster, m *memberlist.Config) {
		for range 20 { // the port that is free for TCP may be taken for UDP
			n.wire.NodeAwareTransport, err = memberlist.NewNetTransport(&memberlist.NetTransportConfig{BindAddrs: []string{m.BindAddr}, BindPort: m.BindPort, Logger: m.Logger})
			if err == nil {
				break
			}
		}
		must(err)
		m.Transport = n.wire
		if adjustments == nil {
			hurry(c, m)
		}
		for _, adjust := range adjustments {
			adjust(c, m)
		}
	})
	must(err)
	n.report()
	server := &http.Server{TLSConfig: n.ServerTLS(), ErrorLog: log.New(io.Discard, "", 0), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		caller, ok := n.Peer(r)
		if !ok {
			w.WriteHeader(http.StatusForbidden)
		}
		_, _ = fmt.Fprintf(w, "%s to %s", caller, n.ID())
	})}
	go func() { _ = server.ServeTLS(listener, "", "") }()
	t.Cleanup(func() {
		n.kill()
		_ = server.Close()
	})
	return n
}

// report hands the node's status over to the test.
func (n *testNode) report() {
	first := n.Cluster.status()
	if first.State == Starting {
		first = Status{State: Ready, Capacity: room(0, 100)}
	}
	n.config.Gossip = n.self().Address
	n.status.Store(&first)
	n.Report(func() Status { return *n.status.Load() })
}

func (n *testNode) self() Member {
	m, _ := n.Member(n.ID())
	return m
}

// kill stops the node without a word to the others.
func (n *testNode) kill() {
	n.closing.Do(func() {
		n.stop()
		n.workers.Wait()
		_ = n.list.Shutdown()
	})
}

func (n *testNode) call(id string) error {
	response, err := (&http.Client{Transport: n.Transport()}).Get("https://" + id + "/")
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if body, _ := io.ReadAll(response.Body); string(body) != n.ID()+" to "+id {
		return fmt.Errorf("%s answered %s with %d %q", id, n.ID(), response.StatusCode, body)
	}
	return nil
}

// startFleet joins each node to the first, and waits until all know all.
func startFleet(t *testing.T, ids ...string) (nodes []*testNode) {
	t.Helper()
	dir := t.TempDir()
	for _, id := range ids {
		config := Config{ID: id, RosterFile: filepath.Join(dir, id)}
		if nodes != nil {
			config.Join = []string{nodes[0].self().Address}
		}
		nodes = append(nodes, start(t, config))
	}
	awaitAlive(t, nodes...)
	return nodes
}

func eventually(t testing.TB, fault func() error) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(5 * time.Millisecond) {
		err := fault()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
}

// awaitView waits for nodes to see exactly these members, each written as ID:LIVENESS.
func awaitView(t testing.TB, want string, nodes ...*testNode) {
	t.Helper()
	eventually(t, func() error {
		for _, n := range nodes {
			var seen []string
			for _, m := range n.Members() {
				seen = append(seen, m.ID+":"+string(m.Liveness))
			}
			if got := strings.Join(seen, " "); got != want {
				return fmt.Errorf("%s sees %s, want %s", n.ID(), got, want)
			}
		}
		return nil
	})
}

func awaitAlive(t testing.TB, nodes ...*testNode) {
	t.Helper()
	for _, n := range nodes {
		awaitMember(t, n.ID(), func(m Member) bool { return m.Liveness == Alive && m.State != Starting }, nodes...)
	}
}

func awaitMember(t testing.TB, id string, good func(Member) bool, nodes ...*testNode) {
	t.Helper()
	eventually(t, func() error {
		for _, n := range nodes {
			if m, _ := n.Member(id); !good(m) {
				return fmt.Errorf("%s sees %s as %+v", n.ID(), id, m)
			}
		}
		return nil
	})
}

func TestFiguresReachEveryNodeEncrypted(t *testing.T) {
	t.Parallel()
	nodes := startFleet(t, "a", "b")
	platform := api.Platform{VMM: "firecracker", Version: "1.16.1", Format: "8.0.0", CPU: strings.Repeat("long ", 20), Network: "tap"}
	var inTheClear atomic.Bool
	c := start(t, Config{ID: "c", Join: []string{nodes[1].self().Address}, Version: "v1.2.3", Labels: map[string]string{"zone": "north"}, Platform: platform},
		hurry, func(_ *Cluster, m *memberlist.Config) {
			m.Transport.(*wire).tap = func(data []byte) { inTheClear.CompareAndSwap(false, strings.Contains(string(data), "zone=north")) }
		})
	changes, before := nodes[0].Changes(), time.Now().Truncate(time.Microsecond)
	c.status.Store(&Status{State: Cordoned, Capacity: room(7, 100), Sandboxes: 7, Warm: []string{"python"}})
	awaitMember(t, "c", func(m Member) bool {
		return m.State == Cordoned && m.Capacity == room(7, 100) && m.Sandboxes == 7 && m.Warm("python") && !m.Warm("node") &&
			m.Version == "v1.2.3" && m.Labels["zone"] == "north" && m.Fits(platform) && !m.Measured.Before(before)
	}, nodes...)
	<-changes
	if inTheClear.Load() || c.wire.sent.Load() == 0 {
		t.Errorf("of %d bytes sent, a label went in the clear: %v", c.wire.sent.Load(), inTheClear.Load())
	}
	// Figures that stand still are renewed, so that their age shows the node to be well.
	before = time.Now()
	awaitMember(t, "c", func(m Member) bool { return m.Measured.After(before) }, nodes...)
}

func TestChangesAreCoalesced(t *testing.T) {
	t.Parallel()
	nodes := startFleet(t, "a", "b")
	a, cards, began := nodes[0], map[*[]byte]bool{}, time.Now()
	for i := range 500 {
		a.status.Store(&Status{State: Ready, Sandboxes: i + 1})
		a.Refresh()
		cards[a.published.Load()] = true
		time.Sleep(time.Millisecond)
	}
	if most := 2 + int(time.Since(began).Seconds()*updatesPerSecond); len(cards) > most {
		t.Errorf("500 changes made %d cards, want at most %d", len(cards), most)
	}
	awaitMember(t, "a", func(m Member) bool { return m.Sandboxes == 500 }, nodes...)
}

func TestTheGoneStayUntilRemoved(t *testing.T) {
	t.Parallel()
	nodes := startFleet(t, "a", "b", "c", "d", "e")
	a, b, c, d, e := nodes[0], nodes[1], nodes[2], nodes[3], nodes[4]
	if err := c.Close(); err != nil {
		t.Fatal(err)
	}
	d.kill()
	late := start(t, Config{ID: "f", Join: []string{a.self().Address}})
	awaitView(t, "a:alive b:alive c:left d:dead e:alive f:alive", a, b, e, late)
	if err := a.Remove("a"); !errors.Is(err, ErrAlive) {
		t.Errorf("removing the living: %v", err)
	}
	if err := a.Remove("z"); !errors.Is(err, ErrUnknown) {
		t.Errorf("removing a stranger: %v", err)
	}

	e.kill() // it misses the removals, and comes back with both in its roster
	if err := errors.Join(a.Remove("c"), b.Remove("d")); err != nil {
		t.Fatal(err)
	}
	e = start(t, e.config)
	awaitView(t, "a:alive b:alive e:alive f:alive", a, b, e, late)
	if !e.Removed("d") || e.Removed("a") || e.Removed("z") {
		t.Error("Removed should hold for d alone")
	}

	d = start(t, d.config)
	awaitView(t, "a:alive b:alive d:alive e:alive f:alive", a, b, d, e, late)
	d.kill()
	awaitView(t, "a:alive b:alive d:dead e:alive f:alive", a, b, e, late)
}

func TestAPartitionHeals(t *testing.T) {
	t.Parallel()
	nodes := startFleet(t, "a", "b", "c", "d")
	for _, left := range nodes[:2] {
		for _, right := range nodes[2:] {
			left.wire.cut.Store(right.config.Gossip, true)
			right.wire.cut.Store(left.config.Gossip, true)
		}
	}
	awaitView(t, "a:alive b:alive c:dead d:dead", nodes[:2]...)
	awaitView(t, "a:dead b:dead c:alive d:alive", nodes[2:]...)
	// Until memberlist has forgotten the other side, it would heal by itself.
	time.Sleep(2 * time.Second)
	for _, n := range nodes {
		n.wire.cut.Clear()
	}
	awaitAlive(t, nodes...)
}

func TestAllRestartWithNoSeed(t *testing.T) {
	t.Parallel()
	nodes := startFleet(t, "a", "b", "c")
	for _, n := range nodes {
		n.kill()
	}
	// The seed stays away, and c comes back at another address.
	nodes[2].config.Gossip = ""
	c := start(t, nodes[2].config)
	awaitView(t, "a:dead b:dead c:alive", c)
	b := start(t, nodes[1].config)
	awaitView(t, "a:dead b:alive c:alive", b, c)
	if err := b.call("c"); err != nil {
		t.Error(err)
	}
}

func TestADamagedRosterIsPassedOver(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "members.json")
	if err := os.WriteFile(file, []byte(`{"format":1,"members":[{"id`), 0o600); err != nil {
		t.Fatal(err)
	}
	a := start(t, Config{ID: "a"})
	awaitAlive(t, a, start(t, Config{ID: "b", RosterFile: file, Join: []string{a.config.Gossip}}))
}

func TestJoinByANameThatResolvesLater(t *testing.T) {
	t.Parallel()
	socket, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	var known atomic.Bool
	go func() {
		_ = dns.ActivateAndServe(nil, socket, dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
			reply := new(dns.Msg).SetReply(query)
			if q := query.Question[0]; known.Load() && q.Qtype == dns.TypeA && q.Name == "fleet.test." {
				reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: q.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}, A: net.IPv4(127, 0, 0, 1)}}
			}
			reply.Authoritative = true
			_ = w.WriteMsg(reply)
		}))
	}()
	a := start(t, Config{ID: "a"})
	_, port, _ := net.SplitHostPort(a.config.Gossip)
	b := start(t, Config{ID: "b", Join: []string{"fleet.test.:" + port}}, hurry, func(c *Cluster, _ *memberlist.Config) {
		c.resolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
			return net.Dial("udp", socket.LocalAddr().String())
		}}
	})
	awaitView(t, "b:alive", b)
	known.Store(true)
	awaitAlive(t, a, b)
}

func TestOpenNamesTheFault(t *testing.T) {
	t.Parallel()
	taken := start(t, Config{ID: "a"}).config.Gossip
	for want, spoil := range map[string]func(*Config){
		"needs a secret":         func(c *Config) { c.Secrets = nil },
		"at least 16 characters": func(c *Config) { c.Secrets = []string{oldSecret, "short"} },
		"at most 3":              func(c *Config) { c.Secrets = slices.Repeat([]string{oldSecret}, 4) },
		"not a node's id":        func(c *Config) { c.ID = "A.b" },
		`gossip: "host:1"`:       func(c *Config) { c.Gossip = "host:1" },
		`gossip: ":70000"`:       func(c *Config) { c.Gossip = ":70000" },
		"names no host":          func(c *Config) { c.Advertise = ":7946" },
		`join: "http://a:1"`:     func(c *Config) { c.Join = []string{"http://a:1"} },
		`join: "a,b"`:            func(c *Config) { c.Join = []string{"a,b"} },
		`join: ""`:               func(c *Config) { c.Join = []string{""} },
		`"a=b c" is not allowed`: func(c *Config) { c.Labels = map[string]string{"a": "b c"} },
		"has room for 128":       func(c *Config) { c.Labels = map[string]string{"a": strings.Repeat("b", 125)} },
		"give a free port":       func(c *Config) { c.Gossip = taken },
	} {
		config := Config{ID: "b", Gossip: "127.0.0.1:0", Secrets: []string{oldSecret}}
		spoil(&config)
		if _, err := Open(t.Context(), config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
