package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
)

// A world is a small internet with no route to the real one. Every node whose guests
// send anything out runs in one.
//
//	host: the nodes             remote: the test's servers
//	198.51.100.1 and .3 ─ veth ─ 198.51.100.2
//	                             203.0.113.0/24, 2001:db8:1::10   opened, so as good as public
//	                             10.99.0.0/24                     private, so closed
//	                             192.0.2.53                       the DNS server
//
// A typical test:
//
//	w := newWorld(t)
//	go http.Serve(w.listen(t, "203.0.113.10:80"), handler)
//	w.resolve("a.test", "203.0.113.10")
//	w.startNode(t, "").create(t, api.CreateRequest{}).sh("wget -qO- http://a.test/")
//
// The node's API is reached as usual. Its loopback is not the test's, so any other port
// is carried over by expose.
type world struct {
	host, remote namespace

	mu      sync.Mutex
	records map[string][]netip.Addr // by name, with its final dot
	asked   []string
}

// The host's own addresses in a world. Connections come from the first by default.
const worldHost, worldHostAlias = "198.51.100.1", "198.51.100.3"

const worldConfig = `[egress]
dns = ["192.0.2.53"]
open = ["203.0.113.0/24", "198.51.100.0/24", "2001:db8:1::/64"]
`

func newWorld(t testing.TB) *world {
	t.Helper()
	testenv.Guests(t)
	vmmtest.Kernel(t) // which a node in a world could not download
	w := &world{host: newNamespace(t), remote: newNamespace(t), records: map[string][]netip.Addr{}}
	check(t, w.host.do(func() error {
		pair := netlink.NewVeth(netlink.NewLinkAttrs())
		pair.Name, pair.PeerName, pair.PeerNamespace = "wire", "wire", netlink.NsFd(w.remote.file.Fd())
		return netlink.LinkAdd(pair)
	}))
	check(t, w.remote.furnish("", "198.51.100.2/24", "2001:db8:1::10/64"))
	check(t, w.host.furnish("198.51.100.2", worldHost+"/24", worldHostAlias+"/24", "2001:db8:1::1/64"))
	w.serveDNS(t)
	return w
}

func (w *world) serveDNS(t testing.TB) {
	for _, server := range []*dns.Server{{PacketConn: w.remote.listenUDP(t, "192.0.2.53:53")}, {Listener: w.listen(t, "192.0.2.53:53")}} {
		server.Handler = dns.HandlerFunc(w.answer)
		go func() { _ = server.ActivateAndServe() }()
	}
}

// newNode prepares a node in the world. Its configuration may have an [egress] table,
// to which the keys dns and open are added.
func (w *world) newNode(t testing.TB, config string) *testNode {
	t.Helper()
	if !strings.Contains(config, "[egress]\n") {
		config += "\n[egress]\n"
	}
	address := w.expose(t, "")
	n := newNode(t, strings.Replace(config, "[egress]\n", worldConfig, 1))
	n.url = "http://" + address
	n.wrapper = []string{"nsenter", fmt.Sprintf("--net=/proc/%d/fd/%d", os.Getpid(), w.host.file.Fd())}
	return n
}

// startNode starts a node in the world, with the template "busybox".
func (w *world) startNode(t testing.TB, config string) *testNode {
	t.Helper()
	n := w.newNode(t, config)
	n.start(t)
	n.bakeBusybox(t)
	return n
}

// listen listens on a remote address until the test ends.
func (w *world) listen(t testing.TB, address string) net.Listener {
	t.Helper()
	return w.remote.listen(t, address)
}

// expose returns an address on the test's loopback that leads to the given one on the
// nodes'. An empty one stands for the very address that is returned, which can then go
// into a node's configuration.
func (w *world) expose(t testing.TB, address string) string {
	t.Helper()
	listener := namespace{}.listen(t, "127.0.0.1:0")
	if address == "" {
		address = listener.Addr().String()
	}
	go forwardTo(listener, w.host, address)
	return listener.Addr().String()
}

// resolve sets a name's addresses. Any other name does not exist.
func (w *world) resolve(name string, addresses ...string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.records[dns.Fqdn(name)] = nil
	for _, address := range addresses {
		w.records[dns.Fqdn(name)] = append(w.records[dns.Fqdn(name)], netip.MustParseAddr(address))
	}
}

// wasAsked reports whether the DNS server has had a query for a name.
func (w *world) wasAsked(name string) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Contains(w.asked, dns.Fqdn(name))
}

// askedUnder counts the DNS server's queries for names in a domain.
func (w *world) askedUnder(domain string) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(slices.DeleteFunc(slices.Clone(w.asked), func(name string) bool { return !dns.IsSubDomain(domain, name) }))
}

// silentDomain has the names for which the DNS server never answers.
const silentDomain = "silent.test."

