package storetest

import (
	"bytes"
	"context"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/store"
)

// A Proxy stands on loopback in front of an S3 server. It starts up, and each
// switch applies to the requests that come after it.
type Proxy struct {
	// Options are the server's, with the proxy as the endpoint.
	Options store.S3Options

	next     http.Handler
	quirk    atomic.Pointer[Quirk]
	requests atomic.Int64
	witness  atomic.Pointer[func(path string, body []byte, began time.Time)]

	mu      sync.Mutex // guards the rest
	down    bool
	delay   time.Duration
	lose    int
	changed chan struct{} // closed by a switch
}

// NewProxy starts a proxy until the test ends.
func NewProxy(t testing.TB, server store.S3Options) *Proxy {
	t.Helper()
	target, err := url.Parse(server.Endpoint)
	if err != nil {
		t.Fatal(err)
	}
	// It leaves the Host header alone, which the signature covers.
	next := httputil.NewSingleHostReverseProxy(target)
	next.ErrorLog = log.New(io.Discard, "", 0)
	p := &Proxy{Options: server, next: next, changed: make(chan struct{})}
	front := httptest.NewServer(http.HandlerFunc(p.serve))
	p.Options.Endpoint = front.URL
	t.Cleanup(func() {
		p.Down()
		front.Close()
	})
	return p
}

// Up passes requests on, including any that Slow is holding.
func (p *Proxy) Up() { p.set(false, 0) }

// Down closes the connection of every request.
func (p *Proxy) Down() { p.set(true, 0) }

// Slow holds each request for delay. An hour makes a store that has stalled.
func (p *Proxy) Slow(delay time.Duration) { p.set(false, delay) }

// LoseReplies lets the next n writes take effect, but closes their connections
// instead of answering.
func (p *Proxy) LoseReplies(n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lose = n
}

// Imitate gives the server a quirk in place of any that it had. nil takes that away.
func (p *Proxy) Imitate(q Quirk) { p.quirk.Store(&q) }

// Witness has f told of each write that the server accepts, whether or not its client
// stays for the answer.
func (p *Proxy) Witness(f func(path string, body []byte, began time.Time)) { p.witness.Store(&f) }

func (p *Proxy) pass(w http.ResponseWriter, r *http.Request, body []byte) {
	if quirk := p.quirk.Load(); quirk != nil && *quirk != nil && (*quirk)(w, r) {
		return
	}
	witness := p.witness.Load()
	if witness == nil || r.Method != http.MethodPut {
		p.next.ServeHTTP(w, r)
		return
	}
	began, answer := time.Now(), httptest.NewRecorder()
	p.next.ServeHTTP(answer, r.WithContext(context.WithoutCancel(r.Context())))
	if answer.Code == http.StatusOK {
		(*witness)(r.URL.Path, body, began)
	}
	maps.Copy(w.Header(), answer.Header())
	w.WriteHeader(answer.Code)
	_, _ = answer.Body.WriteTo(w)
}

// Requests counts all requests so far.
func (p *Proxy) Requests() int64 { return p.requests.Load() }

func (p *Proxy) set(down bool, delay time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	close(p.changed)
	p.down, p.delay, p.changed = down, delay, make(chan struct{})
}

func (p *Proxy) serve(w http.ResponseWriter, r *http.Request) {
	p.requests.Add(1)
	// The server notices that a client has given up only once the body is read.
	body, err := io.ReadAll(r.Body)
	r.Body = io.NopCloser(bytes.NewReader(body))
	p.mu.Lock()
	delay, changed := p.delay, p.changed
	p.mu.Unlock()
	select {
	case <-time.After(delay):
	case <-changed:
	case <-r.Context().Done():
	}
	p.mu.Lock()
	down, lose := p.down, p.lose > 0 && r.Method == http.MethodPut
	if lose {
		p.lose--
	}
	p.mu.Unlock()
	switch {
	case down || err != nil || r.Context().Err() != nil:
	case lose:
		p.pass(httptest.NewRecorder(), r, body)
	default:
		p.pass(w, r, body)
		return
	}
	panic(http.ErrAbortHandler)
}
