package ingress

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/kilnvm/kiln/test/httpwire"
)

func TestHTTPComesInAsItWasSent(t *testing.T) {
	guest, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer guest.Close()
	transport := &http.Transport{DisableCompression: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("tcp", guest.Addr().String())
	}}
	defer transport.CloseIdleConnections()
	node := httptest.NewServer((&Server{
		Stopping:  t.Context(),
		Authorize: func(string, int, Proof) (string, error) { return "tenant", nil },
		Open: func(ctx context.Context, _, _ string, _ int) (Port, error) {
			return testPort{transport, ctx, func() {}}, nil
		},
	}).Before(nil))
	defer node.Close()
	httpwire.Check(t, httpwire.Proxy{
		Dial: func() (net.Conn, error) { return net.Dial("tcp", node.Listener.Addr().String()) }, Server: guest,
		Header:  http.Header{"Host": {"80-" + id + ".sbx.test"}},
		RuledIn: []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"},
	}, 500)
}
