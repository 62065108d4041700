package egress

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/kilnvm/kiln/node/internal/network/egress/policy"
	"github.com/kilnvm/kiln/node/internal/network/egress/upstream"
)

// A Fetcher makes the connections that the node itself opens on a tenant's behalf. Each
// is judged, resolved, dialled, limited, metered and logged as one of a guest's is.
type Fetcher struct {
	// Client speaks HTTP through Dial, redirects included.
	Client *http.Client

	link *link
}

// Fetcher returns one that acts as guest would, whose Interceptor and Names it ignores.
func (s *Service) Fetcher(guest Guest) (*Fetcher, error) {
	rules, err := s.ceiling.Compile(guest.Policy)
	if err != nil {
		return nil, err
	}
	f := &Fetcher{link: newLink(s, nil, nil, guest)}
	f.link.update(rules, guest.Limits)
	f.link.setProxy(guest.Proxy)
	f.Client = &http.Client{Transport: &http.Transport{
		DialContext: f.Dial, DisableCompression: true, TLSHandshakeTimeout: dialTimeout, ResponseHeaderTimeout: time.Minute,
	}}
	return f, nil
}

// Caller returns a client for calls that carry a credential, and whose answers are short. It
// trusts roots, follows no redirect, and fails the read of a long body.
func (f *Fetcher) Caller(roots *x509.CertPool) *http.Client {
	transport := f.Client.Transport.(*http.Transport)
	transport.TLSClientConfig, transport.MaxResponseHeaderBytes = &tls.Config{RootCAs: roots}, maxAnswer
	transport.MaxIdleConnsPerHost, transport.IdleConnTimeout = 16, 30*time.Second
	return &http.Client{Transport: shortAnswers{transport}, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
}

const maxAnswer = 256 << 10

type shortAnswers struct{ http.RoundTripper }

func (t shortAnswers) RoundTrip(r *http.Request) (*http.Response, error) {
	response, err := t.RoundTripper.RoundTrip(r)
	if err == nil {
		response.Body = http.MaxBytesReader(nil, response.Body, maxAnswer)
	}
	return response, err
}

// Close ends every connection.
func (f *Fetcher) Close() {
	f.link.end()
	f.Client.CloseIdleConnections()
}

// Dial connects to HOST:PORT by TCP. A refusal matches fs.ErrPermission.
func (f *Fetcher) Dial(ctx context.Context, _, address string) (net.Conn, error) {
	to, err := policy.ParseDestination(address)
	if err != nil {
		return nil, refusal(err.Error())
	}
	flow, err := f.link.openFlow()
	if err != nil {
		f.link.refused(to, err.Error())
		return nil, refusal(err.Error())
	}
	conn, err := flow.dial(ctx, to)
	if err == nil {
		context.AfterFunc(flow.life, func() {
			_ = conn.Close()
			flow.close()
		})
		return &fetchConn{conn, flow}, nil
	}
	flow.close()
	if errors.Is(err, upstream.ErrNoSuchName) {
		return nil, &net.DNSError{Name: to.Name, Err: upstream.ErrNoSuchName.Error(), IsNotFound: true}
	}
	return nil, err
}

// Admit judges and logs a visit to HOST:PORT, a server that the operator provides and
// that the caller dials itself. The ceiling is the operator's too, so only the guest's
// own rules apply.
func (f *Fetcher) Admit(address string) error {
	to, err := policy.ParseDestination(address)
	if err != nil {
		return refusal(err.Error())
	}
	if reason := f.link.policy.Load().CheckOwn(to); reason != "" {
		f.link.refused(to, reason)
		return refusal(reason)
	}
	decision := decisionOn(to)
	decision.Allowed = true
	f.link.logAlways(decision)
	return nil
}

type fetchConn struct {
	net.Conn
	flow *flow
}

func (c *fetchConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.flow.paceReceived(n) != nil {
		err = net.ErrClosed
	}
	return n, err
}

func (c *fetchConn) Write(p []byte) (int, error) {
	if err := c.flow.paceSent(len(p)); err != nil {
		return 0, fmt.Errorf("%w: %w", net.ErrClosed, err)
	}
	return c.Conn.Write(p)
}

func (c *fetchConn) Close() error {
	defer c.flow.close()
	return c.Conn.Close()
}
