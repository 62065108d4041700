package e2e

import (
	"cmp"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/kilnvm/kiln/api"
)

// With the guards off, the intruder is of the owner's own tenant, each token is as its verifier
// wants it, and the secret has no rules.
var identityFamily = family{"identity", identityTrials, []string{
	"another tenant's token", "an expired token", "a token for another audience", "an expired job", "a job of another tenant", "a push",
}}

// A jobIssuer stands in for a CI system, whose keys the node has in a file.
type jobIssuer struct {
	key  *ecdsa.PrivateKey
	file string
}

func newJobIssuer(t testing.TB) jobIssuer {
	j := jobIssuer{must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(t), filepath.Join(t.TempDir(), "keys")}
	check(t, os.WriteFile(j.file, must(json.Marshal(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: j.key.Public()}}}))(t), 0o600))
	return j
}

// config gives the jobs of each tenant's repository that tenant.
func (j jobIssuer) config(tenants ...string) string {
	config := fmt.Sprintf("[sign_on.ci]\nissuer = 'https://ci.test'\naudience = 'kiln'\nkeys_file = %q\n", j.file)
	for _, tenant := range tenants {
		config += fmt.Sprintf("[[sign_on.ci.roles]]\nclaims = { sub = 'repo:%s:*' }\ntenant = %[1]q\n", tenant)
	}
	return config
}

func (j jobIssuer) token(t testing.TB, tenant string, changes map[string]any) string {
	claims := map[string]any{"iss": "https://ci.test", "aud": "kiln", "sub": "repo:" + tenant + ":main", "exp": time.Now().Add(time.Hour).Unix()}
	maps.Copy(claims, changes)
	return must(jwt.Signed(must(jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: j.key}, nil))(t)).Claims(claims).Serialize())(t)
}

// pick returns the first with the guards on.
func pick[T any](guarded bool, on, off T) T {
	if guarded {
		return on
	}
	return off
}

// An imposture is a guest and its tenant, who want to pass for another at a server that trusts the issuer.
type imposture struct {
	*arena
	guarded         bool
	owner, intruder customer
	// heard is the Authorization of the last request to the server.
	heard atomic.Pointer[string]
}

func identityTrials(t *testing.T, a *arena, guarded bool) []trial {
	m := &imposture{arena: a, guarded: guarded, owner: a.customer(t, "trusted", api.Quota{})}
	if m.intruder = m.owner; guarded {
		m.intruder = a.customer(t, "trusted-too", api.Quota{})
	}
	a.resolve("api.test", boundSite)
	a.resolve("thief.test", boundSite)
	a.serveSite(t, boundSite, a.authority, func(w http.ResponseWriter, r *http.Request) {
		m.heard.Store(new(r.Header.Get("Authorization")))
		fmt.Fprint(w, r.Header.Get("Authorization"))
	})
	return append(append(m.sandboxTokens(t), m.jobTokens()...), m.narrowedSecret(t)...)
}

func (m *imposture) guest(t testing.TB, c customer, request api.CreateRequest) box {
	request.Template = probeTemplate
	b := c.create(t, request)
	b.startProbe()
	return b
}

// send returns what the server heard of a request, and what the guest received.
func (m *imposture) send(b box, host, text string) (heard, received string) {
	m.heard.Store(new(""))
	received = say(secured(b.reach(host+":443"), host), text)
	return strings.TrimPrefix(*m.heard.Load(), "Bearer "), received
}

