// Package duplex carries a TCP connection over another, so that each end sees the
// other's bytes, its half-close, and its reset.
package duplex

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"sync"
	"time"
)

// A direction's buffer grows with its traffic, so that a thousand quiet connections
// fit in a small guest. Splicing would cost four more descriptors each.
const smallestBuffer, largestBuffer = 2 << 10, 64 << 10

// lastWords is how long what an end has sent is still delivered once it takes no more.
const lastWords = 10 * time.Second

// Join copies both ways until both directions have ended, and closes a and b. If
// either breaks or ctx ends, it resets both, lest a part be taken for the whole.
func Join(ctx context.Context, a, b net.Conn) {
	ctx, broken := context.WithCancel(ctx)
	defer broken()
	reset := func() {
		Reset(a)
		Reset(b)
	}
	stop := context.AfterFunc(ctx, reset)
	var other sync.WaitGroup
	other.Go(func() { pump(a, b, broken) })
	pump(b, a, broken)
	other.Wait()
	if stop(); ctx.Err() != nil {
		reset()
	}
	_, _ = a.Close(), b.Close()
}

func pump(dst, src net.Conn, broken func()) {
	for buffer := make([]byte, smallestBuffer); ; {
		n, err := src.Read(buffer)
		if n > 0 {
			if _, err := dst.Write(buffer[:n]); err != nil {
				time.AfterFunc(lastWords, broken)
				return
			}
		}
		switch {
		case errors.Is(err, io.EOF):
			_ = CloseWrite(dst) // the other direction finds out if dst has gone
			return
		case err != nil:
			broken()
			return
		case n == len(buffer) && n < largestBuffer:
			buffer = make([]byte, 2*n)
		}
	}
}

// A wrapper is a connection over another, as a tls.Conn is.
type wrapper interface{ NetConn() net.Conn }

// CloseWrite ends one direction of conn, or both if it has no half-close.
func CloseWrite(conn net.Conn) error {
	switch c := conn.(type) {
	case interface{ CloseWrite() error }:
		return c.CloseWrite()
	case wrapper:
		return CloseWrite(c.NetConn())
	default:
		return conn.Close()
	}
}

// Reset closes conn at once, with no farewell, and drops what it has not yet sent.
func Reset(conn net.Conn) {
	switch c := conn.(type) {
	case *net.TCPConn:
		_ = c.SetLinger(0)
	case wrapper:
		Reset(c.NetConn())
	}
	_ = conn.Close()
}

// Unread returns conn with what r has read ahead from it put back.
func Unread(conn net.Conn, r *bufio.Reader) net.Conn {
	if r.Buffered() == 0 {
		return conn
	}
	ahead, _ := r.Peek(r.Buffered())
	return &prefixed{conn, io.MultiReader(bytes.NewReader(ahead), conn)}
}

type prefixed struct {
	net.Conn
	reader io.Reader
}

func (c *prefixed) Read(p []byte) (int, error) { return c.reader.Read(p) }
func (c *prefixed) NetConn() net.Conn          { return c.Conn }
func (c *prefixed) CloseWrite() error          { return CloseWrite(c.Conn) }

// Accept answers an HTTP/1.1 request to upgrade to protocol, and takes its connection.
func Accept(w http.ResponseWriter, protocol string) (net.Conn, error) {
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return nil, err
	}
	// A failure to write shows again at the first use.
	_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: "+protocol+"\r\n\r\n")
	return Unread(conn, buffered.Reader), nil
}

// OnClose returns a connection that calls end, once, when it is closed or reset.
func OnClose(conn net.Conn, end func()) net.Conn { return &ending{conn, sync.OnceFunc(end)} }

type ending struct {
	net.Conn
	end func()
}

func (c *ending) NetConn() net.Conn { return c.Conn }
func (c *ending) CloseWrite() error { return CloseWrite(c.Conn) }

func (c *ending) Close() error {
	defer c.end()
	return c.Conn.Close()
}
