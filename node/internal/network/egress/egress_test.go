package egress

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/network"
	"github.com/kilnvm/kiln/internal/vmm"
)

func TestADomainRuleCarriesAnyProtocol(t *testing.T) {
	r := newRig(t, Config{}, Guest{Policy: allow("a.test")})
	port := serve(t, echo)
	bulk := make([]byte, 8<<20)
	_, _ = rand.Read(bulk[1:])
	conn := r.dial("tcp", "a.test", port)
	go func() {
		_, _ = conn.Write(bulk)
		_ = conn.(*net.TCPConn).CloseWrite()
	}()
	back, err := io.ReadAll(conn)
	check(t, err)
	want(t, "the bytes came back", bytes.Equal(back, bulk), true)
	want(t, "the bytes metered", r.metered.Load(), int64(len(bulk)))

	// A client that waits for an answer in the middle of its first line.
	conn = r.dial("tcp", "a.test", port)
	want(t, "a dialogue", echoes(conn, "PI") && echoes(conn, "NG 1") && echoes(conn, "\nmore"), true)

	banner, err := bufio.NewReader(r.dial("tcp", "a.test", serve(t, func(conn net.Conn) { fmt.Fprintln(conn, "220 ready") }))).ReadString('\n')
	check(t, err)
	want(t, "the banner", banner, "220 ready\n")
}

func TestEveryRequestOfAConnectionIsForItsSite(t *testing.T) {
	r := newRig(t, Config{}, Guest{Policy: allow("a.test")})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		want(t, "the site that the server was asked for", request.Host, "a.test")
		if request.Header.Get("Upgrade") == "echo" {
			conn, _, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\n\r\n")
			echo(conn)
		}
	}))
	defer server.Close()
	port := server.Listener.Addr().(*net.TCPAddr).Port
	status := func(conn net.Conn, rest string) int {
		fmt.Fprint(conn, "GET / HTTP/1.1\r\n"+rest+"\r\n\r\n")
		reply, err := http.ReadResponse(bufio.NewReader(conn), nil)
		check(t, err)
		defer reply.Body.Close()
		return reply.StatusCode
	}
	conn := r.dial("tcp", "a.test", port)
	want(t, "an upgrade that is declined", status(conn, "Host: a.test\r\nUpgrade: other"), 200)
	want(t, "a second request", status(conn, "Host: a.test"), 200)
	want(t, "one for another site", status(conn, "Host: b.test"), 403)
	r.wantRefusal(`a request for "b.test"`)

	conn = r.dial("tcp", "a.test", port)
	want(t, "an upgrade", status(conn, "Host: a.test\r\nUpgrade: echo"), 101)
	want(t, "what follows it", echoes(conn, "\x81\x00"), true)
}

func TestAHelloForAnotherSiteIsNotPassedOn(t *testing.T) {
	r := newRig(t, Config{}, Guest{Policy: allow("a.test")})
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.TLS = &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		want(t, "the name that the server saw", hello.ServerName, "a.test")
		return nil, nil
	}}
	server.StartTLS()
	defer server.Close()
	shake := func(name string, port int) error {
		return tls.Client(r.dial("tcp", "a.test", port), &tls.Config{ServerName: name, InsecureSkipVerify: true}).Handshake()
	}
	port := server.Listener.Addr().(*net.TCPAddr).Port
	check(t, shake("a.test", port))
	want(t, "a hello for b.test", fmt.Sprint(shake("b.test", port)), "remote error: tls: access denied")
}

func TestTheAddressOfANameIsCheckedAtEachDial(t *testing.T) {
	r := newRig(t, Config{Proxy: greetingProxy(t, "http")}, Guest{Policy: allow("a.test")})
	r.records.Store("a.test", "203.0.113.1")
	want(t, "before", r.say("a.test", 22, ""), "203.0.113.1:22\n")
	r.records.Store("a.test", "10.0.0.1")
	want(t, "after rebinding", r.say("a.test", 22, ""), "")
	r.wantRefusal("10.0.0.1 is a private address")
}

func TestAProxyIsGivenTheCheckedAddress(t *testing.T) {
	for _, scheme := range []string{"socks5", "http"} {
		proxy := greetingProxy(t, scheme)
		r := newRig(t, Config{Proxy: proxy}, Guest{})
		want(t, "through "+scheme, r.say("203.0.113.7", 22, "hi"), "203.0.113.7:22\nhi")

		r = newRig(t, Config{Proxy: strings.Replace(proxy, "word", "oops", 1)}, Guest{})
		answer := r.say("203.0.113.7", 22, "hi")
		if log := r.logged(); answer != "" || !strings.Contains(log[0].Reason, "upstream proxy") || strings.Contains(log[0].Reason, "127.0.0.1") {
			t.Errorf("with a wrong password: %q, %+v", answer, log)
		}
	}
}

