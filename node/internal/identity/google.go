package identity

import (
	"context"
	"net/http"
	"regexp"
	"strings"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/google/externalaccount"

	"github.com/kilnvm/kiln/api"
)

const googleIAM = "//iam.googleapis.com/"

var (
	googleProvider = regexp.MustCompile(`^projects/\d+/locations/[\w-]+/workloadIdentityPools/[\w-]+/providers/[\w-]+$`)
	googleAccount  = regexp.MustCompile(`^([\w.-]+@[\w.-]+)?$`)
)

// CheckGoogle also takes a provider as Google's console shows it, with its host.
func CheckGoogle(a *api.GoogleAccess) error {
	a.Provider = strings.TrimPrefix(strings.TrimPrefix(a.Provider, "https:"), googleIAM)
	if !googleProvider.MatchString(a.Provider) || !googleAccount.MatchString(a.ServiceAccount) {
		return api.Errorf(api.CodeInvalidRequest, "google: a provider is written projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/PROVIDER, and a service account as its e-mail address")
	}
	return nil
}

// Google is the source of an access token, by token exchange.
func (w *Workload) Google(a api.GoogleAccess) Source {
	return w.trading("Google", "https:"+googleIAM+a.Provider, a, func(ctx context.Context, client *http.Client, token string, _ Claims) (Credential, error) {
		config := externalaccount.Config{
			Audience: googleIAM + a.Provider, SubjectTokenType: "urn:ietf:params:oauth:token-type:jwt", SubjectTokenSupplier: subjectToken(token),
			Scopes: []string{"https://www.googleapis.com/auth/cloud-platform"},
		}
		if a.ServiceAccount != "" {
			config.ServiceAccountImpersonationURL = "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts/" + a.ServiceAccount + ":generateAccessToken"
		}
		source, err := externalaccount.NewTokenSource(context.WithValue(ctx, oauth2.HTTPClient, client), config)
		if err != nil {
			return Credential{}, err
		}
		got, err := source.Token()
		if err != nil {
			return Credential{}, err
		}
		return Credential{Token: got.AccessToken, Expires: got.Expiry}, nil
	})
}

type subjectToken string

func (t subjectToken) SubjectToken(context.Context, externalaccount.SupplierOptions) (string, error) {
	return string(t), nil
}
