package secret

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
)

const (
	placeholderPrefix = "kiln_secret_"
	maxBindings       = 64
)

// placeholder depends on the name alone, so one that a process read before a
// snapshot holds in every copy of it, on any node, and through every rotation. It
// need not be hidden: the binding is what grants the secret.
func placeholder(name string) string {
	return fmt.Sprintf("%s%.14x", placeholderPrefix, sha256.Sum256([]byte("kiln placeholder 1 "+name)))
}

// WithPlaceholders returns a copy of env that has the bindings' variables.
func WithPlaceholders(env map[string]string, bindings []api.SecretBinding) map[string]string {
	merged := map[string]string{}
	maps.Copy(merged, env)
	for _, b := range bindings {
		merged[b.Env] = placeholder(b.Secret)
	}
	return merged
}

// Bind checks the bindings that were asked for, and returns them with the inherited
// ones whose variables they leave alone. It asks the store only about a secret that
// the node does not know.
func (s *Service) Bind(ctx context.Context, tenant string, inherited, asked []api.SecretBinding) ([]api.SecretBinding, error) {
	bindings := slices.Clone(inherited)
	taken := map[string]string{}
	for _, b := range asked {
		if err := checkName(b.Secret); err != nil {
			return nil, api.Errorf(api.CodeInvalidRequest, "%v", err)
		}
		if b.Env = cmp.Or(b.Env, strings.ReplaceAll(b.Secret, "-", "_")); !variablePattern.MatchString(b.Env) {
			return nil, api.Errorf(api.CodeInvalidRequest, "the secret %s needs a variable of letters, digits and _ that starts with no digit; write VARIABLE=%s", b.Secret, b.Secret)
		}
		if other, ok := taken[b.Env]; ok && other != b.Secret {
			return nil, api.Errorf(api.CodeInvalidRequest, "the secrets %s and %s are both bound to the variable %s", other, b.Secret, b.Env)
		}
		if e := s.lookup(tenant, b.Secret); e == nil || len(e.Hosts) == 0 {
			view, err := s.Get(ctx, tenant, b.Secret)
			if err != nil {
				return nil, err
			}
			if len(view.Hosts) == 0 {
				return nil, api.Errorf(api.CodeInvalidRequest, "the secret %s has no hosts, so no request could use it; set it again with some", b.Secret)
			}
		}
		taken[b.Env] = b.Secret
		bindings = append(slices.DeleteFunc(bindings, func(old api.SecretBinding) bool { return old.Env == b.Env }), b)
	}
	if len(bindings) > maxBindings {
		return nil, api.Errorf(api.CodeInvalidRequest, "a sandbox has at most %d secrets, with those that it inherits", maxBindings)
	}
	return bindings, nil
}

// Prepare readies the node for a guest, and returns the PEM certificate that the
// guest must trust. It asks the store only if the node has no copy of the CA, or
// briefly if it knows of no secret for a binding. It refuses a tenant whose key is disabled.
func (s *Service) Prepare(ctx context.Context, tenant string, bindings []api.SecretBinding) (string, error) {
	if err := s.CheckKey(tenant); err != nil {
		return "", err
	}
	ca, err := s.authority(ctx, tenant)
	if err != nil {
		return "", fmt.Errorf("get the tenant's certificate authority: %w", err)
	}
	unknown := func(b api.SecretBinding) bool { return s.lookup(tenant, b.Secret) == nil }
	if slices.ContainsFunc(bindings, unknown) {
		// A sandbox is worth starting without its secrets, which a refresh will bring.
		s.follow(tenant)
		brief, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		_ = s.sync(brief, tenant)
	}
	return ca.pem, nil
}
