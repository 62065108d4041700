package egress

import (
	"bufio"
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/httpwire"
)

func TestGuardedHTTPGoesOutAsItWasSent(t *testing.T) {
	r := newRig(t, Config{}, Guest{Policy: allow("a.test")})
	server, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer server.Close()
	httpwire.Check(t, httpwire.Proxy{
		Dial:   func() (net.Conn, error) { return r.open("tcp", r.at("a.test", server.Addr().(*net.TCPAddr).Port)) },
		Server: server, Header: http.Header{"Host": {"a.test"}},
	}, 200)
}

// ownProxy is a SOCKS5 server that says what it was asked for, and then echoes.
func ownProxy(t *testing.T, sealed bool) api.Proxy {
	lender := httptest.NewTLSServer(nil) // of a certificate
	lender.Close()
	p := api.Proxy{Username: "user", Password: "word"}
	if sealed {
		p.TLS, p.ServerName, p.CA = true, "example.com", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: lender.Certificate().Raw}))
	}
	p.Address = fmt.Sprint("proxy.test:", serve(t, func(conn net.Conn) {
		if sealed {
			conn = tls.Server(conn, &tls.Config{Certificates: lender.TLS.Certificates})
			defer conn.Close()
		}
		in := bufio.NewReader(conn)
		read := func(n int) []byte {
			b := make([]byte, n)
			_, _ = io.ReadFull(in, b)
			return b
		}
		read(int(read(2)[1]))
		if fmt.Fprint(conn, "\x05\x02"); string(read(11)) != "\x01\x04user\x04word" {
			return
		}
		fmt.Fprint(conn, "\x01\x00")
		var host any
		if read(4)[3] == 3 {
			host = string(read(int(read(1)[0])))
		} else {
			host = net.IP(read(4))
		}
		port := read(2)
		fmt.Fprintf(conn, "\x05\x00\x00\x01\x00\x00\x00\x00\x00\x00%s:%d\n", host, int(port[0])<<8|int(port[1]))
		_, _ = io.Copy(conn, in)
	}))
	return p
}

func TestASandboxsOwnProxyCarriesWhatThePolicyAdmits(t *testing.T) {
	for _, sealed := range []bool{false, true} {
		p := ownProxy(t, sealed)
		r := newRig(t, Config{}, Guest{Policy: allow("a.test", "203.0.113.7"), Proxy: &p})
		check(t, r.CheckProxy(t.Context(), "", p))
		long := strings.Repeat("x", 100_000)
		want(t, "a name", r.say("a.test", 22, "hi"), "a.test:22\nhi")
		want(t, "an address", r.say("203.0.113.7", 22, long) == "203.0.113.7:22\n"+long, true)
		want(t, "what the policy refuses", r.say("203.0.113.8", 22, "hi"), "")

		// Nothing goes round a proxy that fails, and a connection ends with its proxy.
		direct, open := serve(t, echo), r.dial("tcp", "a.test", 22)
		_, err := bufio.NewReader(open).ReadString('\n')
		check(t, err)
		wrong := p
		wrong.Password = "oops"
		r.SetProxy(r.slot, &wrong)
		if _, err := open.Read(make([]byte, 1)); err == nil {
			t.Error("a connection has outlived its proxy")
		}
		want(t, "with a wrong password", r.say("a.test", direct, "hi"), "")
		r.SetProxy(r.slot, nil)
		want(t, "with no proxy", r.say("a.test", direct, "hi"), "hi")
	}
}

func TestAProxyIsHeldToTheCeiling(t *testing.T) {
	p := ownProxy(t, false)
	r := newRig(t, Config{}, Guest{Proxy: &p})
	r.records.Store("proxy.test", "10.0.0.1")
	want(t, "after its name has moved", r.say("203.0.113.7", 22, "hi"), "")
	for words, p := range map[string]api.Proxy{
		"private": p, "is a private": {Address: "10.1.2.3:1080"}, "HOST:PORT": {Address: "proxy.test"},
		"needs a user": {Address: "a.test:1", Password: "p"}, "PEM": {Address: "a.test:1", TLS: true, CA: "x"}, "with TLS": {Address: "a.test:1", CA: "x"},
	} {
		if err := r.CheckProxy(t.Context(), "", p); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("%+v: %v, want %q", p, err, words)
		}
	}
}
