// Package inbound shares a node's connections among its clients.
//
// A request that has been let in counts against its tenant's share, and may last as long
// as it likes. A connection with no such request is waiting: it has a deadline, and it
// gives way to newer ones. So a client with no key can hold nothing that another needs.
package inbound

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"github.com/kilnvm/kiln/internal/fair"
)

const (
	// Stall is how long a client that has been let in, though perhaps with no key, may leave
	// the node waiting to read or write.
	Stall = 10 * time.Minute
	// patience is how long a request has to be let in, or else to be sent and answered in full.
	patience = time.Minute
	// lastWords is how long a waiting connection has once the node stops.
	lastWords = time.Second
)

// Limits are for all of a node's servers together.
type Limits struct {
	// Requests bounds those that have been let in, and Passed those that another node is to let in.
	Requests, Passed int64
	// Waiting bounds the connections that have neither, and the streams of HTTP/2 that are not yet let in.
	Waiting int64
}

// A Guard is safe for concurrent use.
type Guard struct {
	requests *fair.Budget // by tenant
	passed   *fair.Budget // by client

	mu      sync.Mutex
	conns   map[net.Conn]*conn
	waiting *fair.Ring[*waiter]
	stopped bool
}

// NewGuard returns one that watches no server yet.
func NewGuard(limits Limits) *Guard {
	return &Guard{
		requests: fair.NewBudget(limits.Requests), passed: fair.NewBudget(limits.Passed),
		conns: map[net.Conn]*conn{}, waiting: fair.NewRing[*waiter](limits.Waiting),
	}
}

// A conn's fields are guarded by Guard.mu.
type conn struct {
	*waiter
	// party is the tenant that it last served, or else its client.
	party    string
	admitted int // requests under way
}

type connKey struct{}

// Watch adds to a server's handler and hooks, which must all be set, as must its IdleTimeout.
func (g *Guard) Watch(server *http.Server) {
	handler, connContext, connState := server.Handler, server.ConnContext, server.ConnState
	server.HTTP2 = &http.HTTP2Config{WriteByteTimeout: Stall}
	server.ConnContext = func(ctx context.Context, socket net.Conn) context.Context {
		return g.accept(connContext(ctx, socket), socket)
	}
	server.ConnState = func(socket net.Conn, state http.ConnState) {
		connState(socket, state)
		g.follow(socket, state, server.IdleTimeout)
	}
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		g.serve(w, r, handler)
	})
}

func (g *Guard) accept(ctx context.Context, socket net.Conn) context.Context {
	raw := socket
	if secure, ok := socket.(*tls.Conn); ok {
		raw = secure.NetConn() // TLS would wait to say goodbye
	}
	ctx, cancel := context.WithCancel(ctx)
	c := &conn{party: ClientOf(socket.RemoteAddr().String()), waiter: &waiter{guard: g, cut: func() {
		cancel()
		_ = raw.Close()
	}}}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.conns[socket] = c
	c.waitIfUnused(patience)
	return context.WithValue(ctx, connKey{}, c)
}

func (g *Guard) follow(socket net.Conn, state http.ConnState, idle time.Duration) {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch c := g.conns[socket]; {
	case c == nil:
	case state == http.StateActive:
		c.waitIfUnused(patience)
	case state == http.StateIdle:
		c.waitIfUnused(idle + patience) // the server's own close is more polite
	case state == http.StateClosed || state == http.StateHijacked:
		c.stopWaiting()
		c.gone = true
		delete(g.conns, socket)
	}
}

func (c *conn) waitIfUnused(limit time.Duration) {
	if c.admitted == 0 {
		c.wait(c.party, limit)
	}
}

// Stop soon closes the connections that wait, now or later, so that they hold up no shutdown.
func (g *Guard) Stop() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.stopped = true
	for _, c := range g.conns {
		c.waitIfUnused(lastWords)
	}
}

// ClientOf names the party of a remote address. An IPv6 host has a whole /64 to choose from.
func ClientOf(remote string) string {
	from, _ := netip.ParseAddrPort(remote)
	addr := from.Addr().Unmap()
	if addr.Is6() {
		return netip.PrefixFrom(addr, 64).Masked().String()
	}
	return addr.String()
}
