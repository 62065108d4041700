package router

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"strings"
	"time"
)

// A proxy passes requests through Kiln's tunnels. Its transports pool connections by host, so each
// sandbox's id stands in for that.
type proxy struct {
	http1, grpc *http.Transport
}

type targetKey struct{}

func newProxy() *proxy {
	transport := func() *http.Transport {
		return &http.Transport{
			DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
				t := ctx.Value(targetKey{}).(*target)
				ctx, cancel := context.WithTimeout(ctx, time.Minute)
				defer cancel()
				tunnel, err := t.kiln.Dial(ctx, t.id, t.port)
				if err != nil {
					return nil, err
				}
				return tunnel, nil
			},
			DisableCompression: true, IdleConnTimeout: 30 * time.Second, MaxIdleConnsPerHost: 16, MaxResponseHeaderBytes: 256 << 10,
		}
	}
	p := &proxy{transport(), transport()}
	p.grpc.Protocols = new(http.Protocols)
	p.grpc.Protocols.SetUnencryptedHTTP2(true)
	return p
}

func (p *proxy) serve(w http.ResponseWriter, r *http.Request, t *target) {
	transport := p.http1
	if r.ProtoMajor == 2 && strings.HasPrefix(r.Header.Get("Content-Type"), "application/grpc") {
		transport = p.grpc
	}
	_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/2 always is
	(&httputil.ReverseProxy{
		Transport: transport, FlushInterval: -1,
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host, r.Out.Host = "http", fmt.Sprint(t.id, ":", t.port), fmt.Sprint("localhost:", t.port)
			r.Out.Header.Del("Authorization")
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) { fail(w, err) },
	}).ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), targetKey{}, t)))
}
