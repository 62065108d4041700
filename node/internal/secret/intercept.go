package secret

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/identity"
	"github.com/kilnvm/kiln/node/internal/network/egress"
	"github.com/kilnvm/kiln/node/internal/secret/seal"
)

// What a guest may cost the node. Each request under way holds buffers.
const (
	maxRequests    = 256 // at once, on all of its connections
	maxStreams     = 32  // at once on one, and so connections to the server
	maxHeaderBytes = 256 << 10
	headerTimeout  = time.Minute
	idleTimeout    = 5 * time.Minute
)

// silent takes net/http's complaints, which can quote what a server sent.
var silent = log.New(io.Discard, "", 0)

// censorStandardLog deals with the one complaint that cannot be sent elsewhere: a
// transport prints, to the standard logger, what a server sends past a reply's end.
var censorStandardLog = sync.OnceFunc(func() { log.SetOutput(logFilter{log.Writer()}) })

type logFilter struct{ io.Writer }

func (c logFilter) Write(line []byte) (int, error) {
	const complaint = "Unsolicited response received on idle HTTP channel"
	if before, _, found := strings.Cut(string(line), complaint); found {
		_, err := io.WriteString(c.Writer, before+complaint+"\n")
		return len(line), err
	}
	return c.Writer.Write(line)
}

// A Guest is a sandbox, or a template being baked.
type Guest struct {
	Tenant   string
	Bindings []api.SecretBinding
	// Access returns its present settings, which must have passed CheckAccess. Nil means none.
	Access func() api.Access
	// Workload is needed for any of those that use the sandbox's identity.
	Workload *identity.Workload
}

// An interceptor serves one guest. It looks its secrets and settings up for every request, so
// changes reach connections that are already open.
type interceptor struct {
	Guest
	service *Service
	names   []string
	busy    atomic.Int32 // requests under way
	asked   atomic.Bool  // the guest has had its one read of the store
}

// Interceptor returns a guest's. With no credentials, it still holds each request to its
// connection's host.
func (s *Service) Interceptor(g Guest) egress.Interceptor {
	if g.Access == nil {
		g.Access = func() api.Access { return api.Access{} }
	}
	i := &interceptor{Guest: g, service: s}
	for _, b := range g.Bindings {
		if !slices.Contains(i.names, b.Secret) {
			i.names = append(i.names, b.Secret)
			s.follow(g.Tenant)
		}
	}
	return i
}

// secretsFor returns the guest's secrets that are bound to a host.
func (i *interceptor) secretsFor(host string) (bound []*entry) {
	for _, name := range i.names {
		if e := i.service.lookup(i.Tenant, name); e != nil && e.goesTo(plainHost(host)) {
			bound = append(bound, e)
		}
	}
	return bound
}

func (i *interceptor) Wants(host string, port uint16) bool {
	a, host := i.Access(), plainHost(host)
	return len(i.secretsFor(host)) > 0 || headersFor(a.HeaderRules, host) != nil ||
		signsFor(a.AWS, host, port) || isGoogles(a.Google, host) || isVaults(a.Vault, host, port)
}

func (i *interceptor) Serve(ctx context.Context, conn net.Conn, route egress.Route) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer conn.Close()
	route.Host = plainHost(route.Host)
	certificate, err := i.service.issue(ctx, i.Tenant, route.Host)
	if err != nil {
		if !errors.Is(err, seal.ErrForeignKey) {
			err = i.service.hideCause(i.Tenant, err)
		}
		route.Deny("the tenant's certificate authority is unavailable: " + err.Error())
		return
	}
	// The transport is this connection's alone, and whatever a request says, it can
	// reach only the route's host and accepts only that host's certificate.
	transport := &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) {
			server, err := route.Dial(ctx)
			if err != nil {
				return nil, err
			}
			stop := context.AfterFunc(ctx, func() { server.Close() })
			return &watchedConn{server, func() { stop() }}, nil
		},
		TLSClientConfig:   &tls.Config{ServerName: route.Host, RootCAs: i.service.config.Roots},
		ForceAttemptHTTP2: true, DisableCompression: true,
		MaxConnsPerHost: maxStreams, MaxIdleConnsPerHost: maxStreams, MaxResponseHeaderBytes: maxHeaderBytes,
		TLSHandshakeTimeout: headerTimeout, IdleConnTimeout: idleTimeout, ExpectContinueTimeout: time.Second,
		HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: 1 << 20},
	}
	defer transport.CloseIdleConnections()
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			(&exchange{interceptor: i, access: i.Access(), route: route, transport: transport}).serve(w, r)
		}),
		TLSConfig:   &tls.Config{Certificates: []tls.Certificate{*certificate}, SessionTicketsDisabled: true},
		BaseContext: func(net.Listener) context.Context { return ctx },
		HTTP2:       &http.HTTP2Config{MaxConcurrentStreams: maxStreams, MaxReadFrameSize: 64 << 10},
		ErrorLog:    silent, DisableGeneralOptionsHandler: true,
		MaxHeaderBytes: maxHeaderBytes, ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout,
	}
	_ = server.ServeTLS(&loneListener{conn: &watchedConn{conn, cancel}, done: ctx.Done()}, "", "") // it ends only with ctx
}

// A watchedConn tells when it is closed.
type watchedConn struct {
	net.Conn
	closed func()
}

func (c *watchedConn) Close() error {
	defer c.closed()
	return c.Conn.Close()
}

// A loneListener yields one connection, and then waits until done.
type loneListener struct {
	conn     net.Conn
	accepted bool
	done     <-chan struct{}
}

func (l *loneListener) Accept() (net.Conn, error) {
	if !l.accepted {
		l.accepted = true
		return l.conn, nil
	}
	<-l.done
	return nil, net.ErrClosed
}

func (l *loneListener) Close() error   { return nil }
func (l *loneListener) Addr() net.Addr { return l.conn.LocalAddr() }