func (w *world) answer(to dns.ResponseWriter, query *dns.Msg) {
	question, reply := query.Question[0], new(dns.Msg).SetReply(query)
	reply.RecursionAvailable = true
	w.mu.Lock()
	w.asked = append(w.asked, strings.ToLower(question.Name))
	addresses, known := w.records[strings.ToLower(question.Name)]
	w.mu.Unlock()
	if dns.IsSubDomain(silentDomain, question.Name) {
		return
	}
	if !known {
		reply.Rcode = dns.RcodeNameError
	}
	// With no time to live, a change holds at once.
	header := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET}
	for _, address := range addresses {
		switch {
		case question.Qtype == dns.TypeA && address.Is4():
			reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: address.AsSlice()})
		case question.Qtype == dns.TypeAAAA && address.Is6():
			reply.Answer = append(reply.Answer, &dns.AAAA{Hdr: header, AAAA: address.AsSlice()})
		case question.Qtype == dns.TypeTXT:
			reply.Answer = append(reply.Answer, &dns.TXT{Hdr: header, Txt: []string{"at " + address.String()}})
		}
	}
	_ = to.WriteMsg(reply)
}

// A namespace is a network namespace. The zero value is the test's own.
type namespace struct{ file *os.File }

func newNamespace(t testing.TB) (ns namespace) {
	t.Helper()
	err := onSpareThread(func() (err error) {
		if err = unix.Unshare(unix.CLONE_NEWNET); err == nil {
			ns.file, err = os.Open("/proc/thread-self/ns/net")
		}
		return err
	})
	if err != nil {
		t.Skipf("a test world needs root, to make network namespaces: %v", err)
	}
	t.Cleanup(func() { _ = ns.file.Close() })
	return ns
}

// do runs f inside the namespace.
func (ns namespace) do(f func() error) error {
	if ns.file == nil {
		return f()
	}
	return onSpareThread(func() error {
		if err := unix.Setns(int(ns.file.Fd()), unix.CLONE_NEWNET); err != nil {
			return err
		}
		return f()
	})
}

// onSpareThread lets f change its thread's namespace, and changes it back.
func onSpareThread(f func() error) error {
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		home, err := os.Open("/proc/thread-self/ns/net")
		if err == nil {
			defer home.Close()
			err = f()
			if unix.Setns(int(home.Fd()), unix.CLONE_NEWNET) == nil {
				runtime.UnlockOSThread()
			}
		}
		result <- err
	}()
	return <-result
}

// furnish gives the namespace's end of the veth pair its addresses, and routes the
// remote ranges through gateway, or without one takes them as its own.
func (ns namespace) furnish(gateway string, addresses ...string) error {
	return ns.do(func() (err error) {
		keep := func(next error) {
			if err == nil {
				err = next
			}
		}
		loopback := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}
		link, err := netlink.LinkByName("wire")
		if err != nil {
			return err
		}
		keep(netlink.LinkSetUp(loopback))
		keep(netlink.LinkSetUp(link))
		for _, text := range addresses {
			address, _ := netlink.ParseAddr(text)
			address.Flags = unix.IFA_F_NODAD
			keep(netlink.AddrAdd(link, address))
		}
		for _, text := range []string{"203.0.113.0/24", "10.99.0.0/24", "192.0.2.53/32"} {
			route := &netlink.Route{LinkIndex: link.Attrs().Index, Gw: net.ParseIP(gateway)}
			if gateway == "" {
				route = &netlink.Route{LinkIndex: loopback.Index, Type: unix.RTN_LOCAL, Scope: netlink.SCOPE_HOST, Table: unix.RT_TABLE_LOCAL}
			}
			_, route.Dst, _ = net.ParseCIDR(text)
			keep(netlink.RouteAdd(route))
		}
		return err
	})
}

func (ns namespace) listen(t testing.TB, address string) (listener net.Listener) {
	t.Helper()
	check(t, ns.do(func() (err error) {
		listener, err = net.Listen("tcp", address)
		return err
	}))
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func (ns namespace) listenUDP(t testing.TB, address string) (conn net.PacketConn) {
	t.Helper()
	check(t, ns.do(func() (err error) {
		conn, err = net.ListenPacket("udp", address)
		return err
	}))
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// dial connects from inside the namespace to a numeric address.
func (ns namespace) dial(ctx context.Context, address string) (conn net.Conn, err error) {
	err = ns.do(func() (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, "tcp", address)
		return err
	})
	return conn, err
}

// forwardTo carries each of a listener's connections to an address in a namespace.
func forwardTo(listener net.Listener, ns namespace, address string) {
	acceptEach(listener, func(near net.Conn) {
		if far, err := ns.dial(context.Background(), address); err == nil {
			joinConns(near, far)
		}
	})
}

// acceptEach serves each connection on a goroutine of its own, and then closes it.
func acceptEach(listener net.Listener, serve func(net.Conn)) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			serve(conn)
		}()
	}
}

// joinConns copies both ways until both have ended.
func joinConns(near, far net.Conn) {
	defer far.Close()
	pour := func(to, from net.Conn) {
		if _, err := io.Copy(to, from); err != nil {
			_ = to.Close()
		}
		_ = to.(*net.TCPConn).CloseWrite()
	}
	var both sync.WaitGroup
	both.Go(func() { pour(far, near) })
	pour(near, far)
	both.Wait()
}
