package httpapi

import (
	"context"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/hostcheck"
	"github.com/kilnvm/kiln/internal/uptime"
	"github.com/kilnvm/kiln/node/internal/appliance"
)

const hostPath = "/v1/host"

type updateHost struct {
	Force bool `query:"force" doc:"Go on even if sandboxes would lose their processes."`
	Unread
}

type connectedKey struct{}

// NoteConnection is the ConnContext of a server of these routes. Without it, no
// config can be confirmed.
func NoteConnection(ctx context.Context, _ net.Conn) context.Context {
	return context.WithValue(ctx, connectedKey{}, uptime.Now())
}

func (s *Server) hostRoutes() {
	register(s, route{pattern: "GET /v1/host", id: "get-host", scope: api.ScopeOperator, summary: "Describe the appliance"},
		func(ctx context.Context, _ *nothing) (*body[api.Host], error) {
			h, err := s.Appliance.Describe(ctx)
			n := s.Describe()
			h.Hardware, h.Warnings = n.Hardware, n.Warnings
			return answer(h, err)
		})
	register(s, route{pattern: "GET /v1/host/logs", id: "read-host-logs", scope: api.ScopeOperator, summary: "Read the appliance's journal", response: linesOf[api.HostLogEntry](s)},
		func(ctx context.Context, in *api.HostLogOptions) (*huma.StreamResponse, error) {
			return stream(ctx, s, func(ctx context.Context, send func(api.HostLogEntry) bool) error {
				return appliance.Logs(ctx, *in, send)
			}), nil
		})
	register(s, route{pattern: "PUT /v1/host/config", id: "apply-host-config", scope: api.ScopeOperator, summary: "Try a config, which is taken back unless it is confirmed", status: http.StatusAccepted},
		func(ctx context.Context, in *body[api.ApplyConfigRequest]) (*body[api.HostConfig], error) {
			return answer(s.Appliance.ApplyConfig(context.WithoutCancel(ctx), in.Body))
		})
	register(s, route{pattern: "POST /v1/host/config/confirm", id: "confirm-host-config", scope: api.ScopeOperator, summary: "Keep the config that is on trial"},
		func(ctx context.Context, in *body[*api.ConfirmConfigRequest]) (*nothing, error) {
			connected, _ := ctx.Value(connectedKey{}).(time.Duration)
			return nil, s.Appliance.Setup.Confirm(ctx, orZero(in.Body).SHA256, connected)
		})
	register(s, route{
		pattern: "POST /v1/host/update", id: "update-host", scope: api.ScopeOperator, summary: "Write a signed bundle into the other boot slot, for the next boot",
		request: bytesOf("application/octet-stream"),
	}, func(ctx context.Context, in *updateHost) (*body[api.HostChange], error) {
		ctx, cancel := s.untilStopping(ctx)
		defer cancel()
		return answer(s.Appliance.Update(ctx, in.reader, in.Force))
	})
	register(s, route{pattern: "POST /v1/host/check", id: "start-host-check", scope: api.ScopeOperator, summary: "Have the appliance check itself, unless it is doing so", status: http.StatusAccepted},
		func(ctx context.Context, in *body[*api.HostCheckRequest]) (*nothing, error) {
			if err := hostcheck.Validate(orZero(in.Body)); err != nil {
				return nil, err
			}
			return nil, s.Appliance.Checker.Start(ctx, orZero(in.Body))
		})
	register(s, route{pattern: "GET /v1/host/check", id: "get-host-check", scope: api.ScopeOperator, summary: "Read the report of the appliance's last check"},
		func(ctx context.Context, _ *nothing) (*body[api.HostCheck], error) {
			return answer(s.Appliance.Checker.Report(ctx))
		})
	register(s, route{pattern: "POST /v1/host/rollback", id: "roll-back-host", scope: api.ScopeOperator, summary: "Have the next boot return to the other boot slot"},
		func(ctx context.Context, in *body[*api.ForceRequest]) (*body[api.HostChange], error) {
			return answer(s.Appliance.Rollback(ctx, orZero(in.Body).Force))
		})
	register(s, route{pattern: "POST /v1/host/reboot", id: "reboot-host", scope: api.ScopeOperator, summary: "Pause every sandbox and reboot", status: http.StatusAccepted},
		func(ctx context.Context, in *body[*api.ForceRequest]) (*body[api.Host], error) {
			before, err := s.Appliance.Describe(ctx)
			if err == nil {
				err = s.Appliance.Reboot(s.Stopping, orZero(in.Body).Force)
			}
			return answer(before, err)
		})
}

// hostPermits keeps the host's routes to an appliance, and all others from changing
// anything while its release is on trial.
func (s *Server) hostPermits(r *http.Request) error {
	hosts := r.URL.Path == hostPath || strings.HasPrefix(r.URL.Path, hostPath+"/")
	if hosts && s.Appliance == nil {
		return api.Errorf(api.CodeNotAppliance, "this node's host is not a Kiln appliance, so Kiln does not manage it; use the host's own tools, such as systemctl, journalctl and apt")
	}
	if trial := s.Appliance.Trial(); trial != nil && !hosts && r.Method != http.MethodGet && r.Method != http.MethodHead {
		return trial
	}
	return nil
}
