package identity

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/url"
	"strings"
	"time"
	"unicode"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/kilnvm/kiln/api"
)

// tokenLife is how long a token is good for, and clockSlack how far behind a verifier's clock may be.
const tokenLife, clockSlack = 15 * time.Minute, time.Minute

// Claims are what a token says of its sandbox. The tenant chooses only the labels, which have a
// claim of their own, and the template's name.
type Claims struct {
	Tenant    string            `json:"tenant"`
	TenantID  string            `json:"project_id"` // these names are E2B's
	Sandbox   string            `json:"sandbox_id"`
	Execution string            `json:"execution_id"`
	Template  string            `json:"template_id"`
	Build     string            `json:"build_id"`
	Labels    map[string]string `json:"labels,omitempty"`
}

var claimNames = []string{"iss", "sub", "aud", "iat", "nbf", "exp", "jti", "tenant", "project_id", "sandbox_id", "execution_id", "template_id", "build_id", "labels"}

// subjectOf stays within the 127 bytes that Google takes.
func subjectOf(tenantID, sandbox string) string { return "tenant:" + tenantID + ":sandbox:" + sandbox }

// CheckTokens refuses tokens that no header rule could name.
func CheckTokens(tokens []api.IdentityToken) error {
	named := map[string]bool{}
	for _, t := range tokens {
		if t.Name == "" || t.Audience == "" || named[t.Name] || strings.ContainsAny(t.Name, "{}") || strings.ContainsFunc(t.Name, unicode.IsControl) {
			return api.Errorf(api.CodeInvalidRequest, "tokens: %.80q needs an audience, and a name of its own with no braces or control characters", t.Name)
		}
		named[t.Name] = true
	}
	return nil
}

func (i *Issuer) mint(ctx context.Context, claims Claims, t api.IdentityToken) (Credential, error) {
	keys, err := i.current(ctx)
	if err != nil {
		return Credential{}, err
	}
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: algorithm, Key: keys.Current}, new(jose.SignerOptions).WithType("JWT"))
	if err != nil {
		return Credential{}, err
	}
	now, subject := i.DB.Now(), subjectOf(claims.TenantID, claims.Sandbox)
	if issuer, err := url.Parse(i.URL); err == nil && t.SPIFFE {
		subject = fmt.Sprintf("spiffe://%s/%s/%s/%s", strings.ToLower(issuer.Hostname()), claims.TenantID, claims.Sandbox, claims.Execution)
	}
	c := Credential{Expires: now.Add(tokenLife)}
	c.Token, err = jwt.Signed(signer).Claims(claims).Claims(map[string]any{
		"iss": i.URL, "sub": subject, "aud": []string{t.Audience}, "jti": rand.Text(),
		"iat": now.Unix(), "nbf": now.Add(-clockSlack).Unix(), "exp": c.Expires.Unix(),
	}).Serialize()
	return c, err
}
