// Package deviceflow gets a person's ID token from an OpenID provider, by a code that they
// enter in a browser elsewhere.
package deviceflow

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
	"golang.org/x/oauth2"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/textfile"
)

// Run uses the node's provider of that name, or with none its only one. It tells the person what
// to do by say, and waits until they have.
func Run(ctx context.Context, c *api.Client, name, caFile string, say func(string)) (token string, _ error) {
	p, err := choose(ctx, c, name)
	if err != nil {
		return "", err
	}
	roots, err := textfile.Roots(caFile)
	if err != nil {
		return "", err
	}
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: &tls.Config{RootCAs: roots}}
	ctx = oidc.ClientContext(ctx, &http.Client{Transport: transport, Timeout: time.Minute})
	found, err := oidc.NewProvider(ctx, p.Issuer)
	if err != nil {
		return "", fmt.Errorf("reach the provider %s: %w; if it has a private CA, set KILN_CA_FILE", p.Name, err)
	}
	flow := oauth2.Config{ClientID: p.ClientID, Endpoint: found.Endpoint(), Scopes: p.Scopes}
	flow.Endpoint.AuthStyle = oauth2.AuthStyleInParams
	code, err := flow.DeviceAuth(ctx)
	if err != nil {
		return "", fmt.Errorf("ask %s for a code: %w; its client %s must have no secret, and be allowed the device flow", p.Name, err, p.ClientID)
	}
	say(fmt.Sprintf("Open %s and confirm the code %s", cmp.Or(code.VerificationURIComplete, code.VerificationURI), code.UserCode))
	tokens, err := flow.DeviceAccessToken(ctx, code)
	if errors.Is(err, context.DeadlineExceeded) {
		return "", errors.New("the code has expired; run `kiln login` again")
	} else if err != nil {
		return "", fmt.Errorf("sign in at %s: %w", p.Name, err)
	}
	if token, _ = tokens.Extra("id_token").(string); token == "" {
		return "", fmt.Errorf("%s gave no ID token; its client %s must be allowed the scope openid", p.Name, p.ClientID)
	}
	return token, nil
}

func choose(ctx context.Context, c *api.Client, name string) (api.SignOnProvider, error) {
	all, err := c.SignOnProviders(ctx)
	var names []string
	for _, p := range all {
		names = append(names, p.Name)
	}
	switch i := slices.Index(names, name); {
	case err != nil:
	case i >= 0:
		return all[i], nil
	case len(all) == 0:
		err = errors.New("the node has no provider for people; its operator adds one under [sign_on], or gives you a key for KILN_API_KEY")
	case len(all) == 1 && name == "":
		return all[0], nil
	default:
		err = fmt.Errorf("give --provider with one of %q", names)
	}
	return api.SignOnProvider{}, err
}
