package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/tenancy/signon"
)

// SignOnConfig is an OpenID provider whose tokens can be traded for keys that expire.
type SignOnConfig struct {
	Issuer           string       `toml:"issuer"`             // Its URL, exactly as its tokens have it.
	ClientID         string       `toml:"client_id"`          // Kiln's client there, for people.
	ClientSecretFile string       `toml:"client_secret_file"` // That client's secret, if it has one.
	CLIClientID      string       `toml:"cli_client_id"`      // A client with no secret and the device flow, for `kiln login`. Empty means client_id.
	Scopes           []string     `toml:"scopes"`             // What to ask for beside openid. Empty means profile and email.
	Audience         string       `toml:"audience"`           // What the tokens of CI jobs and service accounts must have.
	KeysFile         string       `toml:"keys_file"`          // The provider's public keys, if the node cannot fetch them. Read for each token.
	CAFile           string       `toml:"ca_file"`            // PEM roots for the provider, beside the system's.
	GroupsClaim      string       `toml:"groups_claim"`       // Empty means groups.
	KeyLifetime      Duration     `toml:"key_lifetime"`       // Zero means 12 h for a person, and 1 h for a program.
	Roles            []RoleConfig `toml:"roles"`              // The first that matches wins.
}

// RoleConfig is what a token gets that has the group and all the claims.
type RoleConfig struct {
	Group  string            `toml:"group"`  // One of those in the claim of groups.
	Claims map[string]string `toml:"claims"` // Values by claim. One that ends in * matches any rest.
	Tenant string            `toml:"tenant"` // Not for an operator.
	Scope  string            `toml:"scope"`  // read-only, tenant or operator. Empty means tenant.
}

func (c RoleConfig) role() signon.Role {
	r := signon.Role{Group: c.Group, Claims: c.Claims, Tenant: c.Tenant, Scope: cmp.Or(api.Scope(c.Scope), api.ScopeTenant)}
	if r.Scope == api.ScopeOperator {
		r.Tenant = cmp.Or(r.Tenant, api.DefaultTenant)
	}
	return r
}

func (c SignOnConfig) check() error {
	for i, role := range c.Roles {
		if err := role.role().Check(); err != nil {
			return fmt.Errorf("role %d: %w", i+1, err)
		}
	}
	switch lifetime := c.KeyLifetime.Duration; {
	case !isIssuer(c.Issuer):
		return errors.New("set issuer to the provider's HTTPS URL")
	case c.ClientID == "" && (c.Audience == "" || c.CLIClientID != ""):
		return errors.New("set client_id for people, or audience for programs")
	case c.Audience != "" && (c.Audience == c.ClientID || c.Audience == c.CLIClientID):
		return errors.New("audience must not be a client's id, or people could not be told from programs")
	case len(c.Roles) == 0:
		return errors.New("add roles, or nobody could sign on")
	case lifetime != 0 && (lifetime < time.Second || lifetime > 30*day):
		return errors.New(`key_lifetime is from "1s" to "30d"`)
	}
	return nil
}

func (c Config) checkSignOn() error {
	for _, name := range slices.Sorted(maps.Keys(c.SignOn)) {
		if err := c.SignOn[name].check(); err != nil {
			return fmt.Errorf("[sign_on.%s] %w", name, err)
		}
	}
	return nil
}

func (p *parts) openSignOn(context.Context) (err error) {
	p.signOn = &signon.Service{Providers: map[string]*signon.Provider{}, Tenants: p.tenants, Now: p.config.Now, HoldNewFormats: p.holdNewFormats}
	for name, c := range p.config.SignOn {
		settings := signon.Settings{
			Name: name, Issuer: c.Issuer, ClientID: c.ClientID, ClientSecretFile: c.ClientSecretFile, CLIClientID: c.CLIClientID, Scopes: c.Scopes,
			Audience: c.Audience, KeysFile: c.KeysFile, CAFile: c.CAFile, GroupsClaim: c.GroupsClaim, KeyLifetime: c.KeyLifetime.Duration,
		}
		for _, role := range c.Roles {
			settings.Roles = append(settings.Roles, role.role())
		}
		if p.signOn.Providers[name], err = signon.NewProvider(settings, p.log); err != nil {
			return fmt.Errorf("[sign_on.%s] %w", name, err)
		}
	}
	return nil
}
