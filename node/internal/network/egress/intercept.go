package egress

import (
	"bytes"
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"

	"github.com/kilnvm/kiln/node/internal/network/egress/inspect"
	"github.com/kilnvm/kiln/node/internal/network/egress/policy"
)

// intercepted returns the name for which the node is to end a stream's TLS, if any.
func (s *stream) intercepted() (policy.Destination, bool) {
	rules := s.policy.Load()
	if s.opening.Kind != inspect.TLS || s.guest.Interceptor == nil || rules.Check(s.to).Refusal != "" {
		return s.to, false
	}
	to, ok := s.requestedDestination()
	if s.opening.Name == "" {
		to, ok = s.to, s.to.Name != ""
	}
	// A hello for another name than the one that was looked up is checkOpening's to refuse.
	ok = ok && (s.to.Name == to.Name || !rules.Check(s.to).ByName)
	return to, ok && (rules.Strict || s.guest.Interceptor.Wants(to.Name, to.Port))
}

func (s *stream) intercept(to policy.Destination) error {
	s.hangUp()
	s.mu.Lock()
	s.admitted, s.guarded = nil, true // the interceptor checks each request
	s.mu.Unlock()
	if err := s.admit(to); err != nil {
		s.refused(to, err.Error())
		return err
	}
	var dialled atomic.Int32
	s.guest.Interceptor.Serve(s.life, &pacedConn{s.conn, s.flow, io.MultiReader(bytes.NewReader(s.opening.Head), s.conn)}, Route{
		Host: to.Name, Port: to.Port,
		Dial: func(ctx context.Context) (net.Conn, error) { return s.dialRoute(ctx, to, &dialled) },
		Deny: func(reason string) { s.refused(to, reason) },
	})
	return nil
}

// dialRoute counts each connection beyond the first against the sandbox's limit, since
// one HTTP/2 connection of the guest's can call for many. All end with the stream.
func (s *stream) dialRoute(ctx context.Context, to policy.Destination, dialled *atomic.Int32) (net.Conn, error) {
	if err := s.newFlows.Wait(ctx); err != nil {
		return nil, err
	}
	release := func() { dialled.Add(-1) }
	if dialled.Add(1) > 1 {
		release()
		extra, err := s.openFlow()
		if err != nil {
			s.refused(to, err.Error())
			return nil, err
		}
		release = extra.close
	}
	conn, err := s.dial(ctx, to)
	if err != nil {
		release()
		return nil, err
	}
	r := &routeConn{Conn: conn, link: s.link, release: sync.OnceFunc(release)}
	r.stop = context.AfterFunc(s.life, func() { _ = r.closeUpstream() })
	return r, nil
}

type routeConn struct {
	net.Conn
	link    *link
	release func()
	stop    func() bool
}

// Write asks the fence again, since the interceptor may have held a request for long.
func (c *routeConn) Write(p []byte) (int, error) {
	if err := c.link.fenced(); err != nil {
		return 0, err
	}
	return c.Conn.Write(p)
}

func (c *routeConn) Close() error {
	c.stop()
	return c.closeUpstream()
}

func (c *routeConn) closeUpstream() error {
	defer c.release()
	return c.link.hangUpOn(c.Conn)
}

// A pacedConn is the guest's side of an intercepted stream.
type pacedConn struct {
	net.Conn
	flow *flow
	from io.Reader
}

func (c *pacedConn) Read(p []byte) (int, error) {
	n, err := c.from.Read(p)
	if paceErr := c.flow.paceSent(n); paceErr != nil {
		return 0, paceErr
	}
	return n, err
}

func (c *pacedConn) Write(p []byte) (int, error) {
	if err := c.flow.paceReceived(len(p)); err != nil {
		return 0, err
	}
	return c.Conn.Write(p)
}
