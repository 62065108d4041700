package api

import (
	"cmp"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strconv"
)

// Ingress returns a sandbox's token and the address of its ports.
func (c *Client) Ingress(ctx context.Context, id string, r IngressRequest) (*IngressGrant, error) {
	return call[IngressGrant](ctx, c, request{method: http.MethodPost, path: sandboxPath(id, "ingress"), value: r})
}

// A Tunnel is a TCP connection to a port in a sandbox. Its addresses are those of
// the connection to the node.
type Tunnel struct {
	net.Conn
	body io.Reader // may hold the first bytes
}

// Read implements net.Conn.
func (t *Tunnel) Read(p []byte) (int, error) { return t.body.Read(p) }

// NetConn returns the connection to the node, which must not be read.
func (t *Tunnel) NetConn() net.Conn { return t.Conn }

// CloseWrite tells the port that no more is coming. Reading goes on.
func (t *Tunnel) CloseWrite() error {
	if half, ok := t.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return http.ErrNotSupported
}

// Dial connects to a TCP port in a sandbox, even one bound to its loopback. ctx
// bounds only the connecting.
func (c *Client) Dial(ctx context.Context, id string, port int) (*Tunnel, error) {
	tunnel := &Tunnel{}
	trace := &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) { tunnel.Conn = info.Conn }}
	req, err := c.newRequest(httptrace.WithClientTrace(ctx, trace), request{
		method: http.MethodPost, path: sandboxPath(id, "tunnel"), query: url.Values{"port": {strconv.Itoa(port)}},
	})
	if err != nil {
		return nil, err
	}
	req.Header.Set("Connection", "Upgrade")
	req.Header.Set("Upgrade", TunnelProtocol)
	resp, err := c.upgrader().RoundTrip(req)
	if err != nil {
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		return nil, &linkError{node: c.base, connected: tunnel.Conn != nil, cause: err}
	}
	if resp.StatusCode != http.StatusSwitchingProtocols || resp.Header.Get("Upgrade") != TunnelProtocol || tunnel.Conn == nil {
		defer resp.Body.Close()
		return nil, c.refusal(resp)
	}
	tunnel.body = resp.Body
	return tunnel, nil
}

// upgrader is the client's transport for one request, less HTTP/2, which has no Upgrade.
func (c *Client) upgrader() http.RoundTripper {
	usual := cmp.Or(c.http.Transport, http.DefaultTransport)
	transport, ok := usual.(*http.Transport)
	if !ok {
		return usual
	}
	transport = transport.Clone()
	transport.DisableKeepAlives, transport.TLSNextProto, transport.Protocols = true, nil, new(http.Protocols)
	transport.Protocols.SetHTTP1(true)
	if transport.TLSClientConfig != nil {
		transport.TLSClientConfig.NextProtos = nil
	}
	return transport
}
