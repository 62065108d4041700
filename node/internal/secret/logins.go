package secret

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/identity"
)

// A guest uses a login to Google or Vault as it does a secret. No secret's name has a space, so
// none has their placeholders.
var (
	googleLogin = api.Secret{Name: "of the login to Google", Placeholder: placeholder("google login"), Headers: []string{"Authorization"}}
	vaultLogin  = api.Secret{Name: "of the login to Vault", Placeholder: placeholder("vault login"), Headers: []string{"Authorization", "X-Vault-Token"}}
)

func isGoogles(a *api.GoogleAccess, host string) bool {
	return a != nil && covers("*.googleapis.com", host)
}

func isVaults(a *api.VaultAccess, host string, port uint16) bool {
	if a == nil {
		return false
	}
	address, err := url.Parse(a.Address)
	return err == nil && plainHost(address.Hostname()) == host && cmp.Or(address.Port(), "443") == strconv.Itoa(int(port))
}

func checkVault(a *api.VaultAccess) error {
	address, err := identity.CheckVault(a)
	if err == nil {
		_, err = cleanHosts([]string{address.Hostname()})
	}
	if err != nil {
		return api.Errorf(api.CodeInvalidRequest, "vault: %v", err)
	}
	return nil
}

func (x *exchange) injectLogins(r *http.Request) error {
	var login api.Secret
	var source identity.Source
	switch a := x.access; {
	case isVaults(a.Vault, x.route.Host, x.route.Port):
		login, source = vaultLogin, x.Workload.Vault(*a.Vault)
	case isGoogles(a.Google, x.route.Host):
		login, source = googleLogin, x.Workload.Google(*a.Google)
	default:
		return nil
	}
	x.hide(source) // a server may echo what an earlier request sent
	return x.substitute(r.Header, login, func() (string, error) { return x.use(r.Context(), source) })
}

// use returns a token that is to be sent, and so must be masked.
func (x *exchange) use(ctx context.Context, source identity.Source) (string, error) {
	c, err := x.obtain(ctx, source)
	x.hide(source)
	return c.Token, err
}

func (x *exchange) obtain(ctx context.Context, source identity.Source) (identity.Credential, error) {
	c, err := source.Get(ctx)
	if err != nil {
		return c, refuse(http.StatusServiceUnavailable, "%v", err)
	}
	return c, nil
}

func (x *exchange) hide(source identity.Source) {
	for _, token := range source.Recent() {
		x.hidden.Add(token)
	}
}

// GoogleFile is where Google's libraries find GoogleCredentials in a guest.
const GoogleFile = "/run/kiln-google.json"

// GoogleCredentials has those libraries trade the placeholder for an access token.
var GoogleCredentials = fmt.Sprintf(`{"type":"authorized_user","client_id":"kiln","client_secret":"kiln","refresh_token":%q}`, googleLogin.Placeholder)

// answerForGoogle ends that trade at the node, with the placeholder again. It reports whether it has.
func (x *exchange) answerForGoogle(w http.ResponseWriter, r *http.Request) bool {
	if x.access.Google == nil || x.route.Host != "oauth2.googleapis.com" || r.Method != http.MethodPost || r.URL.Path != "/token" {
		return false
	}
	start, _ := io.ReadAll(io.LimitReader(r.Body, 4<<10)) // an error shows again when the rest is read
	if !bytes.Contains(start, []byte(googleLogin.Placeholder)) {
		r.Body = io.NopCloser(io.MultiReader(bytes.NewReader(start), r.Body))
		return false
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = fmt.Fprintf(w, `{"access_token":%q,"token_type":"Bearer","expires_in":3600}`, googleLogin.Placeholder)
	return true
}
