package secret

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/secret/sigv4"
)

var realKey = aws.Credentials{AccessKeyID: "AKIAMADEUPFORTHETEST", SecretAccessKey: "made/up+secret", SessionToken: "made-up-session"}

// signAs signs as a client of the service does. A hash that is given goes into its header.
func signAs(t *testing.T, key aws.Credentials, r *http.Request, service, hash string, body []byte, at time.Time) *http.Request {
	if hash == "" {
		hash = fmt.Sprintf("%x", sha256.Sum256(body))
	} else {
		r.Header.Set("X-Amz-Content-Sha256", hash)
	}
	length := r.ContentLength
	r.ContentLength = 0
	check(t, v4.NewSigner(func(o *v4.SignerOptions) { o.DisableURIPathEscaping = service == "s3" }).SignHTTP(t.Context(), key, r, hash, service, "eu-west-1", at))
	r.ContentLength = length
	return r
}

// newAWSRig's server answers with the body's size if it would have made the same signature.
func newAWSRig(t *testing.T, o rigOptions) (*rig, func(service, target, hash, body string) reply) {
	o.unbound, o.aws = true, &api.AWSAccess{Secret: "KEY", Hosts: []string{host}}
	r := newRig(t, o, func(w http.ResponseWriter, r *http.Request) {
		got, body := r.Header.Get("Authorization"), must(io.ReadAll(r.Body))(t)
		again := request(t, r.RequestURI, nil, "Content-Type", r.Header.Get("Content-Type"))
		at, _ := time.Parse("20060102T150405Z", r.Header.Get("X-Amz-Date"))
		if signAs(t, realKey, again, strings.Split(got, "/")[3], r.Header.Get("X-Amz-Content-Sha256"), body, at).Header.Get("Authorization") != got || r.URL.Path == "/error" {
			http.Error(w, got+r.Header.Get("X-Amz-Security-Token"), http.StatusForbidden)
			return
		}
		fmt.Fprint(w, len(body), " bytes for ", realKey.AccessKeyID)
	})
	must(r.Set(t.Context(), tenant, "KEY", api.SecretRequest{
		Value: realKey.AccessKeyID + ":" + realKey.SecretAccessKey + ":" + realKey.SessionToken, Hosts: []string{host}, Deny: []string{"* /private/**"},
	}))(t)
	return r, func(service, target, hash, body string) reply {
		sent := request(t, target, []byte(body), "Content-Type", "text/plain")
		dummy := aws.Credentials{AccessKeyID: "dummy", SecretAccessKey: "dummy", SessionToken: "dummy"}
		return r.do(t, signAs(t, dummy, sent, service, hash, []byte(body), time.Now().Add(-time.Hour)))
	}
}

func TestRequestsToAWSAreSignedAnew(t *testing.T) {
	eachProtocol(t, func(t *testing.T, o rigOptions) {
		r, call := newAWSRig(t, o)
		large := strings.Repeat("x", 100_000)
		for _, c := range [][4]string{
			{"s3", "/bucket/a%20b//c%2B?uploads=&prefix=a%2Fb", fmt.Sprintf("%x", sha256.Sum256([]byte("body"))), "body"},
			{"s3", "/bucket/key", "UNSIGNED-PAYLOAD", large},
			{"s3", "/bucket/key", "STREAMING-UNSIGNED-PAYLOAD-TRAILER", large},
			{"bedrock", "/model/a%3A0/invoke", "", large},
			{"sqs", "/", "", ""},
			{"sts", "/", "", "Action=GetCallerIdentity&Version=2011-06-15"},
		} {
			// A stored object may well have the key's id in it.
			if got := call(c[0], c[1], c[2], c[3]); got.body != fmt.Sprint(len(c[3]), " bytes for ", realKey.AccessKeyID) {
				t.Errorf("%s %s: %d %s", c[0], c[1], got.status, got.body)
			}
		}
		if got := call("s3", "/error", "", ""); got.status != http.StatusForbidden || strings.Contains(got.body, "made-up") || strings.Contains(got.body, "MADEUP") {
			t.Errorf("an error shows the guest %s", got.body)
		}
		eventually(t, "all bodies are given up", func() bool { return r.bodies.Free() == sigv4.Room })
	})
}

