package upstream

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/miekg/dns"

	"github.com/kilnvm/kiln/internal/fair"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func serve(t *testing.T, handle func(net.Conn)) netip.AddrPort {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				handle(conn)
			}()
		}
	}()
	return listener.Addr().(*net.TCPAddr).AddrPort()
}

func drain(conn net.Conn) { _, _ = io.Copy(io.Discard, conn) }

// newDialer's host has 40 source ports, which it does not use again early.
func newDialer(t *testing.T, proxy string) *Dialer {
	d, err := NewDialer([]string{"127.0.0.1"}, proxy)
	check(t, err)
	d.ports.count, d.ports.reuse = 40, 0
	return d
}

// dials counts the connections that a tenant can open, up to 100, if it does use to each.
func dials(t *testing.T, d *Dialer, tenant, network string, to netip.AddrPort, use func(net.Conn)) (n int) {
	for ; n < 100; n++ {
		conn, err := d.Dial(t.Context(), tenant, network, to)
		if errors.Is(err, ErrNoPort) {
			break
		}
		check(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		use(conn)
	}
	return n
}

func keep(net.Conn) {}

func TestAPortCountsForAsLongAsTheKernelKeepsIt(t *testing.T) {
	patient, hasty := serve(t, drain), serve(t, keep)
	halfClose := func(conn net.Conn) {
		_ = conn.(*TCPConn).CloseWrite()
		drain(conn)
		_ = conn.Close()
	}
	for name, c := range map[string]struct {
		to   netip.AddrPort
		use  func(net.Conn)
		want int
	}{
		"kept open":           {patient, keep, 30},
		"closed first":        {patient, func(conn net.Conn) { _ = conn.Close() }, 30},
		"half closed first":   {patient, halfClose, 30},
		"closed by the other": {hasty, func(conn net.Conn) { drain(conn); halfClose(conn) }, 100},
	} {
		d := newDialer(t, "")
		if got := dials(t, d, "noisy", "tcp", c.to, c.use); got != c.want {
			t.Errorf("%s: a tenant opened %d connections, want %d", name, got, c.want)
		}
		if other, elsewhere := dials(t, d, "quiet", "tcp", c.to, keep), dials(t, d, "noisy", "tcp", serve(t, drain), keep); other < 7 || elsewhere != 30 {
			t.Errorf("%s: another tenant opened %d, and the same one %d to another destination", name, other, elsewhere)
		}
	}
}

func TestPortsComeBack(t *testing.T) {
	d := newDialer(t, "")
	d.ports.reuse = 2
	dials(t, d, "acme", "tcp", serve(t, drain), func(conn net.Conn) { _, _ = conn.Close(), conn.Close() })
	for deadline := time.Now().Add(30 * time.Second); ; time.Sleep(50 * time.Millisecond) {
		d.ports.mu.Lock()
		left := len(d.ports.budgets)
		d.ports.mu.Unlock()
		if left == 0 {
			return
		} else if time.Now().After(deadline) {
			t.Fatal("the destination is still counted")
		}
	}
}

func TestAProxyIsOneDestinationAndSoIsAllUDP(t *testing.T) {
	proxy := serve(t, func(conn net.Conn) {
		_, _ = http.ReadRequest(bufio.NewReader(conn))
		fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n\r\n")
		drain(conn)
	})
	for network, d := range map[string]*Dialer{"tcp": newDialer(t, "http://"+proxy.String()), "udp": newDialer(t, "")} {
		first, second := serve(t, drain), serve(t, drain)
		got := []int{dials(t, d, "noisy", network, first, keep), dials(t, d, "noisy", network, second, keep), dials(t, d, "quiet", network, second, keep)}
		if got[0] == 0 || got[1] != 0 || got[2] == 0 {
			t.Errorf("%s: a tenant opened %d, then %d elsewhere, and another %d", network, got[0], got[1], got[2])
		}
	}
}

func answerOf(t *testing.T, records ...string) *dns.Msg {
	reply := new(dns.Msg)
	for _, text := range records {
		record, err := dns.NewRR(text)
		check(t, err)
		if strings.Contains(text, "SOA") {
			reply.Ns = append(reply.Ns, record)
		} else {
			reply.Answer = append(reply.Answer, record)
		}
	}
	return reply
}

func TestTheCacheHonoursTTLs(t *testing.T) {
	for _, c := range []struct {
		seconds int
		records []string
	}{
		{30, []string{"a. 30 A 192.0.2.1"}},
		{0, []string{"a. 0 A 192.0.2.1"}},
		{60, []string{"a. 86400 A 192.0.2.1"}},
		{5, []string{"a. 5 CNAME b.", "b. 30 A 192.0.2.1"}},
		{10, []string{". 50 SOA n. m. 1 1 1 1 10"}},
		{7, []string{". 7 SOA n. m. 1 1 1 1 10"}},
		{0, []string{"a. 30 CNAME b."}},
		{0, nil},
	} {
		synctest.Test(t, func(t *testing.T) {
			cache, q, sent := newCache(cacheSize), question{name: "a", kind: dns.TypeA}, answerOf(t, c.records...)
			cache.put(q, sent)
			age := 0
			for reply := cache.get(q); reply != nil; reply = cache.get(q) {
				for i, record := range reply.Answer {
					if got, want := record.Header().Ttl, sent.Answer[i].Header().Ttl-uint32(age); got != want {
						t.Errorf("%v has a TTL of %d after %d s", c.records, got, age)
					}
				}
				time.Sleep(time.Second)
				age++
			}
			if age != c.seconds {
				t.Errorf("%v is kept for %d s, want %d", c.records, age, c.seconds)
			}
		})
	}
}

func TestATenantsNamesPushOutOnlyItsOwn(t *testing.T) {
	cache, quiet, reply := newCache(20*entryCost), question{tenant: "quiet", name: "a", kind: dns.TypeA}, answerOf(t, "a. 60 A 192.0.2.1")
	cache.put(quiet, reply)
	for i := range 1000 {
		cache.put(question{tenant: "noisy", name: fmt.Sprint(i / 2), kind: dns.TypeA}, reply)
	}
	if cache.get(quiet) == nil || len(cache.entries) > 20 {
		t.Errorf("the other tenant has %v, among %d entries", cache.get(quiet), len(cache.entries))
	}
}

// newResolver's server answers names that start with "slow" only once the test has ended.
func newResolver(t *testing.T) (r *Resolver, asked *atomic.Int64) {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	asked, ended, records := new(atomic.Int64), t.Context().Done(), answerOf(t, "a. 60 A 192.0.2.1").Answer
	server := &dns.Server{PacketConn: conn, Handler: dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		asked.Add(1)
		reply := new(dns.Msg).SetReply(query)
		if strings.HasPrefix(query.Question[0].Name, "slow") {
			<-ended
		} else if query.Question[0].Qtype == dns.TypeA {
			reply.Answer = []dns.RR{dns.Copy(records[0])}
		}
		_ = w.WriteMsg(reply)
	})}
	go func() { _ = server.ActivateAndServe() }()
	r, err = NewResolver([]string{conn.LocalAddr().String()})
	check(t, err)
	return r, asked
}

