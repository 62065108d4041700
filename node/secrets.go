package node

import (
	"log/slog"

	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/secret"
)

// SecretsConfig says where secrets may come from.
type SecretsConfig struct{}

func openSecrets(u *undo.Stack, config Config, p *parts, log *slog.Logger) (*secret.Service, error) {
	return &secret.Service{}, nil
}