func TestWhatIsNotSigned(t *testing.T) {
	r, call := newAWSRig(t, rigOptions{guestH2: true})
	for _, c := range [][5]string{
		{"s3", "/bucket/key", "STREAMING-AWS4-HMAC-SHA256-PAYLOAD", "", "each chunk"},
		{"s3", "/private/key", "", "", "denied by the rule"},
		{"sts", "/", "", "Action=GetSessionToken", "only GetCallerIdentity"},
		{"STS", "/?Action=GetCallerIdentity", "UNSIGNED-PAYLOAD", "Action=AssumeRole", "only GetCallerIdentity"},
		{"sqs", "/", "", strings.Repeat("x", 33<<20), "32 MiB"},
	} {
		if got := call(c[0], c[1], c[2], c[3]); !strings.Contains(got.body, c[4]) || !strings.HasPrefix(got.body, "<ErrorResponse>") {
			t.Errorf("%s %s: %d %s", c[0], c[1], got.status, got.body)
		}
	}
	if r.requests.Load() != 0 || r.denied.Load() != 5 || r.bodies.Free() != sigv4.Room {
		t.Errorf("%d requests were sent and %d logged, and %d bytes are held", r.requests.Load(), r.denied.Load(), sigv4.Room-r.bodies.Free())
	}
}

func TestAccessIsChecked(t *testing.T) {
	s := newService(t, Config{})
	s.set(t, value)
	const role = "arn:aws:iam::1:role/a"
	for what, asked := range map[string]api.Access{
		"a role and a key":        {AWS: &api.AWSAccess{Role: role, Secret: "TOKEN"}},
		"only a region":           {AWS: &api.AWSAccess{Region: "eu-west-1"}},
		"a role's name":           {AWS: &api.AWSAccess{Role: "a"}},
		"a region that is a host": {AWS: &api.AWSAccess{Role: role, Region: "thief.test/"}},
		"a plain STS":             {AWS: &api.AWSAccess{Role: role, STS: "http://sts.test"}},
		"a key for other hosts":   {AWS: &api.AWSAccess{Secret: "TOKEN", Hosts: []string{"thief.test"}}},
		"a pool's name":           {Google: &api.GoogleAccess{Provider: "pool"}},
		"a plain Vault":           {Vault: &api.VaultAccess{Address: "http://vault.test", Role: "a"}},
		"a Vault by address":      {Vault: &api.VaultAccess{Address: "https://203.0.113.1", Role: "a"}},
		"a mount that leads up":   {Vault: &api.VaultAccess{Address: "https://vault.test", Role: "a", Mount: "../sys"}},
		"a name with a brace":     {Tokens: []api.IdentityToken{{Name: "a}", Audience: "a"}}},
		"no audience":             {Tokens: []api.IdentityToken{{Name: "a"}}},
		"a label with its value":  {TokenLabels: []string{"team=a"}},
		"an unknown token":        {HeaderRules: rule(host, "A", "${token:a}")},
	} {
		wantCode(t, what, s.CheckAccess(t.Context(), tenant, &api.Access{}, asked), api.CodeInvalidRequest)
	}
	has := api.Access{Vault: &api.VaultAccess{Address: "https://vault.test"}}
	check(t, s.CheckAccess(t.Context(), tenant, &has, api.Access{AWS: &api.AWSAccess{Role: role}, Vault: &api.VaultAccess{}}))
	wants := s.Interceptor(Guest{Access: func() api.Access { return has }}).Wants
	if !wants("s3.amazonaws.com", 443) || wants("db.rds.amazonaws.com", 3306) || wants("vault.test", 443) {
		t.Errorf("the wrong connections are ended under %+v", has)
	}
}
