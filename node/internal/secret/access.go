package secret

import (
	"cmp"
	"context"
	"reflect"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/node/internal/identity"
	"github.com/kilnvm/kiln/node/internal/state"
)

// CheckAccess checks the credentials that were asked for, and puts them in a sandbox's settings.
// Those that are left out stay as they are.
func (s *Service) CheckAccess(ctx context.Context, tenant string, has *api.Access, asked api.Access) error {
	var errs [5]error
	if asked.HeaderRules != nil {
		has.HeaderRules, errs[0] = s.checkRules(ctx, tenant, asked.HeaderRules)
	}
	if asked.Tokens != nil {
		has.Tokens = append([]api.IdentityToken(nil), asked.Tokens...)
	}
	if asked.TokenLabels != nil {
		errs[4] = state.CheckLabelKeys(asked.TokenLabels)
		has.TokenLabels = append([]string(nil), asked.TokenLabels...)
	}
	errs[1] = replace(&has.AWS, asked.AWS, func(a *api.AWSAccess) error { return s.checkAWS(ctx, tenant, a) })
	errs[2] = replace(&has.Google, asked.Google, identity.CheckGoogle)
	errs[3] = replace(&has.Vault, asked.Vault, checkVault)
	return cmp.Or(cmp.Or(errs[:]...), identity.CheckTokens(asked.Tokens), checkTokensOf(*has))
}

// replace takes a setting that is empty for none. check may put it into its usual spelling.
func replace[T any](has **T, asked *T, check func(*T) error) error {
	switch {
	case asked == nil:
		return nil
	case reflect.ValueOf(*asked).IsZero():
		*has = nil
		return nil
	}
	*has = new(*asked)
	return check(*has)
}

// AddLogins sets the variables in which clients find what they need for the clouds and the Vault
// of a sandbox's settings. None holds a credential.
func AddLogins(env map[string]string, a api.Access) {
	set := func(name, value string) {
		if value != "" {
			env[name] = value
		}
	}
	trust := func(name string) { set(name, cmp.Or(env[name], "/"+protocol.BundleFile)) }
	if a.AWS != nil {
		trust("AWS_CA_BUNDLE")
		set("AWS_ACCESS_KEY_ID", "AKIAKILNPLACEHOLDER0")
		set("AWS_SECRET_ACCESS_KEY", placeholder("aws login"))
		set("AWS_REGION", a.AWS.Region)
		set("AWS_DEFAULT_REGION", a.AWS.Region)
	}
	if a.Google != nil {
		trust("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH")
		set("GOOGLE_APPLICATION_CREDENTIALS", GoogleFile)
		set("GOOGLE_OAUTH_ACCESS_TOKEN", googleLogin.Placeholder)
		set("CLOUDSDK_AUTH_ACCESS_TOKEN", googleLogin.Placeholder)
	}
	if a.Vault != nil {
		set("VAULT_ADDR", a.Vault.Address)
		set("VAULT_NAMESPACE", a.Vault.Namespace)
		set("VAULT_TOKEN", vaultLogin.Placeholder)
	}
}
