package sandbox

import (
	"context"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/egress"
	"github.com/kilnvm/kiln/node/internal/secret"
	"github.com/kilnvm/kiln/node/internal/state"
)

// chooseSecrets adds the bindings that were asked for to those that record inherits.
func (m *Manager) chooseSecrets(ctx context.Context, record *state.Sandbox, asked []api.SecretBinding) (err error) {
	if record.Secrets, err = m.Secrets.Bind(ctx, record.Tenant, record.Secrets, asked); err != nil {
		return err
	}
	record.Identity.Env = secret.WithPlaceholders(record.Identity.Env, record.Secrets)
	return nil
}

// trust makes the guest that is about to start trust its tenant's CA.
func (m *Manager) trust(ctx context.Context, record *state.Sandbox) (err error) {
	record.Identity.CA, err = m.Secrets.Prepare(ctx, record.Tenant, record.Secrets)
	return err
}

func (m *Manager) interceptor(record *state.Sandbox) egress.Interceptor {
	return m.Secrets.Interceptor(record.Tenant, record.Secrets)
}