// routeTeller answers in the clear with its route and what it finds there.
type routeTeller struct{}

func (routeTeller) Wants(host string, _ uint16) bool { return host == "wanted.test" }

func (routeTeller) Serve(ctx context.Context, conn net.Conn, route Route) {
	start, _ := io.ReadAll(conn)
	server, err := route.Dial(ctx)
	if err != nil {
		fmt.Fprint(conn, err)
		return
	}
	defer server.Close()
	greeting, _ := bufio.NewReader(server).ReadString('\n')
	fmt.Fprintf(conn, "intercepted %x %s:%d %s", start[0], route.Host, route.Port, greeting)
}

func helloFor(name string) string {
	near, far := net.Pipe()
	defer far.Close()
	go func() { _ = tls.Client(near, &tls.Config{ServerName: name}).Handshake() }()
	record := make([]byte, 16<<10)
	n, _ := far.Read(record)
	return string(record[:n])
}

func TestInterception(t *testing.T) {
	r := newRig(t, Config{Proxy: greetingProxy(t, "http")}, Guest{Interceptor: routeTeller{}})
	r.records.Store("wanted.test", "203.0.113.1")
	r.records.Store("plain.test", "203.0.113.2")
	both := allow("wanted.test", "plain.test")
	for _, c := range []struct {
		policy      *api.EgressPolicy
		host, name  string
		port        int
		intercepted string // the address that the route leads to
	}{
		{nil, "wanted.test", "wanted.test", 443, "203.0.113.1"},
		{nil, "203.0.113.66", "Wanted.test", 8443, "203.0.113.1"},
		{nil, "plain.test", "plain.test", 443, ""},
		{&api.EgressPolicy{Strict: true}, "plain.test", "plain.test", 443, "203.0.113.2"},
		{&api.EgressPolicy{Deny: []string{"wanted.test"}}, "203.0.113.1", "wanted.test", 443, ""},
		{both, "wanted.test", "wanted.test", 8443, "203.0.113.1"},
		{both, "203.0.113.66", "wanted.test", 443, "203.0.113.1"},
		{both, "plain.test", "wanted.test", 443, ""},
		{&api.EgressPolicy{Allow: both.Allow, Strict: true}, "plain.test", "plain.test", 443, "203.0.113.2"},
	} {
		check(t, r.Update(r.slot, c.policy, api.Limits{}))
		_, got, _ := strings.Cut(r.say(c.host, c.port, helloFor(c.name)), "intercepted ")
		expected := ""
		if c.intercepted != "" {
			expected = fmt.Sprintf("16 %s:%d %s:%[2]d\n", strings.ToLower(c.name), c.port, c.intercepted)
		}
		want(t, fmt.Sprintf("%+v", c), got, expected)
	}
	check(t, r.Update(r.slot, nil, api.Limits{}))
	for _, port := range []int{22, 443} {
		greeting, err := bufio.NewReader(r.dial("tcp", "wanted.test", port)).ReadString('\n')
		check(t, err)
		want(t, "a server that speaks first", greeting, fmt.Sprintln("203.0.113.1:"+fmt.Sprint(port)))
	}
}

func TestANewPolicyEndsOnlyWhatItRefuses(t *testing.T) {
	r := newRig(t, Config{}, Guest{Policy: allow("a.test", "b.test")})
	port := serve(t, echo)
	a, b := r.dial("tcp", "a.test", port), r.dial("tcp", "b.test", port)
	want(t, "both work", echoes(a, "1\n") && echoes(b, "1\n"), true)
	check(t, r.Update(r.slot, allow("*.test", "x.org"), api.Limits{}))
	check(t, r.Update(r.slot, &api.EgressPolicy{Deny: []string{"b.test"}}, api.Limits{}))
	_, err := b.Read(make([]byte, 1))
	want(t, "b is reset", errors.Is(err, syscall.ECONNRESET), true)
	want(t, "a goes on", echoes(a, "2\n"), true)
	r.wantRefusal("change of policy")
}

