package e2e

import (
	"bytes"
	"crypto/rand"
	"embed"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/coreos/go-oidc/v3/oidc"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/test/testenv"
)

//go:embed testdata/clouds
var cloudClients embed.FS

// A cloud has the real names of some services in a world, and leads them to servers on the test's
// loopback. It notes every credential that crosses.
type cloud struct {
	*testNode
	routes *http.ServeMux

	mu          sync.Mutex
	credentials []string
}

var cloudHosts = []string{
	"kiln.s3.amazonaws.com", "s3.amazonaws.com", "sts.amazonaws.com", "sts.us-east-1.amazonaws.com", "sts.s3.test", "vault.test",
	"sts.googleapis.com", "iamcredentials.googleapis.com", "oauth2.googleapis.com", "storage.googleapis.com",
}

// startCloud starts a node that is an issuer, with the template "clients".
func startCloud(t *testing.T) *cloud {
	sdk, w, authority := sdkFolder(t), newWorld(t), newSiteAuthority(t, cloudHosts...)
	c := &cloud{testNode: w.newNode(t, fmt.Sprintf("[secrets]\nca_file = %q\n", authority.file)), routes: http.NewServeMux()}
	c.config += fmt.Sprintf("[identity]\nissuer = %q\n", c.url)
	w.serveSite(t, "203.0.113.10", authority, func(w http.ResponseWriter, r *http.Request) {
		c.note(r.Header.Get("X-Amz-Security-Token"), r.Header.Get("X-Vault-Token"))
		if strings.HasPrefix(r.Host, "sts.") || strings.HasSuffix(r.URL.Path, "/login") {
			body := must(io.ReadAll(r.Body))(t)
			r.Body = io.NopCloser(bytes.NewReader(body))
			c.note(regexp.MustCompile(`eyJ[\w.-]+`).FindString(string(body)))
		}
		c.routes.ServeHTTP(w, r)
	})
	for _, host := range cloudHosts {
		w.resolve(host, "203.0.113.10")
	}
	c.start(t)
	image := clientsImage(t, sdk, must(fs.Sub(cloudClients, "testdata/clouds"))(t), "anthropic|openai|moto")
	must(c.bake(t, api.BuildRequest{Name: "clients", Publish: true, Size: api.Size{MemoryBytes: 512 << 20}}, image))(t)
	return c
}

func (c *cloud) note(credentials ...string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, credential := range credentials {
		if credential != "" && !slices.Contains(c.credentials, credential) {
			c.credentials = append(c.credentials, credential)
		}
	}
}

func (c *cloud) lead(t *testing.T, to string, hosts ...string) {
	proxy := httputil.NewSingleHostReverseProxy(must(url.Parse(to))(t))
	proxy.ModifyResponse = func(r *http.Response) error {
		if strings.HasPrefix(r.Request.Host, "sts.") {
			body := must(io.ReadAll(r.Body))(t)
			r.Body = io.NopCloser(bytes.NewReader(body))
			for _, match := range regexp.MustCompile(`<(?:SecretAccessKey|AccessKeyId)>([^<]+)`).FindAllSubmatch(body, -1) {
				c.note(string(match[1]))
			}
		}
		return nil
	}
	for _, host := range hosts {
		c.routes.Handle(host+"/", proxy)
	}
}

func (c *cloud) sandbox(t *testing.T, flags ...string) box {
	return c.own(t, api.Sandbox{ID: strings.TrimSpace(c.cli(t, append([]string{"create", "clients"}, flags...)...))})
}

// wantNoCredential searches the guests' memory and disks, and all else that the node has.
func (c *cloud) wantNoCredential(t *testing.T, least int, placeholder string, boxes ...box) {
	for _, b := range boxes {
		b.checkpoint(api.CheckpointRequest{})
	}
	found := c.search(t, append(slices.Clone(c.credentials), placeholder)...)
	for _, credential := range c.credentials {
		if len(found[credential]) > 0 {
			t.Errorf("%.40s is in %v", credential, found[credential])
		}
	}
	inMemory := func(name string) bool { return must(filepath.Match("data/snapshots/*/[ms][et]*", name))(t) }
	if len(c.credentials) < least || !slices.ContainsFunc(found[placeholder], inMemory) {
		t.Errorf("the search was for %d credentials, and found the placeholder in %v", len(c.credentials), found[placeholder])
	}
}

