package guest

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/duplex"
)

// tunnel returns the node's end and the workload's of a connection through the
// agent. early is sent along with the request.
func (l *local) tunnel(t *testing.T, address, early string) (node, workload net.Conn) {
	t.Helper()
	listener, err := net.Listen("tcp", net.JoinHostPort(address, "0"))
	if err != nil && address == "::1" {
		t.Skip("this machine has no IPv6 loopback")
	}
	must(t, err)
	defer listener.Close()
	node, err = net.Dial("tcp", strings.TrimPrefix(l.url, "http://"))
	must(t, err)
	fmt.Fprintf(node, "GET %s?port=%d HTTP/1.1\r\nHost: guest\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n%s",
		protocol.DialRoute, listener.Addr().(*net.TCPAddr).Port, protocol.DialProtocol, early)
	response, err := http.ReadResponse(bufio.NewReader(node), nil)
	must(t, err)
	defer response.Body.Close()
	if response.StatusCode != http.StatusSwitchingProtocols {
		t.Fatal(response.Status)
	}
	workload, err = listener.Accept()
	must(t, err)
	t.Cleanup(func() { _, _ = node.Close(), workload.Close() })
	return node, workload
}

func TestDialCarriesEachHalfClose(t *testing.T) {
	long := strings.Repeat("0123456789", 50_000)
	for _, address := range []string{"127.0.0.1", "::1"} {
		t.Run(address, func(t *testing.T) {
			node, workload := newLocal(t).tunnel(t, address, "early")
			for _, step := range []struct {
				from, to net.Conn
				want     string
			}{{node, workload, "early" + long}, {workload, node, long}} {
				go func() {
					_, _ = io.WriteString(step.from, long)
					_ = duplex.CloseWrite(step.from)
				}()
				got, err := io.ReadAll(step.to)
				must(t, err)
				equal(t, "what came", string(got), step.want)
			}
		})
	}
}

func TestABrokenConnectionIsNotTakenForAFinishedOne(t *testing.T) {
	l := newLocal(t)
	wantReset := func(what string, conn net.Conn) {
		t.Helper()
		if _, err := io.ReadAll(conn); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("%s: got %v, want a reset", what, err)
		}
	}
	node, workload := l.tunnel(t, "127.0.0.1", "")
	duplex.Reset(workload)
	wantReset("after the workload's reset", node)

	node, workload = l.tunnel(t, "127.0.0.1", "")
	duplex.Reset(node)
	wantReset("after the node's reset", workload)

	_, workload = l.tunnel(t, "127.0.0.1", "")
	l.conns.resetOthers(t.Context())
	wantReset("after a restore", workload)
}

func TestDialRefusals(t *testing.T) {
	l := newLocal(t)
	upgrade := []string{"Connection", "Upgrade", "Upgrade", protocol.DialProtocol}
	l.expect(t, http.StatusBadGateway, "refused", http.MethodGet, protocol.DialRoute+"?port=1", "", upgrade...)
	for _, port := range []string{"", "0", "65536", "host:80"} {
		l.expect(t, http.StatusBadRequest, "1 to 65535", http.MethodGet, protocol.DialRoute+"?port="+port, "", upgrade...)
	}
	l.expect(t, http.StatusBadRequest, "upgrade", http.MethodGet, protocol.DialRoute+"?port=1", "")
	l.token.Store(new("secret"))
	l.expect(t, http.StatusUnauthorized, protocol.TokenHeader, http.MethodGet, protocol.DialRoute+"?port=1", "", upgrade...)
}
