package egress

import (
	"context"
	"fmt"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
)

type greeter struct{}

func (greeter) Wants(host string, _ uint16) bool { return host == "wanted.test" }

func (greeter) Serve(_ context.Context, conn net.Conn, _ Route) {
	_, _ = io.Copy(io.Discard, conn)
	fmt.Fprint(conn, "intercepted")
}

// The node dials before a slow guest has spoken, and may then find that it must answer
// in the server's stead. OpenSSL, for one, replies to the hang-up with an alert.
func TestAServerThatWasAskedNothingIsNotHeard(t *testing.T) {
	r := newRig(t, Config{}, Guest{Policy: allow("wanted.test", "a.test"), Interceptor: greeter{}})
	var dialled atomic.Int32
	port := serve(t, func(conn net.Conn) {
		dialled.Add(1)
		_, _ = io.Copy(io.Discard, conn)
		fmt.Fprint(conn, "farewell")
	})
	for _, c := range []struct{ name, host, opening, want string }{
		{"interception", "wanted.test", helloFor("wanted.test"), "intercepted"},
		{"a refused hello", "a.test", helloFor("b.test"), "\x15\x03\x03\x00\x02\x02\x31"},
		{"a refused request", "a.test", "GET / HTTP/1.1\r\nHost: b.test\r\n\r\n", "HTTP/1.1 403"},
	} {
		// The farewell races with the node's answer, so each case has many tries.
		conns := make([]*net.TCPConn, 100)
		for i := range conns {
			conns[i] = r.dial("tcp", c.host, port).(*net.TCPConn)
		}
		eventually(t, "the node to dial", func() bool { return dialled.CompareAndSwap(int32(len(conns)), 0) })
		for _, conn := range conns {
			fmt.Fprint(conn, c.opening)
			check(t, conn.CloseWrite())
		}
		for _, conn := range conns {
			if got, err := io.ReadAll(conn); !strings.HasPrefix(string(got), c.want) {
				t.Errorf("%s: the guest got %q, %v; want %q", c.name, got, err, c.want)
				break
			}
		}
	}
}
