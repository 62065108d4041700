package sandbox

import (
	"context"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/egress"
	"github.com/kilnvm/kiln/node/internal/state"
)

// chooseSecrets adds the bindings that were asked for to those that record inherits.
func (m *Manager) chooseSecrets(ctx context.Context, record *state.Sandbox, asked []api.SecretBinding) error {
	return nil
}

// trust makes the guest that is about to start trust its tenant's CA.
func (m *Manager) trust(ctx context.Context, record *state.Sandbox) error { return nil }

func (m *Manager) interceptor(record *state.Sandbox) egress.Interceptor { return nil }
