package egress

import (
	"context"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/kilnvm/kiln/internal/network"
)

// A gate is a fence that a test shuts.
type gate struct {
	closeUpstream atomic.Bool
	refused       atomic.Int64
}

func (g *gate) fence() error {
	if !g.closeUpstream.Load() {
		return nil
	}
	g.refused.Add(1)
	return errors.New("fenced")
}

// lateWriter is an interceptor that dials at once, and writes when it is told to.
type lateWriter struct{ write chan error }

func (lateWriter) Wants(host string, _ uint16) bool { return host == "wanted.test" }

func (w lateWriter) Serve(ctx context.Context, _ net.Conn, route Route) {
	server, err := route.Dial(ctx)
	if w.write <- err; err == nil {
		defer server.Close()
		<-w.write
		_, err = io.WriteString(server, "leak")
		w.write <- err
	}
}

func TestNothingPassesAShutFence(t *testing.T) {
	var g gate
	interceptor := lateWriter{make(chan error)}
	r := newRig(t, Config{}, Guest{Policy: allow("*.test"), Fence: g.fence, Interceptor: interceptor})
	servers := make(chan net.Conn, 8)
	port := serve(t, func(conn net.Conn) {
		_ = conn.SetDeadline(time.Now().Add(patience))
		servers <- conn
		<-t.Context().Done()
	})
	address := r.at("a.test", port)
	// connect returns both ends of a connection that has carried its opening.
	connect := func(opening string) (guest, server net.Conn) {
		g.closeUpstream.Store(false)
		guest = r.dial("tcp", "a.test", port)
		_, _ = io.WriteString(guest, opening)
		server = <-servers
		_, err := io.ReadFull(server, make([]byte, len(opening)))
		check(t, err)
		return guest, server
	}
	wantReset := func(what string, conn net.Conn) {
		t.Helper()
		if got, err := io.ReadAll(conn); len(got) > 0 || !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("%s: got %q, %v; want a reset", what, got, err)
		}
	}

	const request = "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n"
	for _, opening := range []string{"\x00spliced", request} {
		guest, server := connect(opening)
		g.closeUpstream.Store(true)
		_, _ = io.WriteString(guest, request)
		wantReset("outwards after "+opening, server)

		guest, server = connect(opening)
		g.closeUpstream.Store(true)
		_, _ = io.WriteString(server, "leak")
		wantReset("inwards after "+opening, guest)
	}

	guest, server := connect("\x00idle")
	g.closeUpstream.Store(true)
	r.Cut(r.slot)
	wantReset("the server of a cut connection", server)
	wantReset("the guest of a cut connection", guest)

	if conn, err := r.open("tcp", address); err == nil {
		_, _ = io.ReadAll(conn)
	}
	want(t, "new connections", len(servers), 0)

	for _, kind := range []string{"udp", "tcp"} {
		g.closeUpstream.Store(false)
		conn, err := r.open(kind, network.Resolver.String())
		check(t, err)
		ask := func(name string) int {
			reply, _, err := (&dns.Client{Timeout: patience}).ExchangeWithConn(new(dns.Msg).SetQuestion(name, dns.TypeA), &dns.Conn{Conn: conn})
			check(t, err)
			return reply.Rcode
		}
		want(t, "a query before", ask("a.test."), dns.RcodeSuccess)
		g.closeUpstream.Store(true)
		want(t, "a query over "+kind, ask("leak.test."), dns.RcodeServerFailure)
	}
	_, asked := r.asked.Load("leak.test")
	want(t, "a query went upstream", asked, false)

	g.closeUpstream.Store(false)
	_, _ = io.WriteString(r.dial("tcp", "wanted.test", port), helloFor("wanted.test"))
	check(t, <-interceptor.write)
	g.closeUpstream.Store(true)
	interceptor.write <- nil
	want(t, "an interceptor's write failed", <-interceptor.write != nil, true)
}

func TestDatagramsAreDroppedAtAShutFence(t *testing.T) {
	var g gate
	r := newRig(t, Config{}, Guest{Policy: allow("udp://a.test"), Fence: g.fence})
	server, err := net.ListenPacket("udp", "127.0.0.1:0")
	check(t, err)
	defer server.Close()
	check(t, server.SetDeadline(time.Now().Add(patience)))
	guest, buffer := r.dial("udp", "a.test", server.LocalAddr().(*net.UDPAddr).Port), make([]byte, 64)
	var relay net.Addr
	exchange := func(word string) {
		_, _ = io.WriteString(guest, word)
		var n int
		n, relay, err = server.ReadFrom(buffer)
		check(t, err)
		want(t, "what the server got next", string(buffer[:n]), word)
		_, _ = server.WriteTo([]byte(word), relay)
		n, err = guest.Read(buffer)
		check(t, err)
		want(t, "what the guest got next", string(buffer[:n]), word)
	}
	exchange("before")
	g.closeUpstream.Store(true)
	_, _ = io.WriteString(guest, "leak")
	_, _ = server.WriteTo([]byte("leak"), relay)
	eventually(t, "both to be dropped", func() bool { return g.refused.Load() == 2 })
	g.closeUpstream.Store(false)
	exchange("after")
}
