package node

import (
	"log/slog"

	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/egress"
)

// EgressConfig bounds what sandboxes may reach.
type EgressConfig struct {
	DNS  []string `toml:"dns"`
	Open []string `toml:"open"`
}

func openEgress(u *undo.Stack, config Config, p *parts, log *slog.Logger) (*egress.Service, error) {
	return &egress.Service{}, nil
}
