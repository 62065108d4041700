package sandbox

import (
	"context"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/network/egress"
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

// chooseHeaderRules puts the rules that were asked for, if any, in record.
func (m *Manager) chooseHeaderRules(ctx context.Context, record *state.Sandbox, asked []api.HeaderRule) (err error) {
	switch {
	case asked == nil:
	case len(asked) > 0 && !m.hasEgress():
		err = api.Errorf(api.CodeInvalidRequest, "header_rules: %s; leave them out", noEgress)
	default:
		record.HeaderRules, err = m.Secrets.CheckRules(ctx, record.Tenant, asked)
	}
	return err
}

func (m *Manager) interceptor(record *state.Sandbox) egress.Interceptor {
	tenant, id, first := record.Tenant, record.ID, record.HeaderRules
	return m.Secrets.InterceptorWithRules(tenant, record.Secrets, func() []api.HeaderRule {
		if sb, err := m.local(tenant, id); err == nil {
			return sb.get().HeaderRules
		}
		return first // it is still starting
	})
}
