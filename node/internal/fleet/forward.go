package fleet

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"net/url"
	"slices"
	"time"

	"github.com/kilnvm/kiln/internal/guest/protocol/duplex"
	"github.com/kilnvm/kiln/node/internal/fleet/rpc"
	"github.com/kilnvm/kiln/node/internal/network/inbound"
	"github.com/kilnvm/kiln/node/internal/network/relay"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// A client's request crosses to another node with its method, headers and body as they
// are. Its path is replaced by that of a Forwarder, so that no client can name a route between
// nodes, and what is lost by that travels in envelopeHeader.
const (
	envelopeHeader = "Kiln-Forwarded"
	servedByHeader = "Kiln-Served-By"
)

// A Forwarder forwards the requests of one dialect to the same dialect on other nodes.
type Forwarder struct {
	fleet *Fleet
	path  string
}

// Forwarder has handler serve what other nodes' forwarders of that name forward. It gets the request
// as the client sent it, so it must check the client's key or token itself.
func (f *Fleet) Forwarder(name string, handler http.Handler) *Forwarder {
	d := &Forwarder{f, rpc.Prefix + "forward/" + name}
	f.Peers.Mux.HandleFunc(d.path, func(w http.ResponseWriter, r *http.Request) {
		envelope, err := url.ParseQuery(r.Header.Get(envelopeHeader))
		target, uriErr := url.ParseRequestURI(envelope.Get("uri"))
		if err != nil || uriErr != nil {
			http.Error(w, "the header "+envelopeHeader+" is malformed", http.StatusBadRequest)
			return
		}
		r = r.WithContext(context.WithValue(r.Context(), viaKey{}, envelope["via"]))
		if envelope.Has("key_hash") {
			r = r.WithContext(tenancy.WithKeyHash(r.Context(), envelope.Get("key_hash")))
		}
		r.Header.Del(envelopeHeader)
		r.URL, r.RequestURI, r.Host, r.RemoteAddr, r.TLS = target, envelope.Get("uri"), envelope.Get("host"), envelope.Get("client"), nil
		if envelope.Has("tls") {
			r.TLS = &tls.ConnectionState{HandshakeComplete: true}
		}
		w.Header().Set(servedByHeader, f.self)
		handler.ServeHTTP(w, r)
	})
	return d
}

type viaKey struct{}

// via lists the nodes that a request has come through.
func via(ctx context.Context) []string {
	nodes, _ := ctx.Value(viaKey{}).([]string)
	return nodes
}

// Forwarded reports whether a request has come through another node.
func Forwarded(ctx context.Context) bool { return len(via(ctx)) > 0 }

// ToNode has a named node serve a request, or calls here if that is this one. It returns
// an error only if nobody has answered.
func (fw *Forwarder) ToNode(w http.ResponseWriter, r *http.Request, node string, here func() error) error {
	node, err := fw.fleet.Resolve(node)
	if err != nil {
		return err
	}
	if node == fw.fleet.self {
		return here()
	}
	return fw.forward(w, r, node, func(string) {})
}

// errCarried ends the relaying of a connection that has switched protocols and is over.
var errCarried = errors.New("carried")

// forward tells served which node it was, if the request succeeds. It returns an error
// only if it has not answered. The body is unread after a rpc.Unreachable that was not Sent.
func (fw *Forwarder) forward(w http.ResponseWriter, r *http.Request, node string, served func(by string)) error {
	f := fw.fleet
	if err := inbound.Pass(r.Context()); err != nil {
		return err
	}
	ctx, release, err := f.whileUp(r.Context(), node)
	if err != nil {
		return err
	}
	defer release()
	defer relay.CutWhen(f.stopped, w, release)()
	var conn net.Conn
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) { conn = info.Conn }})

	err = relay.Pass(w, r.WithContext(ctx), relay.Rules{
		Transport: f.Peers,
		Rewrite:   func(pr *httputil.ProxyRequest) { fw.wrap(pr, node) },
		Inspect: func(response *http.Response) error {
			by := response.Header.Get(servedByHeader)
			if response.StatusCode < http.StatusBadRequest && by != "" {
				served(by)
			} else if response.StatusCode >= http.StatusBadRequest { // which anyone can have, and not read
				_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(inbound.Stall))
			}
			if response.Header.Del(servedByHeader); Forwarded(ctx) {
				response.Header.Set(servedByHeader, by)
			}
			for name := range response.Header {
				w.Header().Del(name) // what this node has set, the other has set too
			}
			if response.StatusCode == http.StatusSwitchingProtocols {
				return carry(ctx, w, response, conn)
			}
			return nil
		},
	})
	if errors.Is(err, errCarried) {
		return nil
	}
	return err
}

func (fw *Forwarder) wrap(pr *httputil.ProxyRequest, node string) {
	in, out := pr.In, pr.Out
	envelope := url.Values{
		"uri": {out.URL.RequestURI()}, "host": {in.Host}, "client": {in.RemoteAddr},
		"via": append(slices.Clip(via(in.Context())), fw.fleet.self),
	}
	if hash, ok := tenancy.KeyHash(in.Context()); ok {
		envelope.Set("key_hash", hash)
	}
	if in.TLS != nil {
		envelope.Set("tls", "")
	}
	out.URL, out.Host = &url.URL{Scheme: "https", Host: node, Path: fw.path}, node
	out.Header.Set(envelopeHeader, envelope.Encode())
	out.Header.Del("Expect") // this node's server has answered it
}

// carry joins the client to an upgraded connection. The standard proxy would too, but it
// passes a reset on as an orderly end.
func carry(ctx context.Context, w http.ResponseWriter, response *http.Response, conn net.Conn) error {
	client, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return err
	}
	// A failure to write shows again at the first use.
	_, _ = buffered.WriteString("HTTP/1.1 101 Switching Protocols\r\n")
	_ = response.Header.Write(buffered)
	_, _ = buffered.WriteString("\r\n")
	_ = buffered.Flush()
	duplex.Join(ctx, duplex.Unread(client, buffered.Reader), upgraded{conn, response.Body})
	return errCarried
}

// upgraded reads through the answer's body, which may hold the first bytes.
type upgraded struct {
	net.Conn
	body io.Reader
}

func (u upgraded) Read(p []byte) (int, error) { return u.body.Read(p) }
func (u upgraded) NetConn() net.Conn          { return u.Conn }
