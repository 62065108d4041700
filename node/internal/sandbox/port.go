package sandbox

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/http"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/node/internal/sandbox/access"
)

// A Port is one request's or connection's use of a TCP port in a guest. While it is
// open, the sandbox is not idle.
type Port struct {
	session *Session
	number  int
	// asked is the caller's context, and bound is that until the VM ends.
	asked, bound context.Context
	unbind       context.CancelFunc
}

// OpenPort resumes the sandbox first if it was made to be. It does not connect yet.
func (m *Manager) OpenPort(ctx context.Context, tenant, id string, number int) (*Port, error) {
	// A request to a port comes with no key that would have been refused.
	if m.steps.room.tenants.CheckActive(tenant) != nil {
		return nil, api.Errorf(api.CodeTenantSuspended, "the sandbox's owner is suspended; ask the node's operator")
	}
	session, err := m.Use(ctx, tenant, id)
	if err != nil {
		return nil, err
	}
	if !session.Ports.Admit() {
		session.Close()
		return nil, api.Errorf(api.CodeRateLimited, "the sandbox has as many inbound connections as it may (%d); try again, or raise its limits.connections",
			m.steps.launcher.Access.LimitsOf(session.sandbox.get()).Connections)
	}
	p := &Port{session: session, number: number, asked: ctx}
	p.bound, p.unbind = session.vm.Bind(ctx)
	return p, nil
}

// Context ends with the one that the port was opened with, with the VM, and with Close.
func (p *Port) Context() context.Context { return p.bound }

// RoundTrip implements http.RoundTripper for URLs that name the port.
func (p *Port) RoundTrip(request *http.Request) (*http.Response, error) {
	if p.number == api.AgentPort {
		return p.session.Do(request)
	}
	settings := p.session.sandbox.get().Ingress
	request.Host = cmp.Or(access.HostHeader(settings, p.number), request.Host)
	if settings != nil && slices.Contains(settings.HTTPSPorts, p.number) {
		request.URL.Scheme = "https"
	}
	return p.session.Ports.RoundTrip(request)
}

// Dial connects to the port.
func (p *Port) Dial() (net.Conn, error) { return p.session.Ports.Dial(p.bound, p.number) }

// Explain turns a failure of RoundTrip or Dial into the API's terms.
func (p *Port) Explain(err error) error {
	switch {
	case errors.Is(err, microvm.ErrPortClosed):
		return api.Errorf(api.CodePortClosed, "the sandbox is running, but nothing in it listens on port %d; start the server, or wait until it is ready", p.number)
	case errors.Is(err, errNoLease):
		return errNoLease
	case p.asked.Err() != nil:
		return p.asked.Err()
	}
	if ended := p.session.Ended(p.asked); ended != nil {
		return ended
	}
	return api.Errorf(api.CodeGuestError, "port %d of the sandbox did not answer properly: %.300v", p.number, err)
}

// Close ends the use.
func (p *Port) Close() {
	p.unbind()
	p.session.Ports.Leave()
	p.session.Close()
}
