// Package ingress serves sandboxes' ports over HTTP. It finds the sandbox that a
// request is for, keeps the node's credentials from the guest, and keeps the guest's
// answer from passing for the node's. It knows nothing of VMs.
package ingress

import (
	"context"
	"net/http"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/credential"
	"github.com/kilnvm/kiln/node/internal/network/inbound"
	"github.com/kilnvm/kiln/node/internal/network/relay"
	"github.com/kilnvm/kiln/node/internal/problem"
)

// A Port is one request's use of a port in a running guest.
type Port interface {
	http.RoundTripper
	// Context ends with the one that the port was opened with, and with the VM.
	Context() context.Context
	// Explain turns the failure of a round trip into the API's terms.
	Explain(error) error
	Close()
}

// Server routes requests to ports.
type Server struct {
	// Domain is what follows PORT-ID in a Host, in lower case. Empty accepts any.
	Domain string
	// Authorize returns the tenant of a sandbox whose port is public or opened by
	// proof. It changes nothing.
	Authorize func(id string, port int, proof Proof) (tenant string, err error)
	// FindSigner returns the id of the sandbox that a signed link is for, or "". Anyone can
	// cause a search, so clients take turns.
	FindSigner func(ctx context.Context, client string, s Signature) string
	// Open may resume the sandbox.
	Open func(ctx context.Context, tenant, id string, port int) (Port, error)
	// Audit hears once of each call to api.AgentPort and api.InterpreterPort that this node
	// answers. looks marks one that is only a poll.
	Audit func(ctx context.Context, entry api.AuditEntry, looks bool)
	// Stopping ends when the node begins to stop, and takes every request with it.
	Stopping context.Context
	// Route, in a fleet, passes a request to the sandbox's node. If that is this one it
	// calls here, with the sandbox's tenant if the request is let in and else with "".
	Route func(w http.ResponseWriter, r *http.Request, to Request, here func(tenant string) error) error
}

// A Request is what a client has asked for, and shown.
type Request struct {
	ID    string
	Port  int
	Proof Proof
	// Tenant is Authorize's answer, and empty if that refused.
	Tenant string
}

// Before serves the requests that are for a sandbox, and passes the rest to next.
// With no next, it refuses them.
func (s *Server) Before(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch t, ok := route(r, s.Domain); {
		case ok:
			t.call, r = s.beginCall(w, r, t)
			if t.port != agentPort || r.URL.Query().Has("signature") { // whatever may be open to strangers
				var stop func()
				w, r, stop = relay.CutIfStalled(w, r, inbound.Stall)
				defer stop()
			}
			if err := s.serve(w, r, t); err != nil {
				t.refuse(w, problem.From(err, api.CodeInternal))
			}
		case next != nil:
			next.ServeHTTP(w, r)
		default:
			refuse(w, api.Errorf(api.CodeNotFound, "this address serves only sandboxes' ports; use the host name that `kiln url ID PORT` prints, or the headers %s and %s",
				api.SandboxHeader, api.PortHeader))
		}
	})
}

// RefusePorts is Before for a listener that serves no ports. What was meant for a
// sandbox must not be taken for a call to the API.
func (s *Server) RefusePorts(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, ok := route(r, s.Domain); ok {
			refuse(w, api.Errorf(api.CodeNotFound, "this address serves no sandbox's ports; `kiln url ID PORT` prints the one that does"))
			return
		}
		next.ServeHTTP(w, r)
	})
}

// serve returns an error only if it has not answered.
func (s *Server) serve(w http.ResponseWriter, r *http.Request, t target) error {
	shown := Proof{Tokens: tokens(r, t)}
	if t.port == agentPort {
		if err := s.admitToAgent(r, &t, &shown); err != nil {
			return err
		}
	}
	number, err := t.check()
	if err != nil {
		return err
	}
	if r.Method == http.MethodConnect {
		return api.Errorf(api.CodeInvalidRequest, "the node is no proxy; for raw TCP use `kiln port-forward`")
	}
	tenant, refusal := s.Authorize(t.id, number, shown)
	here := func(tenant string) error {
		if tenant == "" {
			return refusal
		}
		if err := inbound.Admit(r.Context(), tenant); err != nil {
			return err
		}
		t.call.admitted(tenant, t.id, shown)
		return s.open(w, r, t, tenant, number)
	}
	if s.Route == nil {
		return here(tenant)
	}
	return s.Route(w, r, Request{ID: t.id, Port: number, Proof: shown, Tenant: tenant}, here)
}

func (s *Server) open(w http.ResponseWriter, r *http.Request, t target, tenant string, number int) error {
	if token := queryToken(r.URL.RawQuery); token != "" && token == credential.Any.FindString(token) && t.ownOrigin && isNavigation(r) {
		keepInCookie(w, r, token)
		return nil
	}

	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer relay.CutWhen(s.Stopping, w, cancel)()
	port, err := s.Open(ctx, tenant, t.id, number)
	if err != nil {
		return err
	}
	defer port.Close()
	forward(w, r.WithContext(port.Context()), t, number, port)
	return nil
}
