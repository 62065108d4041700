package registry

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"syscall"
	"time"
)

var (
	errRefused = errors.New("refused")
	errStalled = errors.New("the server stopped answering")
)

// guard is the transport for one endpoint. A registry chooses where redirects
// and token requests go, so guard limits where they may, and it gives up on a
// server that falls silent.
type guard struct {
	endpoint
	own, foreign *http.Transport
	patience     time.Duration
}

func newGuard(e endpoint, config *tls.Config, patience time.Duration) *guard {
	own := config.Clone()
	own.InsecureSkipVerify = e.skipVerify
	return &guard{e, e.newTransport(own, true), e.newTransport(config, isLoopback(e.host)), patience}
}

type directKey struct{}

func (e endpoint) newTransport(config *tls.Config, loopback bool) *http.Transport {
	// Checking at the dial sees the address that a name really has.
	dialer := &net.Dialer{ControlContext: func(ctx context.Context, _, address string, _ syscall.RawConn) error {
		if ctx.Value(directKey{}) == nil {
			return nil // the operator's proxy
		}
		addr, err := netip.ParseAddrPort(address)
		if err != nil {
			return err
		}
		return checkAddress(addr.Addr(), loopback)
	}, Timeout: 30 * time.Second}
	return &http.Transport{
		Proxy: http.ProxyFromEnvironment, DialContext: dialer.DialContext, TLSClientConfig: config,
		TLSHandshakeTimeout: 30 * time.Second, DisableCompression: true, MaxIdleConnsPerHost: parallel,
	}
}

// divert leaves every connection, and the choice of a proxy, to dial.
func (g *guard) divert(dial DialFunc) {
	for _, t := range []*http.Transport{g.own, g.foreign} {
		t.Proxy, t.DialContext = func(*http.Request) (*url.URL, error) { return nil, nil }, dial.markingDenials
	}
}

// A DialFunc opens a connection, or refuses to with an error that matches fs.ErrPermission.
type DialFunc func(ctx context.Context, network, address string) (net.Conn, error)

func (dial DialFunc) markingDenials(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := dial(ctx, network, address)
	if errors.Is(err, fs.ErrPermission) {
		err = denial{err}
	}
	return conn, err
}

// A denial is a refusal by Dial or Admit.
type denial struct{ error }

func (denial) Is(target error) bool { return target == errRefused }

// Clouds serve a machine's credentials at link-local addresses, and at these.
var metadata = map[netip.Addr]bool{
	netip.MustParseAddr("fd00:ec2::254"):   true,
	netip.MustParseAddr("100.100.100.200"): true,
}

func checkAddress(addr netip.Addr, loopback bool) error {
	addr = addr.Unmap().WithZone("")
	if addr.IsLinkLocalUnicast() || metadata[addr] {
		return fmt.Errorf("%w: %s is a link-local or metadata address", errRefused, addr)
	}
	if !loopback && (addr.IsLoopback() || addr.IsUnspecified()) {
		return fmt.Errorf("%w: a remote registry may not send us to this machine", errRefused)
	}
	return nil
}

func (g *guard) close() {
	g.own.CloseIdleConnections()
	g.foreign.CloseIdleConnections()
}

func (g *guard) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Scheme != "https" && !g.plainHTTP {
		return nil, fmt.Errorf("%w: plain HTTP is only for a registry configured as insecure", errRefused)
	}
	via := g.foreign
	if req.URL.Host == g.host {
		via = g.own
	}
	ctx, cancel := context.WithCancelCause(req.Context())
	if proxy, _ := via.Proxy(req); proxy == nil {
		ctx = context.WithValue(ctx, directKey{}, true)
	}
	timer := time.AfterFunc(g.patience, func() { cancel(errStalled) })
	req = req.WithContext(ctx)
	if req.Body != nil && req.Body != http.NoBody {
		req.Body = &sentBody{req.Body, timer, g.patience}
	}
	resp, err := via.RoundTrip(req)
	timer.Stop()
	if err != nil {
		cancel(nil)
		return nil, err
	}
	resp.Body = &watchedBody{resp.Body, timer, g.patience, cancel}
	return resp, nil
}

// sentBody counts a server's taking more of a request as an answer.
type sentBody struct {
	io.ReadCloser
	timer    *time.Timer
	patience time.Duration
}

func (b *sentBody) Read(p []byte) (int, error) {
	b.timer.Reset(b.patience)
	return b.ReadCloser.Read(p)
}

// watchedBody cancels its request when one read waits too long.
type watchedBody struct {
	io.ReadCloser
	timer    *time.Timer
	patience time.Duration
	cancel   context.CancelCauseFunc
}

func (b *watchedBody) Read(p []byte) (int, error) {
	b.timer.Reset(b.patience)
	defer b.timer.Stop()
	return b.ReadCloser.Read(p)
}

func (b *watchedBody) Close() error {
	defer b.cancel(nil)
	return b.ReadCloser.Close()
}
