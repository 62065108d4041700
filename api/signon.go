package api

import (
	"context"
	"net/http"
)

// A Principal is whoever has signed on. The issuer and the subject together say who.
type Principal struct {
	Issuer   string `json:"issuer"`
	Subject  string `json:"subject"`
	Name     string `json:"name,omitempty" doc:"What the provider calls them. It is only for people to read."`
	Workload bool   `json:"workload,omitempty" doc:"It is a program, such as a CI job."`
}

// A SignOnProvider is an OpenID provider at which people sign in.
type SignOnProvider struct {
	Name     string   `json:"name"`
	Issuer   string   `json:"issuer"`
	ClientID string   `json:"client_id" doc:"For the device flow."`
	Scopes   []string `json:"scopes"`
}

// SignOnProviderList lists providers by name.
type SignOnProviderList struct {
	Providers []SignOnProvider `json:"providers"`
}

// StartSignOnRequest begins the code flow in a browser.
type StartSignOnRequest struct {
	Provider    string `json:"provider" maxLength:"128"`
	RedirectURI string `json:"redirect_uri" maxLength:"512"`
}

// SignOnStart is what the browser must keep until it is back. The node keeps nothing.
type SignOnStart struct {
	URL      string `json:"url" doc:"Where to go."`
	State    string `json:"state" doc:"The answer must have this one."`
	Verifier string `json:"verifier"`
}

// SignOnRequest trades either a token or a code for a key.
type SignOnRequest struct {
	Token  string      `json:"token,omitempty" maxLength:"65536" doc:"An ID token of the device flow, or a workload's own token."`
	Code   *SignOnCode `json:"code,omitempty"`
	Tenant string      `json:"tenant,omitempty" maxLength:"128" doc:"The default is that of the first role that matches."`
}

// A SignOnCode ends the code flow.
type SignOnCode struct {
	StartSignOnRequest
	Code     string `json:"code" maxLength:"8192"`
	Verifier string `json:"verifier" minLength:"43" maxLength:"128"`
	Issuer   string `json:"iss,omitempty" maxLength:"512" doc:"As the provider's answer has it, if it does."`
}

const signOnRoot = "/sign-on"

// SignOnProviders lists where people can sign in. It needs no key.
func (c *Client) SignOnProviders(ctx context.Context) ([]SignOnProvider, error) {
	list, err := callValue[SignOnProviderList](ctx, c, request{method: http.MethodGet, root: signOnRoot})
	return list.Providers, err
}

// SignOn returns a key that expires. It needs no key.
func (c *Client) SignOn(ctx context.Context, r SignOnRequest) (*Key, error) {
	return call[Key](ctx, c, request{method: http.MethodPost, root: signOnRoot, path: []string{"key"}, value: r})
}

// SignOff revokes the client's own key, if that is one that expires.
func (c *Client) SignOff(ctx context.Context) error {
	return c.do(ctx, request{method: http.MethodDelete, root: signOnRoot, path: []string{"key"}})
}