const s3Role = "arn:aws:iam::123456789012:role/agent"

// startS3WithRoles starts a SeaweedFS whose own STS gives s3Role to the subjects that match.
func startS3WithRoles(t *testing.T, i *api.Identity) store.S3Options {
	config := filepath.Join(t.TempDir(), "iam.json")
	check(t, os.WriteFile(config, fmt.Appendf(nil, `{
		"sts": {"tokenDuration": "1h", "maxSessionLength": "12h", "issuer": "s3", "signingKey": %q},
		"providers": [{"name": "kiln", "type": "oidc", "enabled": true, "config": {"issuer": %q, "clientId": "sts.amazonaws.com", "jwksUri": "%[2]s%s"}}],
		"policies": [{"name": "all", "document": {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": ["s3:*"], "Resource": ["*"]}]}}],
		"roles": [{"roleName": "agent", "roleArn": %q, "attachedPolicies": ["all"], "trustPolicy": {"Version": "2012-10-17", "Statement": [{
			"Effect": "Allow", "Principal": {"Federated": "*"}, "Action": ["sts:AssumeRoleWithWebIdentity"], "Condition": {"StringLike": {"oidc:sub": %q}}
		}]}}]}`, strings.Repeat(rand.Text()[:16], 4), i.Issuer, api.KeySetPath, s3Role, i.Subject), 0o600))
	options, stop, err := storetest.StartS3(t.Context(), testenv.Program(t, "weed"), t.TempDir(), "-s3.iam.config="+config, "-s3.domainName=s3.amazonaws.com")
	check(t, err)
	t.Cleanup(stop)
	return options
}

func TestCloudAccessToAWS(t *testing.T) {
	c := startCloud(t)
	s3 := startS3WithRoles(t, must(c.Identity(t.Context()))(t))
	c.lead(t, s3.Endpoint, "kiln.s3.amazonaws.com", "s3.amazonaws.com", "sts.s3.test")
	c.lead(t, storetest.Moto(t), "sts.amazonaws.com", "sts.us-east-1.amazonaws.com")
	const python, cli = "/sdk/bin/python3.12 /aws.py ", "/sdk/bin/python3.12 -m awscli "
	worked := []string{"True -3 True\n", "123456789012\n", "only GetCallerIdentity"}

	byRole := c.sandbox(t, "--aws-role", s3Role, "--aws-sts", "https://sts.s3.test", "--aws-region", "us-east-1")
	wantText(t, byRole.long(python+"role 2>&1"), worked...)
	wantText(t, byRole.fork(1)[0].long(cli+"s3 ls --recursive s3://kiln/role/ 2>&1"), "role/a b+c/")

	c.note(s3.SecretKey)
	must(c.SetSecret(t.Context(), "KEY", api.SecretRequest{Value: s3.AccessKey + ":" + s3.SecretKey, Hosts: []string{"*.amazonaws.com"}, Deny: []string{"DELETE /**"}}))(t)
	byKey := c.sandbox(t, "--aws-key", "KEY", "--aws-region", "us-east-1")
	wantText(t, byKey.long(python+"key 2>&1"), worked...)
	wantText(t, byKey.long(cli+"s3 rm s3://kiln/key/a 2>&1 || true"), `denied by the rule "DELETE /**"`)
	wantText(t, fmt.Sprint(c.decisions(t, api.EgressLogOptions{Sandbox: byKey.ID, Denied: true})), `denied by the rule "DELETE /**"`)

	// moto takes any token, and names the session.
	byKey.update(api.UpdateRequest{Access: api.Access{AWS: &api.AWSAccess{Role: s3Role}}})
	wantText(t, byKey.long(cli+"sts get-caller-identity 2>&1"), "assumed-role/agent/"+byKey.ID)

	stranger := c.customer(t, "stranger", api.Quota{})
	intruder := stranger.create(t, api.CreateRequest{Template: "clients", Access: api.Access{AWS: &api.AWSAccess{Role: s3Role, STS: "https://sts.s3.test"}}})
	wantText(t, intruder.long("AWS_MAX_ATTEMPTS=1 "+cli+"s3 ls s3://kiln 2>&1 || true"), "kiln: AWS did not log in tenant:stranger.", "AccessDenied")

	c.wantNoCredential(t, 8, "AKIAKILNPLACEHOLDER0", byRole, byKey)
}

