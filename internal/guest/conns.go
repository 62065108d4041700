package guest

import (
	"context"
	"net"
	"net/http"
	"sync"
)

// conns is the set of open connections from the node.
type conns struct {
	mu   sync.Mutex
	open map[net.Conn]context.CancelFunc
}

type connKey struct{}

func (c *conns) add(ctx context.Context, conn net.Conn) context.Context {
	ctx, cancel := context.WithCancel(context.WithValue(ctx, connKey{}, conn))
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.open == nil {
		c.open = map[net.Conn]context.CancelFunc{}
	}
	c.open[conn] = cancel
	return ctx
}

func (c *conns) observe(conn net.Conn, state http.ConnState) {
	if state != http.StateClosed {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if cancel := c.open[conn]; cancel != nil {
		cancel()
		delete(c.open, conn)
	}
}

func (c *conns) count() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.open)
}

// resetOthers ends every connection but that of the call whose context is ctx.
// Their calls are cancelled when it returns, so a Start that was waiting for
// the thaw when the snapshot was taken does not run in each of its clones.
func (c *conns) resetOthers(ctx context.Context) {
	own := ctx.Value(connKey{})
	c.mu.Lock()
	defer c.mu.Unlock()
	for conn, cancel := range c.open {
		if conn == own {
			continue
		}
		if tcp, ok := conn.(*net.TCPConn); ok {
			_ = tcp.SetLinger(0) // nobody is left to acknowledge what is queued
		}
		conn.Close()
		cancel()
		delete(c.open, conn)
	}
}
