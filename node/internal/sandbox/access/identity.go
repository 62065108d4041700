package access

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/node/internal/identity"
	"github.com/kilnvm/kiln/node/internal/network/egress"
	"github.com/kilnvm/kiln/node/internal/secret"
	"github.com/kilnvm/kiln/node/internal/state"
)

// usesIdentity reports whether settings need an issuer.
func usesIdentity(a api.Access) bool {
	return len(a.Tokens) > 0 || a.AWS != nil && a.AWS.Role != "" || a.Google != nil && a.Google.Provider != "" || a.Vault != nil && a.Vault.Address != ""
}

// usesLogins also takes in those with a stored key for AWS.
func usesLogins(a api.Access) bool { return usesIdentity(a) || a.AWS != nil && a.AWS.Secret != "" }

func (c *Control) chooseCredentials(ctx context.Context, record *state.Sandbox, asked api.Access) error {
	if !c.HasEgress && (len(asked.HeaderRules) > 0 || usesLogins(asked)) {
		return api.Errorf(api.CodeInvalidRequest, "header rules, tokens and logins: %s; leave them out", noEgress)
	}
	if usesIdentity(asked) {
		if err := c.Issuer.Check(); err != nil {
			return err
		}
	}
	return c.Secrets.CheckAccess(ctx, record.Tenant, &record.Access, asked)
}

// workloadOf is for the run that g.Record begins.
func (c *Control) workloadOf(g Guest) *identity.Workload {
	id, tenant, template, build, started := g.Record.ID, g.Record.Tenant, g.Record.Template, g.Record.BuildID, g.Record.StartedAt()
	return &identity.Workload{
		Issuer: c.Issuer,
		Claims: func() identity.Claims {
			claims := identity.Claims{
				Tenant: tenant, TenantID: c.Tenants.Record(tenant).ID(), Sandbox: id, Execution: state.ExecutionOf(id, started),
				Template: template, Build: build, Labels: map[string]string{},
			}
			now := g.Current()
			for _, key := range now.TokenLabels {
				if value, has := now.Labels[key]; has {
					claims.Labels[key] = value
				}
			}
			return claims
		},
		Connect: func() (*http.Client, func(), error) {
			way, err := c.Egress.Fetcher(egress.Guest{Tenant: tenant, ID: id, Proxy: g.Current().Proxy, Fence: g.Fence})
			if err != nil {
				return nil, nil, err
			}
			return way.Caller(c.Secrets.Roots()), way.Close, nil
		},
	}
}

// WriteGoogleLogin gives a guest the one placeholder that no variable can hold.
func WriteGoogleLogin(ctx context.Context, vm *microvm.VM) error {
	response, err := vm.Request(ctx, http.MethodPost, protocol.FilesRoute, url.Values{"path": {secret.GoogleFile}, "username": {"0"}}, strings.NewReader(secret.GoogleCredentials))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode/100 != 2 {
		return fmt.Errorf("the guest answered %d", response.StatusCode)
	}
	return nil
}
