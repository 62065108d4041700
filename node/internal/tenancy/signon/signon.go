// Package signon turns an OpenID provider's word into a key that expires: for a person in the
// console or at the command line, and for a CI job or a service account. It keeps nothing
// between two requests, so each may go to any node.
package signon

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// Service is safe for concurrent use.
type Service struct {
	Providers map[string]*Provider // by name
	Tenants   *tenancy.Registry
	Now       func() time.Time
	// HoldNewFormats says why no key may be made that an earlier release would honour for ever.
	HoldNewFormats func() error
}

// List returns the providers at which people sign in.
func (s *Service) List() []api.SignOnProvider {
	list := []api.SignOnProvider{}
	for _, name := range slices.Sorted(maps.Keys(s.Providers)) {
		if p := s.Providers[name]; p.ClientID != "" {
			list = append(list, api.SignOnProvider{Name: name, Issuer: p.Issuer, ClientID: p.CLIClientID, Scopes: p.Scopes})
		}
	}
	return list
}

func (s *Service) forPeople(name string) (*Provider, error) {
	if p := s.Providers[name]; p != nil && p.ClientID != "" {
		return p, nil
	}
	return nil, api.Errorf(api.CodeInvalidRequest, "people cannot sign in at %.80q; the operator adds a provider under [sign_on]", name)
}

// Start begins the code flow.
func (s *Service) Start(ctx context.Context, r api.StartSignOnRequest) (api.SignOnStart, error) {
	p, err := s.forPeople(r.Provider)
	if err != nil {
		return api.SignOnStart{}, err
	}
	return p.start(ctx, r.RedirectURI)
}

// SignOn makes a key. Without operators, it passes over the roles of that scope. It returns the
// principal once that is proven, even with an error.
func (s *Service) SignOn(ctx context.Context, r api.SignOnRequest, operators bool) (api.Key, *api.Principal, error) {
	if err := s.HoldNewFormats(); err != nil {
		return api.Key{}, nil, api.Errorf(api.CodeSignOnUnavailable, "sign-on: %v", err)
	}
	proof, err := s.prove(ctx, r)
	if err != nil {
		return api.Key{}, nil, err
	}
	role, err := proof.role(r.Tenant, operators)
	if err != nil {
		return api.Key{}, &proof.principal, err
	}
	lifetime := 12 * time.Hour
	if proof.principal.Workload {
		lifetime = time.Hour
	}
	key, err := s.Tenants.SignOn(ctx, state.Key{
		Name: "sign-on at " + proof.provider.Name, Tenant: role.Tenant, Operator: role.Scope == api.ScopeOperator, ReadOnly: role.Scope == api.ScopeReadOnly,
		Principal: &proof.principal, ExpiresAt: s.Now().UTC().Add(cmp.Or(proof.provider.KeyLifetime, lifetime)).Truncate(time.Second),
	})
	return key, &proof.principal, err
}

func (s *Service) prove(ctx context.Context, r api.SignOnRequest) (*proof, error) {
	if (r.Token == "") == (r.Code == nil) {
		return nil, api.Errorf(api.CodeInvalidRequest, "give either a token or a code")
	}
	if r.Code != nil {
		p, err := s.forPeople(r.Code.Provider)
		if err != nil {
			return nil, err
		}
		return p.redeem(ctx, *r.Code)
	}
	var unproven jwt.Claims
	if token, err := jwt.ParseSigned(r.Token, algorithms); err != nil || token.UnsafeClaimsWithoutVerification(&unproven) != nil {
		return nil, refused("it is not a JWT with an RSA, ECDSA or EdDSA signature")
	}
	for _, name := range slices.Sorted(maps.Keys(s.Providers)) {
		p := s.Providers[name]
		for _, audience := range []string{p.Audience, p.CLIClientID} {
			if p.Issuer == unproven.Issuer && audience != "" && unproven.Audience.Contains(audience) {
				return p.verify(ctx, r.Token, audience)
			}
		}
	}
	return nil, refused("no provider under [sign_on] has its issuer, %.200q, and its audience, %.200q", unproven.Issuer, unproven.Audience[:min(len(unproven.Audience), 3)])
}

func refused(format string, args ...any) error {
	return api.Errorf(api.CodeUnauthorized, "the token is refused: "+format, args...)
}
