package secret

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/kilnvm/kiln/node/internal/network/egress"
	"github.com/kilnvm/kiln/test/httpwire"
)

func TestInterceptedHTTPGoesOutAsItWasSent(t *testing.T) {
	lender := httptest.NewTLSServer(nil) // of a certificate
	lender.Close()
	server := must(tls.Listen("tcp", "127.0.0.1:0", &tls.Config{Certificates: lender.TLS.Certificates}))(t)
	defer server.Close()
	roots := x509.NewCertPool()
	roots.AddCert(lender.Certificate())
	interceptor := newService(t, Config{Roots: roots}).Interceptor(Guest{Tenant: tenant})
	route := egress.Route{Host: host, Port: 443, Deny: func(reason string) { t.Error(reason) }, Dial: func(context.Context) (net.Conn, error) {
		return net.Dial("tcp", server.Addr().String())
	}}
	front := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	defer front.Close()
	go func() {
		for conn, err := front.Accept(); err == nil; conn, err = front.Accept() {
			go interceptor.Serve(t.Context(), conn, route)
		}
	}()
	httpwire.Check(t, httpwire.Proxy{
		Dial: func() (net.Conn, error) {
			return tls.Dial("tcp", front.Addr().String(), &tls.Config{InsecureSkipVerify: true})
		},
		Server: server, Header: http.Header{"Host": {host}},
	}, 200)
}