// standInForGoogle trades a token that go-oidc accepts, by RFC 8693, and then that for a service account's.
func (c *cloud) standInForGoogle(t *testing.T, provider string) {
	federated, granted := madeUpToken(), madeUpToken()
	c.note(federated, granted)
	verifier := must(oidc.NewProvider(t.Context(), c.url))(t).Verifier(&oidc.Config{ClientID: "https://iam.googleapis.com/" + provider})
	c.routes.HandleFunc("POST sts.googleapis.com/v1/token", func(w http.ResponseWriter, r *http.Request) {
		token, err := verifier.Verify(r.Context(), r.FormValue("subject_token"))
		if err != nil || len(token.Subject) > 127 || r.FormValue("audience") != "//iam.googleapis.com/"+provider || !strings.HasSuffix(r.FormValue("grant_type"), ":token-exchange") {
			http.Error(w, fmt.Sprint(err, r.Form), http.StatusBadRequest)
			return
		}
		fmt.Fprintf(w, `{"access_token":%q,"token_type":"Bearer","expires_in":3600}`, federated)
	})
	c.routes.HandleFunc("POST iamcredentials.googleapis.com/v1/projects/-/serviceAccounts/", func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") == "Bearer "+federated {
			fmt.Fprintf(w, `{"accessToken":%q,"expireTime":"2200-01-01T00:00:00Z"}`, granted)
		}
	})
	c.routes.HandleFunc("storage.googleapis.com/echo", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header.Get("Authorization") == "Bearer "+granted, " ", r.Header.Get("Authorization"))
	})
}

func TestCloudAccessToGoogleAndVault(t *testing.T) {
	c := startCloud(t)
	notInLab(t, "Vault; `make test-long` runs this")
	const provider = "projects/1/locations/global/workloadIdentityPools/agents/providers/kiln"
	c.standInForGoogle(t, provider)
	vault := storetest.Vault(t)
	c.lead(t, vault.Address, "vault.test")
	for _, step := range [][2]string{
		{"sys/auth/jwt", `{"type":"jwt"}`},
		{"auth/jwt/config", fmt.Sprintf(`{"oidc_discovery_url":%q,"jwt_supported_algs":["ES256"]}`, c.url)},
		{"sys/policies/acl/app", `{"policy":"path \"secret/data/app\" { capabilities = [\"read\"] }"}`},
		{"secret/data/app", `{"data":{"word":"from vault"}}`},
		{"auth/jwt/role/agent", string(must(json.Marshal(map[string]any{
			"role_type": "jwt", "user_claim": "sub", "bound_audiences": "https://vault.test", "token_policies": "app", "claim_mappings": map[string]string{"sandbox_id": "sandbox"},
			"bound_claims": map[string]string{"project_id": must(c.Identity(t.Context()))(t).TenantID, "/labels/team": "a"},
		}))(t))},
	} {
		storetest.VaultWrite(t, vault, step[0], step[1], nil)
	}
	b := c.sandbox(t, "--google-provider", provider, "--google-service-account", "agent@p.iam.gserviceaccount.com",
		"--vault-address", "https://vault.test", "--vault-role", "agent", "--label", "team=a", "--token-label", "team")
	const script = "/sdk/bin/python3.12 /logins.py 2>&1"
	wantText(t, b.long(script), "true Bearer ****", `"word":"from vault"`, `"sandbox":"`+b.ID, `"id":"****`)

	c.cli(t, "identity", "rotate")
	child := b.fork(1)[0]
	wantText(t, child.long(script), "true Bearer ****", `"sandbox":"`+child.ID)
	child.update(api.UpdateRequest{Labels: map[string]string{"team": "b"}})
	wantText(t, child.long(script), "kiln: Vault did not log in", "/labels/team")
	c.wantNoCredential(t, 8, strings.TrimSpace(b.sh("echo $VAULT_TOKEN")), b, child)
}
