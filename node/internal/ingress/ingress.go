// Package ingress serves sandboxes' ports over HTTP. It finds the sandbox that a
// request is for, keeps the node's credentials from the guest, and keeps the guest's
// answer from passing for the node's. It knows nothing of VMs.
package ingress

import (
	"context"
	"net/http"
	"time"

	"github.com/kilnvm/kiln/api"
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
	// one of tokens. It changes nothing.
	Authorize func(id string, port int, tokens []string) (tenant string, err error)
	// Open may resume the sandbox.
	Open func(ctx context.Context, tenant, id string, port int) (Port, error)
	// Stopping ends when the node begins to stop, and takes every request with it.
	Stopping context.Context
}

// Before serves the requests that are for a sandbox, and passes the rest to next.
// With no next, it refuses them.
func (s *Server) Before(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch t, ok := route(r, s.Domain); {
		case ok:
			if err := s.serve(w, r, t); err != nil {
				refuse(w, problem.From(err, api.CodeInternal))
			}
		case next != nil:
			next.ServeHTTP(w, r)
		default:
			refuse(w, api.Errorf(api.CodeNotFound, "this address serves only sandboxes' ports; use the host name that `kiln url ID PORT` prints, or the headers %s and %s",
				api.SandboxHeader, api.PortHeader))
		}
	})
}

// Elsewhere is Before for a listener that serves no ports. What was meant for a
// sandbox must not be taken for a call to the API.
func (s *Server) Elsewhere(next http.Handler) http.Handler {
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
	number, err := t.check()
	if err != nil {
		return err
	}
	if r.Method == http.MethodConnect {
		return api.Errorf(api.CodeInvalidRequest, "the node is no proxy; for raw TCP use `kiln port-forward`")
	}
	tenant, err := s.Authorize(t.id, number, tokens(r, t))
	if err != nil {
		return err
	}
	if token := queryToken(r.URL.RawQuery); token != "" && token == credential.FindString(token) && t.ownOrigin && isNavigation(r) {
		keepInCookie(w, r, token)
		return nil
	}

	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer s.whenStopping(func() {
		cancel()
		// A client that has stopped reading or sending would hold the node up.
		_ = http.NewResponseController(w).SetReadDeadline(time.Now())
		_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(time.Second))
	})()
	port, err := s.Open(ctx, tenant, t.id, number)
	if err != nil {
		return err
	}
	defer port.Close()
	forward(w, r.WithContext(port.Context()), t, number, port)
	return nil
}

// whenStopping is context.AfterFunc, but f is not running once stop has returned.
func (s *Server) whenStopping(f func()) (stop func()) {
	done := make(chan struct{})
	cancel := context.AfterFunc(s.Stopping, func() {
		defer close(done)
		f()
	})
	return func() {
		if !cancel() {
			<-done
		}
	}
}
