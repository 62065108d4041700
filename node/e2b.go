package node

import (
	"context"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/httpapi/e2b"
)

func (p *parts) newE2B(stopping context.Context, ports api.Ports) *e2b.Server {
	return e2b.New(e2b.Config{
		Domain: ports.Domain, DefaultDisk: p.config.Sandbox.size().DiskBytes,
		Scratch: p.path("builds"), AdmitWrite: p.gate.AdmitWrite, Stopping: stopping, Log: p.log,
	})
}