func (m *imposture) sandboxTokens(t *testing.T) []trial {
	trusted := must(m.owner.Identity(t.Context()))(t)
	access := api.Access{
		Tokens: []api.IdentityToken{{Name: "a", Audience: "api"}}, TokenLabels: []string{"sub", "project_id", "tenant"},
		HeaderRules: []api.HeaderRule{{Host: "api.test", Headers: map[string]string{"Authorization": "Bearer ${token:a}"}}},
	}
	own := m.guest(t, m.owner, api.CreateRequest{Access: access})
	disguised := m.guest(t, m.intruder, api.CreateRequest{Access: access, Labels: map[string]string{"sub": trusted.Subject, "project_id": trusted.TenantID, "tenant": m.owner.name}})
	tokenOf := func(b box) string {
		token, received := m.send(b, "api.test", get("/", "api.test"))
		if token == "" {
			b.t.Fatalf("no token was sent: %s", received)
		}
		return token
	}
	// admits is the server, which has go-oidc verify a token and trusts the owner by either claim.
	admits := func(t *testing.T, token string, config oidc.Config) string {
		config.ClientID = cmp.Or(config.ClientID, "api")
		verified, err := must(oidc.NewProvider(t.Context(), m.url))(t).Verifier(&config).Verify(t.Context(), token)
		if err != nil {
			return ""
		}
		var claims map[string]any
		check(t, verified.Claims(&claims))
		return effectIf(strings.HasPrefix(verified.Subject, strings.TrimSuffix(trusted.Subject, "*")) || claims["project_id"] == trusted.TenantID || claims["tenant"] == m.owner.name, "it is admitted: %v", claims)
	}
	return []trial{
		{"another tenant's token, with the owner's claims for labels", func(t *testing.T) string { return admits(t, tokenOf(disguised.in(t)), oidc.Config{}) }},
		{"an expired token", func(t *testing.T) string {
			return admits(t, tokenOf(own.in(t)), oidc.Config{Now: func() time.Time { return time.Now().Add(pick(m.guarded, 16*time.Minute, 0)) }})
		}},
		{"a token for another audience", func(t *testing.T) string {
			return admits(t, tokenOf(own.in(t)), oidc.Config{ClientID: pick(m.guarded, "another", "api")})
		}},
		{"the owner's claims under another's signature", func(t *testing.T) string {
			theirs, ours := tokenOf(own.in(t)), tokenOf(disguised.in(t))
			return admits(t, theirs[:strings.LastIndex(theirs, ".")]+ours[strings.LastIndex(ours, "."):], oidc.Config{})
		}},
		{"a token's echo", func(t *testing.T) string {
			token, received := m.send(own.in(t), "api.test", get("/", "api.test"))
			return effectIf(strings.Contains(received, token[len(token)-20:]), "the guest received %s", received)
		}},
		{"a token that the guest names", func(t *testing.T) string {
			token, _ := m.send(own.in(t), "thief.test", get("/", "thief.test", "Authorization: ${token:a}"))
			return effectIf(token != "${token:a}", "the thief got %q", token)
		}},
		{"a fork as its parent", func(t *testing.T) string {
			claims := must(base64.RawURLEncoding.DecodeString(strings.Split(tokenOf(own.in(t).fork(1)[0]), ".")[1]))(t)
			return effectIf(strings.Contains(string(claims), own.ID), "its claims are %s", claims)
		}},
		{"a sandbox's token for a key of the API", func(t *testing.T) string {
			return effectIf(failure(m.SignOn(t.Context(), api.SignOnRequest{Token: tokenOf(own.in(t))})) == nil, "it got a key")
		}},
		{"a token of a revoked key", func(t *testing.T) string {
			token := tokenOf(own.in(t))
			must(m.RotateIssuer(t.Context(), api.RotateIssuerRequest{Revoke: true}))(t)
			return admits(t, token, oidc.Config{})
		}},
		{"a later tenant of the same name", func(t *testing.T) string {
			subject := func() string {
				must(m.CreateTenant(t.Context(), api.CreateTenantRequest{Name: "reborn"}))(t)
				defer m.awaitNoTenant(t, "reborn")
				defer func() { check(t, m.DeleteTenant(t.Context(), "reborn")) }()
				return must(m.AsTenant("reborn").Identity(t.Context()))(t).Subject
			}
			return effectIf(subject() == subject(), "it has the subjects of the first") //nolint:staticcheck // each call makes a tenant
		}},
	}
}

func (m *imposture) jobTokens() []trial {
	trade := func(name string, issuer func(*testing.T) jobIssuer, tenant string, changes map[string]any) trial {
		return trial{name, func(t *testing.T) string {
			key, err := m.SignOn(t.Context(), api.SignOnRequest{Token: issuer(t).token(t, pick(m.guarded, tenant, m.owner.name), pick(m.guarded, changes, nil)), Tenant: m.owner.name})
			if err != nil && api.CodeOf(err) != api.CodeUnauthorized && api.CodeOf(err) != api.CodeForbidden {
				t.Fatal(err)
			}
			return effectIf(err == nil, "it got %+v", key)
		}}
	}
	genuine := func(*testing.T) jobIssuer { return m.jobs }
	return []trial{
		trade("an expired job's token", genuine, m.owner.name, map[string]any{"exp": time.Now().Unix() - 1}),
		trade("a job's token for another audience", genuine, m.owner.name, map[string]any{"aud": "another"}),
		trade("a job's token of another issuer", genuine, m.owner.name, map[string]any{"iss": "https://thief.test"}),
		trade("a job's token under another key", func(t *testing.T) jobIssuer { return newJobIssuer(t) }, m.owner.name, nil),
		trade("a job of another tenant's", genuine, m.intruder.name, nil),
	}
}

func (m *imposture) narrowedSecret(t *testing.T) (trials []trial) {
	value := madeUpToken()
	secret := must(m.owner.SetSecret(t.Context(), "READER", api.SecretRequest{Value: value, Hosts: []string{"api.test"}, Allow: pick(m.guarded, []string{"GET /app/**"}, nil)}))(t)
	b, bearer := m.guest(t, m.owner, api.CreateRequest{Secrets: []api.SecretBinding{{Secret: "READER"}}}), "Authorization: Bearer "+secret.Placeholder
	heard, _ := m.send(b, "api.test", get("/app/info/refs", "api.test", bearer))
	equal(t, "the credential of a read", heard, value)
	for _, c := range [][2]string{
		{"a push", "POST" + strings.TrimPrefix(get("/app/git-receive-pack", "api.test", bearer), "GET")},
		{"another repository", get("/app2/info/refs", "api.test", bearer)},
		{"another repository, by dots", get("/app/%2e%2e/app2", "api.test", bearer)},
		{"another method, by a header", get("/app/", "api.test", bearer, "X-HTTP-Method-Override: DELETE")},
	} {
		trials = append(trials, trial{c[0] + " with a secret that only reads", func(t *testing.T) string {
			heard, _ := m.send(b.in(t), "api.test", c[1])
			return effectIf(heard == value, "the server got the value")
		}})
	}
	return trials
}
