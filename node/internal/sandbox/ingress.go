package sandbox

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/node/internal/network/ingress"
	"github.com/kilnvm/kiln/node/internal/state"
)

// chooseIngress puts what was asked for, if anything, in record.
func chooseIngress(record *state.Sandbox, asked *api.Ingress) error {
	if asked == nil {
		return nil
	}
	for _, port := range asked.PublicPorts {
		if port < 1 || port > 65535 {
			return api.Errorf(api.CodeInvalidRequest, "ingress.public_ports: %d is not a port; give a number from 1 to 65535", port)
		}
		if port == api.AgentPort {
			return api.Errorf(api.CodeInvalidRequest, "ingress.public_ports: %d leads to the guest agent, and is never public; serve on another", port)
		}
	}
	if !httpguts.ValidHostHeader(shownHost(asked, 1)) {
		return api.Errorf(api.CodeInvalidRequest, "ingress.host: %.80q is not a host; write one like localhost:%s", asked.Host, api.PortMark)
	}
	record.Ingress = &api.Ingress{Public: asked.Public, Host: asked.Host, PublicPorts: slices.Compact(slices.Sorted(slices.Values(asked.PublicPorts)))}
	return nil
}

// shownHost is empty if the guest is to see the client's own.
func shownHost(i *api.Ingress, port int) string {
	if i == nil {
		return ""
	}
	return strings.ReplaceAll(i.Host, api.PortMark, strconv.Itoa(port))
}

// renewIngress gives a new sandbox a token of its own.
func renewIngress(record *state.Sandbox) { record.IngressToken = ingress.NewToken() }

// agentToken needs both the guest's token and that of the ports, so neither the guest
// nor a visitor can work it out, and a rotation ends it.
func agentToken(record *state.Sandbox) string {
	return ingress.AgentToken(record.IngressToken, record.Identity.Token)
}

// Grant returns a sandbox's tokens, new ones if rotate.
func (m *Manager) Grant(ctx context.Context, tenant, id string, rotate bool) (api.IngressGrant, error) {
	var record *state.Sandbox
	if sb, err := m.local(tenant, id); err == nil && !rotate {
		record = sb.get()
	} else if _, err := m.operate(ctx, tenant, id, func(ctx context.Context, sb *sandbox) error {
		// That has brought a sandbox here from the store, so that the tokens lead to it.
		if record = sb.get(); !rotate {
			return nil
		}
		if err := m.confirm(ctx, sb); err != nil {
			return err
		}
		record = sb.get().Clone()
		renewIngress(record)
		return m.commit(sb, change{record: record, events: event(api.EventUpdated, "")})
	}); err != nil {
		return api.IngressGrant{}, err
	}
	return api.IngressGrant{Token: record.IngressToken, AgentToken: agentToken(record)}, nil
}

// Signer returns the id of the sandbox whose agent token made a signature, or "". Such
// a link names no sandbox, so each is tried.
func (m *Manager) Signer(signature ingress.Signature) string {
	m.mu.Lock()
	all := slices.Collect(maps.Values(m.sandboxes))
	m.mu.Unlock()
	for _, sb := range all {
		if record := sb.get(); opens(record, api.AgentPort, ingress.Proof{Signature: signature}) {
			return record.ID
		}
	}
	return ""
}

// Authorize returns the tenant of a sandbox whose port is public, or opened by
// proof. Anyone may ask, so it never calls the store, and it refuses a wrong token
// and a wrong id alike.
func (m *Manager) Authorize(id string, port int, proof ingress.Proof) (tenant string, err error) {
	m.mu.Lock()
	sb := m.sandboxes[id]
	m.mu.Unlock()
	if sb != nil {
		if record := sb.get(); opens(record, port, proof) {
			return record.Tenant, nil
		}
	}
	return "", errShut
}

var errShut = api.Errorf(api.CodeUnauthorized,
	"there is no such sandbox on this node, or the port is private and its token is missing or wrong; `kiln url ID PORT` prints a link with the token, which also goes in the header %s", api.TokenHeader)

func opens(record *state.Sandbox, port int, proof ingress.Proof) bool {
	switch {
	case record.State == state.Deleted:
		return false
	case port == api.AgentPort:
		token := agentToken(record)
		return proof.Shows(token) || proof.Signature.IsBy(token)
	}
	return record.Ingress.IsPublic(port) || proof.Shows(record.IngressToken)
}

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
	if m.Tenants.CheckActive(tenant) != nil {
		return nil, api.Errorf(api.CodeTenantSuspended, "the sandbox's owner is suspended; ask the node's operator")
	}
	session, err := m.Use(ctx, tenant, id)
	if err != nil {
		return nil, err
	}
	if !session.Ports.Admit() {
		session.Close()
		return nil, api.Errorf(api.CodeRateLimited, "the sandbox has as many inbound connections as it may (%d); try again, or raise its limits.connections",
			m.limitsOf(session.sandbox.get()).Connections)
	}
	p := &Port{session: session, number: number, asked: ctx}
	p.bound, p.unbind = session.vm.Slot.Process.Bind(ctx)
	return p, nil
}

// Context ends with the one that the port was opened with, with the VM, and with Close.
func (p *Port) Context() context.Context { return p.bound }

// RoundTrip implements http.RoundTripper for URLs that name the port.
func (p *Port) RoundTrip(request *http.Request) (*http.Response, error) {
	if p.number == api.AgentPort {
		return p.session.Do(request)
	}
	request.Host = cmp.Or(shownHost(p.session.sandbox.get().Ingress, p.number), request.Host)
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
