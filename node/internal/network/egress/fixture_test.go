package egress

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/network"
	"github.com/kilnvm/kiln/internal/vmm"
)

const patience = time.Minute

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func want[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %#v, want %#v", what, got, want)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting for %s", what)
		}
	}
}

func newNamespace(t testing.TB) *network.Namespace {
	t.Helper()
	ns, err := network.Bare(os.Geteuid())
	if err != nil {
		t.Skipf("this needs root: %v", err)
	}
	t.Cleanup(ns.Close)
	return ns
}

// openService opens one that can send to the loopback only, from which the kernel
// routes nowhere else.
func openService(t testing.TB, config Config) *Service {
	t.Helper()
	config.Source, config.LogDir, config.Log = []string{"127.0.0.1"}, t.TempDir(), slog.Default()
	config.Flows = cmp.Or(config.Flows, 10_000)
	config.Ceiling.Open = []string{"127.0.0.1", "203.0.113.0/24"}
	service, err := Open(config)
	check(t, err)
	t.Cleanup(service.Close)
	return service
}

// A rig is a service and one guest, which is a namespace where a VM would be.
type rig struct {
	*Service
	t       testing.TB
	slot    *vmm.Slot
	guest   *network.Namespace
	metered atomic.Int64

	records sync.Map // name to address; any other has 127.0.0.1
	asked   sync.Map
}

func newRig(t testing.TB, config Config, guest Guest) *rig {
	t.Helper()
	r := &rig{t: t, slot: &vmm.Slot{Dir: t.TempDir(), Net: newNamespace(t)}, guest: newNamespace(t)}
	r.wire()
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	go func() { _ = (&dns.Server{PacketConn: conn, Handler: dns.HandlerFunc(r.serveDNS)}).ActivateAndServe() }()
	config.DNS = []string{conn.LocalAddr().String()}
	r.Service = openService(t, config)
	r.Meter = func(_, _ string, bytes int64) { r.metered.Add(bytes) }
	room := r.room.Free()
	check(t, r.Attach(r.slot, guest))
	t.Cleanup(func() {
		r.slot.Abandon()
		eventually(t, "every flow to end", func() bool { return r.room.Free() == room })
	})
	return r
}

// wire puts a veth pair in place of the workload's tap.
func (r *rig) wire() {
	link := func(name string) netlink.Link {
		found, _ := netlink.LinkByName(name)
		return cmp.Or[netlink.Link](found, &netlink.Device{})
	}
	raise := func(name, ip string) error {
		address, _ := netlink.ParseAddr(ip + "/24")
		return errors.Join(netlink.AddrAdd(link(name), address), netlink.LinkSetUp(link(name)))
	}
	var guest *os.File
	check(r.t, r.guest.Do(func() (err error) {
		guest, err = os.Open("/proc/thread-self/ns/net")
		return errors.Join(err, netlink.LinkDel(link(network.ControlTap)), netlink.LinkDel(link(network.WorkloadTap)))
	}))
	defer guest.Close()
	check(r.t, r.slot.Net.Do(func() error {
		pair := netlink.NewVeth(netlink.NewLinkAttrs())
		pair.Name, pair.PeerName, pair.PeerNamespace = network.WorkloadTap, "eth0", netlink.NsFd(guest.Fd())
		return errors.Join(os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0),
			netlink.LinkDel(link(network.WorkloadTap)), netlink.LinkAdd(pair), raise(network.WorkloadTap, protocol.WorkloadLink.HostIP))
	}))
	check(r.t, r.guest.Do(func() error {
		return errors.Join(raise("eth0", protocol.WorkloadLink.GuestIP), netlink.RouteReplace(&netlink.Route{Gw: network.Resolver.Addr().AsSlice()}))
	}))
}

func (r *rig) serveDNS(w dns.ResponseWriter, query *dns.Msg) {
	question, reply := query.Question[0], new(dns.Msg).SetReply(query)
	name := strings.TrimSuffix(question.Name, ".")
	r.asked.Store(name, true)
	address, _ := r.records.LoadOrStore(name, "127.0.0.1")
	if question.Qtype == dns.TypeA {
		record, _ := dns.NewRR(fmt.Sprintf("%s 0 A %s", question.Name, address))
		reply.Answer = []dns.RR{record}
	}
	_ = w.WriteMsg(reply)
}