func TestOnlyAdmittedNamesAreLookedUp(t *testing.T) {
	r := newRig(t, Config{}, Guest{Policy: allow("a.test")})
	for _, kind := range []string{"udp", "tcp"} {
		for _, server := range []string{network.Resolver.String(), "203.0.113.53:53"} {
			want(t, "the answers for a.test", len(r.ask(kind, server, "A.Test", dns.TypeA).Answer), 1)
			for _, question := range []uint16{dns.TypeA, dns.TypeTXT, dns.TypeAAAA} {
				reply := r.ask(kind, server, "data.a.test", question)
				want(t, "the code for another name", reply.Rcode, dns.RcodeNameError)
				want(t, "it says why", strings.Contains(reply.String(), "does not allow data.a.test"), true)
			}
		}
	}
	for name := range r.asked.Range {
		want(t, "a name that was sent upstream", name, "a.test")
	}
}

func TestCachedAddressesWorkInALaterLife(t *testing.T) {
	policy, port := allow("a.test", "*.b.test"), serve(t, echo)
	first := newRig(t, Config{}, Guest{Policy: policy})
	first.at("0.b.test", port)
	later := newRig(t, Config{}, Guest{Policy: policy, Names: first.Names(first.slot)})
	// These addresses are in snapshots, so they must never change.
	want(t, "a rule's own name", later.say("242.220.245.238", port, "hi"), "hi")
	want(t, "a saved name", later.say(standIn("0.b.test").String(), port, "hi"), "hi")
	request := "GET / HTTP/1.1\r\nHost: lost.b.test\r\n\r\n"
	want(t, "a lost name that the guest presents", later.say(standIn("lost.b.test").String(), port, request), request)
	want(t, "one that it does not", later.say(standIn("lost.b.test").String(), port, "hi\n"), "")
}

func TestCachedAddressesOutlastTheNode(t *testing.T) {
	guest, port := Guest{Policy: allow("*.b.test"), Names: []string{"old.b.test"}}, serve(t, echo)
	r := newRig(t, Config{}, guest)
	r.at("new.b.test", port)
	value, _ := r.links.Load(r.slot)
	check(t, errors.Join(value.(*link).Close(), r.Attach(r.slot, guest)))
	for _, name := range []string{"old.b.test", "new.b.test"} {
		want(t, name, r.say(standIn(name).String(), port, "hi"), "hi")
	}
}

func TestTheFileOfNamesIsBoundedAndHasTheLatest(t *testing.T) {
	dir, earlier := t.TempDir(), []string{"earlier.test"}
	live := &names{}
	check(t, live.load(earlier, dir))
	for i := range 5 * maxNames {
		check(t, live.remember(fmt.Sprint(i, ".test")))
		if i%50 == 0 {
			restarted := &names{}
			check(t, restarted.load(earlier, dir))
			want(t, "the names after a restart", fmt.Sprint(restarted.list()), fmt.Sprint(live.list()))
			want(t, "the file is short", restarted.lines <= 2*maxNames, true)
			live = restarted
		}
	}
	want(t, "how many are kept", len(live.list()), maxNames)
}

func TestUDP(t *testing.T) {
	server, err := net.ListenPacket("udp", "127.0.0.1:0")
	check(t, err)
	defer server.Close()
	go func() {
		for buffer := make([]byte, maxDatagram); ; {
			n, from, err := server.ReadFrom(buffer)
			if err != nil {
				return
			}
			_, _ = server.WriteTo(buffer[:n], from)
		}
	}()
	port := server.LocalAddr().(*net.UDPAddr).Port
	r := newRig(t, Config{}, Guest{Policy: allow("udp://a.test", "b.test")})
	conn := r.dial("udp", "a.test", port)
	want(t, "datagrams come back", echoes(conn, "first") && echoes(conn, strings.Repeat("fragments", 1000)), true)
	eventually(t, "them to be metered", func() bool { return r.metered.Load() == 9005 })

	refused := r.dial("udp", "b.test", port)
	fmt.Fprint(refused, "x")
	_, err = refused.Read(make([]byte, 1))
	want(t, "a refusal is told", errors.Is(err, syscall.EHOSTUNREACH), true)

	room, address := r.room.Free(), r.at("a.test", port)
	for range maxUDPFlows + 20 {
		conn, err := r.open("udp", address)
		check(t, err)
		want(t, "a new flow works", echoes(conn, "x"), true)
	}
	want(t, "the flows that are held", room+1-r.room.Free(), maxUDPFlows)
}

