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
	// Waiting bounds the connections that have neither.
	Waiting int64
}

// A Guard is safe for concurrent use.
type Guard struct {
	requests *fair.Budget // by tenant
	passed   *fair.Budget // by client

	mu      sync.Mutex
	conns   map[net.Conn]*conn
	waiting *fair.Ring[*conn]
	stopped bool
}

// NewGuard returns one that watches no server yet.
func NewGuard(limits Limits) *Guard {
	return &Guard{
		requests: fair.NewBudget(limits.Requests), passed: fair.NewBudget(limits.Passed),
		conns: map[net.Conn]*conn{}, waiting: fair.NewRing[*conn](limits.Waiting),
	}
}

// A conn's fields are guarded by Guard.mu.
type conn struct {
	guard *Guard
	// cut closes it, and ends its requests' contexts.
	cut func()
	// party is the tenant that it last served, or else its client.
	party    string
	admitted int // requests under way
	place    *fair.Item[*conn]
	deadline *time.Timer
	gone     bool // it is closed, or a handler has taken it over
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
		req := &request{conn: r.Context().Value(connKey{}).(*conn), from: r.RemoteAddr}
		defer req.end()
		handler.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), requestKey{}, req)))
	})
}

func (g *Guard) accept(ctx context.Context, socket net.Conn) context.Context {
	raw := socket
	if secure, ok := socket.(*tls.Conn); ok {
		raw = secure.NetConn() // TLS would wait to say goodbye
	}
	ctx, cancel := context.WithCancel(ctx)
	c := &conn{guard: g, party: ClientOf(socket.RemoteAddr().String()), cut: func() {
		cancel()
		_ = raw.Close()
	}}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.conns[socket], c.deadline = c, time.AfterFunc(patience, c.cut)
	c.wait(patience)
	return context.WithValue(ctx, connKey{}, c)
}

func (g *Guard) follow(socket net.Conn, state http.ConnState, idle time.Duration) {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch c := g.conns[socket]; {
	case c == nil:
	case state == http.StateActive:
		c.wait(patience)
	case state == http.StateIdle:
		c.wait(idle + patience) // the server's own close is more polite
	case state == http.StateClosed || state == http.StateHijacked:
		c.stopWaiting()
		c.gone = true
		delete(g.conns, socket)
	}
}

// wait makes a connection its party's newest waiting one, unless it is in use.
func (c *conn) wait(limit time.Duration) {
	if c.admitted > 0 || c.gone {
		return
	}
	g := c.guard
	if g.stopped {
		limit = lastWords
	}
	c.deadline.Reset(limit)
	g.waiting.Remove(c.place)
	var dropped []*conn
	c.place, dropped = g.waiting.Add(c.party, c, 1)
	for _, other := range dropped {
		other.gone = true
		other.deadline.Reset(0)
	}
}

func (c *conn) stopWaiting() {
	if !c.gone { // else it may be about to be cut
		c.deadline.Stop()
		c.guard.waiting.Remove(c.place)
	}
}

// Stop soon closes the connections that wait, now or later, so that they hold up no shutdown.
func (g *Guard) Stop() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.stopped = true
	for _, c := range g.conns {
		c.wait(lastWords)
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