func TestEachTenantAsksUpstreamOnce(t *testing.T) {
	r, asked := newResolver(t)
	for _, tenant := range []string{"one", "two"} {
		for range 5 {
			reply, err := r.Ask(t.Context(), tenant, "a", dns.TypeA)
			check(t, err)
			addrs, err := r.Lookup(t.Context(), tenant, "a")
			if err != nil || fmt.Sprint(addrs) != "[192.0.2.1]" || reply.Answer[0].Header().Name != "a." {
				t.Fatalf("got %v and %v: %v", reply, addrs, err)
			}
			reply.Answer[0].Header().Name = "changed."
		}
		if n := asked.Swap(0); n != 2 {
			t.Errorf("for the tenant %s, the server was asked %d times, want once for each family", tenant, n)
		}
	}
}

func TestQueriesUnderWayAreShared(t *testing.T) {
	r, _ := newResolver(t)
	r.queries = fair.NewBudget(8)
	var flood sync.WaitGroup
	defer flood.Wait()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	failures := make(chan error, 20)
	for i := range cap(failures) {
		flood.Go(func() {
			_, err := r.Ask(ctx, "noisy", fmt.Sprint("slow", i), dns.TypeA)
			failures <- err
		})
	}
	for range cap(failures) - 6 {
		if err := <-failures; !errors.Is(err, errBusy) {
			t.Fatalf("a query past the tenant's share ended with %v", err)
		}
	}
	_, err := r.Ask(t.Context(), "quiet", "a", dns.TypeA)
	check(t, err)
}
