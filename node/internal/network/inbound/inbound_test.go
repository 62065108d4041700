package inbound

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kilnvm/kiln/node/internal/network/relay"
)

const idle = 5 * time.Minute

// A rig is a watched server on connections that buffer nothing. A request's query names
// its tenant, if it has one, and its path what the handler does.
type rig struct {
	*Guard
	t        *testing.T
	server   *http.Server
	accepts  chan net.Conn
	handlers atomic.Int64 // that are running
}

func (r *rig) Accept() (net.Conn, error) {
	if conn, ok := <-r.accepts; ok {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (r *rig) Addr() net.Addr { return &net.TCPAddr{} }

func (r *rig) Close() error {
	close(r.accepts)
	return nil
}

func (r *rig) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	r.handlers.Add(1)
	defer r.handlers.Add(-1)
	handle(w, request)
}

func handle(w http.ResponseWriter, r *http.Request) {
	var err error
	switch tenant := r.URL.RawQuery; tenant {
	case "":
	case "elsewhere":
		err = Pass(r.Context())
	default:
		err = Admit(r.Context(), tenant)
	}
	if err != nil {
		w.WriteHeader(http.StatusTooManyRequests)
		return
	}
	switch r.URL.Path {
	case "/hold":
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	case "/port":
		w, r, stop := relay.CutIfStalled(w, r, Stall)
		defer stop()
		_, _ = io.Copy(io.Discard, r.Body)
		_, _ = w.Write(make([]byte, 1<<20))
	case "/large":
		_, _ = w.Write(make([]byte, 1<<20))
	}
}

func withRig(t *testing.T, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{Guard: NewGuard(Limits{Requests: 40, Passed: 40, Waiting: 20}), t: t, accepts: make(chan net.Conn)}
		r.server = &http.Server{
			Handler: r, IdleTimeout: idle, Protocols: new(http.Protocols),
			ConnContext: func(ctx context.Context, _ net.Conn) context.Context { return ctx }, ConnState: func(net.Conn, http.ConnState) {},
		}
		r.server.Protocols.SetHTTP1(true)
		r.server.Protocols.SetUnencryptedHTTP2(true)
		r.Watch(r.server)
		go func() { _ = r.server.Serve(r) }()
		test(r)
		_ = r.server.Close()
		synctest.Wait()
		if r.open() != 0 || r.requests.Free()+r.passed.Free() != 80 || len(slices.Collect(r.waiting.Parties())) != 0 {
			t.Errorf("something is left: %+v", r.Guard)
		}
	})
}

func (r *rig) open() int {
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.conns)
}

type pipeFrom struct {
	net.Conn
	client string
}

func (p pipeFrom) RemoteAddr() net.Addr {
	return net.TCPAddrFromAddrPort(netip.AddrPortFrom(netip.MustParseAddr(p.client), 1))
}

// send opens a connection, and sends text on it.
func (r *rig) send(client, text string) net.Conn {
	ours, theirs := net.Pipe()
	r.accepts <- pipeFrom{theirs, client}
	if text != "" {
		_, _ = io.WriteString(ours, text)
	}
	synctest.Wait()
	return ours
}

func get(target string) string { return "GET " + target + " HTTP/1.1\r\nHost: x\r\n\r\n" }

func halfPost(target string) string {
	return "POST " + target + " HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n\r\n{"
}

// status asks on an open connection, and is 0 if that is closed.
func status(conn net.Conn, target string) int {
	_, _ = io.WriteString(conn, get(target))
	response, err := http.ReadResponse(bufio.NewReader(conn), nil) //nolint:bodyclose // the answer may never end
	if err != nil {
		return 0
	}
	return response.StatusCode
}

var stalls = map[string]struct {
	sent  string
	lasts time.Duration
}{
	"silence":                        {"", patience},
	"half a header":                  {"GET / HT", patience},
	"half a body":                    {halfPost("/"), patience},
	"a small answer unread":          {get("/"), patience},
	"a large answer unread":          {get("/large"), patience},
	"half a body after being let in": {halfPost("/?acme"), Stall},
	"the end of an answer unread":    {get("/?acme"), Stall},
}

func TestEveryStallEnds(t *testing.T) {
	for name, stall := range stalls {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(r *rig) {
				r.send("192.0.2.1", stall.sent)
				time.Sleep(stall.lasts - time.Second)
				before := r.open()
				if time.Sleep(2 * time.Second); before != 1 || r.open() != 0 {
					r.t.Errorf("around %v, %d and then %d connections are open", stall.lasts, before, r.open())
				}
			})
		})
	}
}

