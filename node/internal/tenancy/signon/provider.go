package signon

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
	"github.com/go-jose/go-jose/v4"
	"golang.org/x/oauth2"
	"golang.org/x/time/rate"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/textfile"
	"github.com/kilnvm/kiln/node/internal/keylock"
)

// rediscoverEvery is how long a key that a provider has withdrawn may still be trusted.
const rediscoverEvery = 15 * time.Minute

var algorithms = []jose.SignatureAlgorithm{jose.RS256, jose.RS384, jose.RS512, jose.PS256, jose.PS384, jose.PS512, jose.ES256, jose.ES384, jose.ES512, jose.EdDSA}

// Settings are the operator's, for one provider. The node's configuration explains them.
type Settings struct {
	Name, Issuer                            string
	ClientID, ClientSecretFile, CLIClientID string
	Scopes                                  []string
	Audience, KeysFile                      string
	GroupsClaim, CAFile                     string
	KeyLifetime                             time.Duration
	Roles                                   []Role
}

// A Provider is safe for concurrent use.
type Provider struct {
	Settings
	client *http.Client
	log    *slog.Logger

	discovering  keylock.Mutex // guards the rest
	discovered   *oidc.Provider
	discoveredAt time.Time
}

// NewProvider makes no network call.
func NewProvider(s Settings, log *slog.Logger) (*Provider, error) {
	roots, err := textfile.Roots(s.CAFile)
	if err != nil {
		return nil, fmt.Errorf("ca_file: %w", err)
	}
	if s.CLIClientID, s.GroupsClaim = cmp.Or(s.CLIClientID, s.ClientID), cmp.Or(s.GroupsClaim, "groups"); len(s.Scopes) == 0 {
		s.Scopes = []string{"profile", "email"}
	}
	s.Scopes = append([]string{oidc.ScopeOpenID}, s.Scopes...)
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: &tls.Config{RootCAs: roots}, IdleConnTimeout: time.Minute}
	p := &Provider{Settings: s, log: log, client: &http.Client{Transport: pacedReads{transport, rate.NewLimiter(1, 10)}, Timeout: 15 * time.Second}}
	_, secretErr := p.clientSecret()
	_, keysErr := p.fixedKeys()
	return p, cmp.Or(secretErr, keysErr)
}

// pacedReads keeps strangers' tokens, each of which has the keys fetched anew, from flooding the provider.
type pacedReads struct {
	http.RoundTripper
	limiter *rate.Limiter
}

func (t pacedReads) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.Method == http.MethodGet {
		if err := t.limiter.Wait(r.Context()); err != nil {
			return nil, err
		}
	}
	return t.RoundTripper.RoundTrip(r)
}

// unavailable logs a cause, which may tell of the operator's set-up.
func (p *Provider) unavailable(cause error) error {
	p.log.Warn("cannot use a provider of sign-on", "provider", p.Name, "error", cause)
	return api.Errorf(api.CodeSignOnUnavailable, "the node cannot use the provider %s; its log says why", p.Name)
}

func (p *Provider) discover(ctx context.Context) (*oidc.Provider, error) {
	if err := p.discovering.Lock(ctx); err != nil {
		return nil, err
	}
	defer p.discovering.Unlock()
	if time.Since(p.discoveredAt) > rediscoverEvery {
		found, err := oidc.NewProvider(oidc.ClientContext(ctx, p.client), p.Issuer)
		if err != nil {
			return nil, p.unavailable(err)
		}
		p.discovered, p.discoveredAt = found, time.Now()
	}
	return p.discovered, nil
}

func (p *Provider) clientSecret() (string, error) {
	if p.ClientSecretFile == "" {
		return "", nil
	}
	content, err := textfile.Read(p.ClientSecretFile)
	if err != nil {
		return "", fmt.Errorf("client_secret_file: %w", err)
	}
	return strings.TrimSpace(string(content)), nil
}

// fixedKeys returns nil if the keys are to be fetched.
func (p *Provider) fixedKeys() (*oidc.StaticKeySet, error) {
	if p.KeysFile == "" {
		return nil, nil
	}
	var set jose.JSONWebKeySet
	content, err := textfile.Read(p.KeysFile)
	if err == nil && (json.Unmarshal(content, &set) != nil || len(set.Keys) == 0) {
		err = errors.New("it must be a JSON Web Key Set, as `kubectl get --raw /openid/v1/jwks` prints")
	}
	if err != nil {
		return nil, fmt.Errorf("keys_file: %w", err)
	}
	keys := &oidc.StaticKeySet{}
	for _, key := range set.Keys {
		keys.PublicKeys = append(keys.PublicKeys, key.Public().Key)
	}
	return keys, nil
}

