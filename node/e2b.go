package node

import (
	"context"
	"log/slog"
	"path/filepath"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/httpapi/e2b"
)

func (p *parts) newE2B(stopping context.Context, config Config, ports api.Ports, log *slog.Logger) *e2b.Server {
	return e2b.New(e2b.Config{
		Domain: ports.Domain, DefaultDisk: config.Sandbox.size().DiskBytes,
		Scratch: filepath.Join(config.DataDir, "builds"), AdmitWrite: p.gate.AdmitWrite, Stopping: stopping, Log: log,
	})
}