func TestLimits(t *testing.T) {
	r := newRig(t, Config{}, Guest{Policy: allow("a.test"), Limits: api.Limits{Connections: 2}})
	port := serve(t, echo)
	first, second := r.dial("tcp", "a.test", port), r.dial("tcp", "a.test", port)
	want(t, "two connections", echoes(first, "1\n") && echoes(second, "2\n"), true)
	want(t, "a third", r.say("a.test", port, "3\n"), "")
	r.wantRefusal("limit of 2 connections")
	check(t, second.Close())
	eventually(t, "room for another", func() bool { return r.say("a.test", port, "3\n") == "3\n" })

	// A busy machine can only make this slower.
	const perSecond = 4 << 20
	check(t, r.Update(r.slot, allow("a.test"), api.Limits{NetworkBytesPerSecond: perSecond}))
	bulk := strings.Repeat("\x00", perSecond/4+chunk)
	for direction, transfer := range map[string]func() string{
		"out": func() string {
			return r.say("a.test", serve(t, func(conn net.Conn) {
				n, _ := io.Copy(io.Discard, conn)
				fmt.Fprint(conn, n)
			}), bulk)
		},
		"in": func() string {
			return fmt.Sprint(len(r.say("a.test", serve(t, func(conn net.Conn) { fmt.Fprint(conn, bulk) }), "")))
		},
	} {
		start := time.Now()
		want(t, "the bytes "+direction, transfer(), fmt.Sprint(len(bulk)))
		want(t, "the limit holds "+direction, time.Since(start) >= time.Second/5, true)
	}
}

func TestRefusalsCannotFlushTheLog(t *testing.T) {
	r := newRig(t, Config{}, Guest{Policy: allow("a.test")})
	value, _ := r.links.Load(r.slot)
	l := value.(*link)
	const refusals = 20 * limitedLogBurst
	for range refusals {
		l.answer(t.Context(), new(dns.Msg).SetQuestion("b.test.", dns.TypeA))
	}
	l.logAlways(api.EgressDecision{Allowed: true})
	var counted int64
	log := r.logged()
	for _, d := range log {
		counted += 1 + d.Omitted
	}
	want(t, "most are left out", len(log) < refusals/2, true)
	want(t, "the decisions that are accounted for", counted, refusals+1)
}

func TestTheControlLinkIsOutOfReach(t *testing.T) {
	r := newRig(t, Config{}, Guest{})
	var listener net.Listener
	check(t, r.slot.Net.Do(func() (err error) {
		listener, err = net.Listen("tcp4", protocol.ControlLink.HostIP+":7000")
		return err
	}))
	defer listener.Close()
	want(t, "the node's end", r.say(protocol.ControlLink.HostIP, 7000, ""), "")
	want(t, "the agent's end", r.say(protocol.ControlLink.GuestIP, protocol.Port, ""), "")
	r.wantRefusal(protocol.ControlLink.HostIP + " is a link-local address")
	r.wantRefusal(protocol.ControlLink.GuestIP + " is a link-local address")
}

func TestTheNextNodeTakesOverANamespace(t *testing.T) {
	r := newRig(t, Config{}, Guest{Policy: allow("a.test")})
	port := serve(t, echo)
	old := r.dial("tcp", "a.test", port)
	want(t, "with the first node", echoes(old, "1\n"), true)
	value, _ := r.links.Load(r.slot)
	check(t, value.(*link).Close())
	_, err := old.Read(make([]byte, 1))
	want(t, "its connections are reset", errors.Is(err, syscall.ECONNRESET), true)
	check(t, r.Attach(r.slot, Guest{Policy: allow("a.test")}))
	want(t, "with the next", r.say("a.test", port, "hi"), "hi")
}

func TestASlotWithoutANamespaceIsLeftAlone(t *testing.T) {
	service, slot := openService(t, Config{}), &vmm.Slot{}
	check(t, errors.Join(service.Attach(slot, Guest{}), service.Update(slot, nil, api.Limits{})))
	_, attached := service.links.Load(slot)
	want(t, "it is served", attached, false)
}

func TestBadSettingsAreNamed(t *testing.T) {
	for key, config := range map[string]Config{
		"dns":    {DNS: []string{"dns.example"}},
		"source": {Source: []string{"192.0.2.200"}},
		"proxy":  {Proxy: "ftp://user:hunter2@127.0.0.1:1"},
	} {
		if _, err := Open(config); err == nil || !strings.Contains(err.Error(), "[egress] "+key) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v", key, err)
		}
	}
}
