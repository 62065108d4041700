package api

import (
	"context"
	"net/http"
	"time"
)

// The paths of an issuer's two documents, below its URL and on each node.
const (
	DiscoveryPath = "/.well-known/openid-configuration"
	KeySetPath    = "/.well-known/jwks.json"
)

// An IdentityToken is a JWT about the sandbox. A HeaderRule puts it into requests.
type IdentityToken struct {
	Name     string `json:"name" maxLength:"128" doc:"${token:NAME} in a header rule stands for it."`
	Audience string `json:"audience" maxLength:"512"`
	SPIFFE   bool   `json:"spiffe,omitempty" doc:"Make it a JWT-SVID, whose subject changes with each resume."`
}

// AWSAccess has the node sign a sandbox's requests to AWS. It has one of Role and Secret. In
// an update, one with neither removes it.
type AWSAccess struct {
	Role   string   `json:"role,omitempty" maxLength:"2048" doc:"The ARN of a role that trusts the sandbox's identity."`
	Secret string   `json:"secret,omitempty" doc:"The name of a secret whose value is ACCESS_KEY_ID:SECRET_ACCESS_KEY."`
	Region string   `json:"region,omitempty" doc:"The guest's default, and that of the STS which is asked for the role."`
	Hosts  []string `json:"hosts,omitempty" maxItems:"32" doc:"Whose requests are signed. The default is the secret's hosts, or else *.amazonaws.com."`
	STS    string   `json:"sts,omitempty" maxLength:"512" doc:"The HTTPS URL of an STS other than AWS's."`
}

// GoogleAccess has the node put an access token into a sandbox's requests to *.googleapis.com.
// In an update, one with no provider removes it.
type GoogleAccess struct {
	Provider       string `json:"provider,omitempty" maxLength:"256" doc:"projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/PROVIDER."`
	ServiceAccount string `json:"service_account,omitempty" maxLength:"256" doc:"The e-mail address of one to act as."`
}

// VaultAccess has the node log a sandbox in to Vault, and put the token into its requests. In
// an update, one with no address removes it.
type VaultAccess struct {
	Address   string `json:"address,omitempty" maxLength:"300" doc:"https://HOST[:PORT]. It is also the audience of the sandbox's token."`
	Role      string `json:"role,omitempty" maxLength:"128"`
	Mount     string `json:"mount,omitempty" maxLength:"128" doc:"Of the JWT login. The default is jwt."`
	Namespace string `json:"namespace,omitempty" maxLength:"128"`
}

// Identity says how sandboxes' tokens are made, as a tenant sees it.
type Identity struct {
	Issuer   string      `json:"issuer" doc:"Empty if the operator has set none."`
	TenantID string      `json:"tenant_id" doc:"The tenant's name, and what tells it from an earlier tenant of that name."`
	Subject  string      `json:"subject" doc:"The pattern that the subjects of just this tenant's sandboxes match."`
	Keys     []IssuerKey `json:"keys,omitempty" doc:"Those that are published."`
}

// An IssuerKey is one that signs tokens.
type IssuerKey struct {
	ID    string    `json:"id"`
	State string    `json:"state" doc:"current, next or retired."`
	Until time.Time `json:"until,omitzero" doc:"When the current key is retired, or a retired one withdrawn."`
}

// RotateIssuerRequest makes the next key the current one.
type RotateIssuerRequest struct {
	Revoke bool `json:"revoke,omitempty" doc:"Withdraw every key at once, and so every token, as after a leak."`
}

// Identity describes the issuer of sandboxes' tokens.
func (c *Client) Identity(ctx context.Context) (*Identity, error) {
	return call[Identity](ctx, c, request{method: http.MethodGet, path: []string{"identity"}})
}

// RotateIssuer changes the key that signs sandboxes' tokens. It needs an operator's key.
func (c *Client) RotateIssuer(ctx context.Context, r RotateIssuerRequest) (*Identity, error) {
	return call[Identity](ctx, c, request{method: http.MethodPost, path: []string{"identity", "rotate"}, value: r})
}

// IssuerDocument returns the document at DiscoveryPath or KeySetPath.
func (c *Client) IssuerDocument(ctx context.Context, path string) ([]byte, error) {
	return c.read(ctx, request{method: http.MethodGet, root: path})
}