func TestAStallAtAPortEnds(t *testing.T) {
	for _, sent := range []string{halfPost("/port?acme"), get("/port?acme")} {
		withRig(t, func(r *rig) {
			r.send("192.0.2.1", sent)
			time.Sleep(Stall - time.Second)
			before := r.open()
			if time.Sleep(5 * time.Second); before != 1 || r.open() != 0 {
				r.t.Errorf("after %q, %d and then %d connections are open", sent, before, r.open())
			}
		})
	}
}

// overHTTP2 returns a way to ask on one connection, and read nothing of the answer.
func (r *rig) overHTTP2() (ask func(target string)) {
	transport := &http.Transport{Protocols: new(http.Protocols), DialContext: func(context.Context, string, string) (net.Conn, error) {
		return r.send("192.0.2.1", ""), nil
	}}
	transport.Protocols.SetUnencryptedHTTP2(true)
	transport.HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerStream: 1 << 10}
	return func(target string) {
		response, err := (&http.Client{Transport: transport}).Get("http://x" + target)
		if err != nil {
			r.t.Fatal(err)
		}
		r.t.Cleanup(func() { _ = response.Body.Close() })
	}
}

func TestStreamsThatAreNotLetInAreBoundedAndEnd(t *testing.T) {
	withRig(t, func(r *rig) {
		ask := r.overHTTP2()
		ask("/hold?acme")
		for range 50 {
			ask("/hold")
			ask("/large")
		}
		time.Sleep(patience / 2)
		early := r.handlers.Load()
		if time.Sleep(patience); early != 21 || r.handlers.Load() != 1 || r.open() != 1 {
			r.t.Errorf("%d and then %d handlers run, on %d connections", early, r.handlers.Load(), r.open())
		}
	})
}

func TestNoStallDelaysAStop(t *testing.T) {
	withRig(t, func(r *rig) {
		for _, stall := range stalls {
			r.send("192.0.2.1", stall.sent)
		}
		start := time.Now()
		r.Stop()
		if err := r.server.Shutdown(r.t.Context()); err != nil || time.Since(start) > 3*lastWords {
			r.t.Errorf("the stop took %v: %v", time.Since(start), err)
		}
	})
}

func TestARequestThatIsLetInMayLast(t *testing.T) {
	withRig(t, func(r *rig) {
		r.send("192.0.2.1", get("/large?acme"))
		status(r.send("192.0.2.1", ""), "/hold?elsewhere")
		time.Sleep(24 * time.Hour)
		r.Stop()
		if time.Sleep(time.Hour); r.open() != 2 {
			r.t.Errorf("%d of 2 connections are open", r.open())
		}
	})
}

func TestAFloodOfConnectionsPushesOutOnlyItsOwn(t *testing.T) {
	for name, flooder := range map[string]func(int) string{
		"one address": func(int) string { return "192.0.2.1" },
		"one /64":     func(i int) string { return fmt.Sprintf("2001:db8::%x", i) },
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(r *rig) {
				slow, kept := r.send("192.0.2.2", ""), r.send(flooder(0), "")
				status(kept, "/?acme")
				status(r.send(flooder(0), ""), "/hold?acme")
				for i := range 200 {
					r.send(flooder(i), halfPost("/"))
				}
				if r.open() != 21 || r.requests.Free() != 39 {
					r.t.Errorf("%d connections are open, with %d requests let in", r.open(), 40-r.requests.Free())
				}
				got := fmt.Sprint(status(slow, "/?acme"), status(kept, "/?acme"), status(r.send(flooder(0), ""), "/?acme"))
				if got != "200 200 200" {
					r.t.Errorf("a slow client, one that came before, and a new one got %s", got)
				}
			})
		})
	}
}

func TestRequestsAreShared(t *testing.T) {
	for _, c := range []struct{ flood, client, other string }{
		{"/hold?noisy", "192.0.2.1", "/?quiet"},
		{"/hold?elsewhere", "192.0.2.2", "/?elsewhere"},
	} {
		withRig(t, func(r *rig) {
			var got []int
			for range 50 {
				got = append(got, status(r.send("192.0.2.1", ""), c.flood))
			}
			if strings.Count(fmt.Sprint(got), "200") != 30 || got[49] != http.StatusTooManyRequests {
				r.t.Errorf("%s got %v, want three quarters of 40", c.flood, got)
			}
			if got := status(r.send(c.client, ""), c.other); got != http.StatusOK {
				r.t.Errorf("beside %s, %s got %d", c.flood, c.other, got)
			}
		})
	}
}
