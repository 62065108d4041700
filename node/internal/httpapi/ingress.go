package httpapi

import (
	"context"
	"net/http"
	"strings"

	"github.com/danielgtaylor/huma/v2"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol/duplex"
	"github.com/kilnvm/kiln/node/internal/network/ingress"
)

// Both routes are POSTs because either gives the run of a sandbox's ports, which a
// key that may only read must not have.
func (s *Server) ingressRoutes() {
	register(s, route{pattern: "POST " + sandboxPath + "/ingress", id: "grant-ingress", scope: api.ScopeTenant, summary: "Get the token and the address of a sandbox's ports"},
		func(ctx context.Context, in *toSandbox[api.IngressRequest]) (*body[api.IngressGrant], error) {
			grant, err := s.Sandboxes.Grant(ctx, tenant(ctx), in.ID, orZero(in.Body).Rotate)
			grant.URL = s.PortURL(in.ID)
			return answer(grant, err)
		})
	register(s, route{pattern: "POST " + sandboxPath + "/tunnel", id: "open-tunnel", scope: api.ScopeTenant, wakes: true, summary: "Connect to a TCP port", status: http.StatusSwitchingProtocols}, s.tunnel)
}

type openTunnel struct {
	InSandbox
	Port    string `query:"port" doc:"Required; from 1 to 65535."`
	Upgrade string `header:"Upgrade" doc:"Required: kiln-tcp. After the answer, the connection carries the port's bytes unframed, with half-close."`
}

func (s *Server) tunnel(ctx context.Context, in *openTunnel) (*huma.StreamResponse, error) {
	number, err := ingress.ParsePort(in.Port)
	if !strings.EqualFold(in.Upgrade, api.TunnelProtocol) {
		err = api.Errorf(api.CodeInvalidRequest, "a tunnel needs HTTP/1.1 with `Connection: Upgrade` and `Upgrade: %s`; a proxy on the way must pass them on", api.TunnelProtocol)
	}
	if err != nil {
		if _, absent := s.Directory.Get(ctx, tenant(ctx), in.ID); absent != nil {
			return nil, absent
		}
		return nil, err
	}
	return raw(func(w http.ResponseWriter) {
		if err := s.joinTunnel(ctx, w, in.ID, number); err != nil {
			followMove(ctx, err)
			writeProblem(w, s.problem(ctx, err))
		}
	}), nil
}

// joinTunnel returns an error only if it has not answered.
func (s *Server) joinTunnel(ctx context.Context, w http.ResponseWriter, id string, number int) error {
	ctx, cancel := s.untilStopping(ctx)
	defer cancel()
	port, err := s.Sandboxes.OpenPort(ctx, tenant(ctx), id, number)
	if err != nil {
		return err
	}
	defer port.Close()
	guest, err := port.Dial()
	if err != nil {
		return port.Explain(err)
	}
	defer guest.Close()
	client, err := duplex.Accept(w, api.TunnelProtocol)
	if err != nil {
		return err
	}
	duplex.Join(port.Context(), client, guest)
	return nil
}
