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
	"github.com/kilnvm/kiln/node/internal/network/egress"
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

// An interceptor serves one guest. It looks its secrets up for every request, so
// changes reach connections that are already open.
type interceptor struct {
	service *Service
	tenant  string
	names   []string
	rules   func() []api.HeaderRule
	busy    atomic.Int32 // requests under way
	asked   atomic.Bool  // the guest has had its one read of the store
}

// Interceptor returns the interceptor of a guest with these bindings. With none, it
// still holds each request to its connection's host. It also sets headers, by what rules
// returns at each request. They must have passed CheckRules.
func (s *Service) Interceptor(tenant string, bindings []api.SecretBinding, rules func() []api.HeaderRule) egress.Interceptor {
	i := &interceptor{service: s, tenant: tenant, rules: rules}
	for _, b := range bindings {
		if !slices.Contains(i.names, b.Secret) {
			i.names = append(i.names, b.Secret)
			s.follow(tenant)
		}
	}
	return i
}

// secretsFor returns the guest's secrets that are bound to a host.
func (i *interceptor) secretsFor(host string) (bound []*entry) {
	for _, name := range i.names {
		if e := i.service.lookup(i.tenant, name); e != nil && e.goesTo(plainHost(host)) {
			bound = append(bound, e)
		}
	}
	return bound
}

func (i *interceptor) Wants(host string) bool {
	return len(i.secretsFor(host)) > 0 || headersFor(i.rules(), plainHost(host)) != nil
}

func (i *interceptor) Serve(ctx context.Context, conn net.Conn, route egress.Route) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer conn.Close()
	route.Host = plainHost(route.Host)
	certificate, err := i.service.issue(ctx, i.tenant, route.Host)
	if err != nil {
		if !errors.Is(err, errForeignKey) {
			err = i.service.hideCause(i.tenant, err)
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
			(&exchange{interceptor: i, route: route, transport: transport}).serve(w, r)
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