// open connects from the guest to a numeric address.
func (r *rig) open(kind, address string) (conn net.Conn, err error) {
	err = r.guest.Do(func() (err error) {
		conn, err = net.DialTimeout(kind, address, patience)
		return err
	})
	if err != nil {
		return nil, err
	}
	r.t.Cleanup(func() { _ = conn.Close() })
	return conn, conn.SetDeadline(time.Now().Add(patience))
}

func (r *rig) ask(kind, server, name string, question uint16) *dns.Msg {
	r.t.Helper()
	conn, err := r.open(kind, server)
	check(r.t, err)
	reply, _, err := (&dns.Client{Timeout: patience}).ExchangeWithConn(new(dns.Msg).SetQuestion(name+".", question).SetEdns0(1232, false), &dns.Conn{Conn: conn})
	check(r.t, err)
	return reply
}

// at resolves a host as a guest would.
func (r *rig) at(host string, port int) string {
	r.t.Helper()
	if _, err := netip.ParseAddr(host); err != nil {
		reply := r.ask("udp", network.Resolver.String(), host, dns.TypeA)
		if len(reply.Answer) != 1 {
			r.t.Fatalf("%s does not resolve:\n%s", host, reply)
		}
		host = reply.Answer[0].(*dns.A).A.String()
	}
	return fmt.Sprint(host, ":", port)
}

func (r *rig) dial(kind, host string, port int) net.Conn {
	r.t.Helper()
	conn, err := r.open(kind, r.at(host, port))
	check(r.t, err)
	return conn
}

// say sends text, and returns all that comes back before the connection ends.
func (r *rig) say(host string, port int, text string) string {
	r.t.Helper()
	conn, err := r.open("tcp", r.at(host, port))
	if err != nil {
		return "" // a reset can overtake the end of the handshake
	}
	defer conn.Close()
	_, _ = io.WriteString(conn, text)
	_ = conn.(*net.TCPConn).CloseWrite()
	answer, err := io.ReadAll(conn)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		r.t.Fatal(err)
	}
	return string(answer)
}

// echoes reports whether an open connection still leads to an echo server.
func echoes(conn net.Conn, text string) bool {
	_, _ = io.WriteString(conn, text)
	answer := make([]byte, len(text))
	_, err := io.ReadFull(conn, answer)
	return err == nil && string(answer) == text
}

func (r *rig) wantRefusal(phrase string) {
	r.t.Helper()
	eventually(r.t, "a refusal with the words "+phrase, func() bool {
		return slices.ContainsFunc(r.logged(), func(d api.EgressDecision) bool { return !d.Allowed && strings.Contains(d.Reason, phrase) })
	})
}

func (r *rig) logged() (all []api.EgressDecision) {
	check(r.t, r.Decisions.Read(context.Background(), api.EgressLogOptions{}, func(d api.EgressDecision) bool {
		all = append(all, d)
		return true
	}))
	return all
}

func allow(rules ...string) *api.EgressPolicy { return &api.EgressPolicy{Allow: rules} }

// serve returns the port of a server on the loopback.
func serve(t testing.TB, handle func(net.Conn)) int {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				handle(conn)
			}()
		}
	}()
	return listener.Addr().(*net.TCPAddr).Port
}

func echo(conn net.Conn) { _, _ = io.Copy(conn, conn) }

// greetingProxy returns the URL of a proxy behind which every address has a server that
// says where it is, and then echoes. It lets a test use addresses that look remote.
func greetingProxy(t *testing.T, scheme string) string {
	return fmt.Sprintf("%s://user:word@127.0.0.1:%d", scheme, serve(t, func(conn net.Conn) {
		in := bufio.NewReader(conn)
		read := func(n int) []byte {
			b := make([]byte, n)
			_, _ = io.ReadFull(in, b)
			return b
		}
		if scheme == "http" {
			request, err := http.ReadRequest(in)
			if err != nil || request.Header.Get("Proxy-Authorization") != "Basic dXNlcjp3b3Jk" {
				fmt.Fprint(conn, "HTTP/1.1 407 No\r\n\r\n")
				return
			}
			fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\n\r\n%s\n", request.Host)
		} else {
			read(int(read(2)[1]))
			fmt.Fprint(conn, "\x05\x02")
			if string(read(11)) != "\x01\x04user\x04word" {
				return
			}
			fmt.Fprint(conn, "\x01\x00")
			to := read(10)[4:]
			fmt.Fprintf(conn, "\x05\x00\x00\x01\x00\x00\x00\x00\x00\x00%s:%d\n", net.IP(to[:4]), int(to[4])<<8|int(to[5]))
		}
		_, _ = io.Copy(conn, in)
	}))
}