func (p *Provider) codeFlow(ctx context.Context, redirectURI string) (*oauth2.Config, error) {
	found, err := p.discover(ctx)
	if err != nil {
		return nil, err
	}
	flow := &oauth2.Config{ClientID: p.ClientID, Endpoint: found.Endpoint(), RedirectURL: redirectURI, Scopes: p.Scopes}
	if flow.ClientSecret, err = p.clientSecret(); err != nil {
		return nil, p.unavailable(err)
	}
	if flow.ClientSecret == "" {
		flow.Endpoint.AuthStyle = oauth2.AuthStyleInParams
	}
	return flow, nil
}

// nonceOf binds the ID token to the browser that has the verifier.
func nonceOf(verifier string) string { return oauth2.S256ChallengeFromVerifier("nonce " + verifier) }

func (p *Provider) start(ctx context.Context, redirectURI string) (api.SignOnStart, error) {
	flow, err := p.codeFlow(ctx, redirectURI)
	if err != nil {
		return api.SignOnStart{}, err
	}
	s := api.SignOnStart{State: rand.Text(), Verifier: oauth2.GenerateVerifier()}
	s.URL = flow.AuthCodeURL(s.State, oauth2.S256ChallengeOption(s.Verifier), oidc.Nonce(nonceOf(s.Verifier)))
	return s, nil
}

func (p *Provider) redeem(ctx context.Context, c api.SignOnCode) (*proof, error) {
	// Another provider's code must not be shown to this one.
	if c.Issuer != "" && c.Issuer != p.Issuer {
		return nil, refused("the answer is from %.200q, and the sign-in began at %s", c.Issuer, p.Issuer)
	}
	flow, err := p.codeFlow(ctx, c.RedirectURI)
	if err != nil {
		return nil, err
	}
	tokens, err := flow.Exchange(oidc.ClientContext(ctx, p.client), c.Code, oauth2.VerifierOption(c.Verifier))
	if answer, ok := errors.AsType[*oauth2.RetrieveError](err); ok && answer.ErrorCode != "" {
		return nil, api.Errorf(api.CodeUnauthorized, "the provider refused the code: %.80s: %.300s; sign in again", answer.ErrorCode, answer.ErrorDescription)
	} else if err != nil {
		return nil, p.unavailable(err)
	}
	token, _ := tokens.Extra("id_token").(string)
	proven, err := p.verify(ctx, token, p.ClientID)
	if err == nil && proven.claims["nonce"] != nonceOf(c.Verifier) {
		return nil, refused("it was made for another sign-in")
	}
	return proven, err
}

func (p *Provider) verifier(ctx context.Context, audience string) (*oidc.IDTokenVerifier, error) {
	config := &oidc.Config{ClientID: audience}
	for _, a := range algorithms {
		config.SupportedSigningAlgs = append(config.SupportedSigningAlgs, string(a))
	}
	switch keys, err := p.fixedKeys(); {
	case err != nil:
		return nil, p.unavailable(err)
	case keys != nil:
		return oidc.NewVerifier(p.Issuer, keys, config), nil
	}
	found, err := p.discover(ctx)
	if err != nil {
		return nil, err
	}
	return found.Verifier(config), nil
}

// verify checks a token's signature, issuer, audience and time.
func (p *Provider) verify(ctx context.Context, token, audience string) (*proof, error) {
	verifier, err := p.verifier(ctx, audience)
	if err != nil {
		return nil, err
	}
	verified, err := verifier.Verify(ctx, token)
	proven := &proof{provider: p}
	if err == nil {
		err = verified.Claims(&proven.claims)
	}
	text := func(claim string) string {
		value, _ := proven.claims[claim].(string)
		return fmt.Sprintf("%.200s", value)
	}
	workload := audience == p.Audience
	switch {
	case err != nil:
		return nil, refused("%.300v", err)
	case verified.Subject == "" || len(verified.Subject) > 1024:
		return nil, refused("its subject must have 1 to 1024 bytes")
	case !workload && cmp.Or(text("azp"), audience) != audience:
		return nil, refused("it was given to another client")
	}
	proven.principal = api.Principal{Issuer: p.Issuer, Subject: verified.Subject, Name: cmp.Or(text("email"), text("preferred_username"), text("name")), Workload: workload}
	return proven, nil
}
