package tenancy

import (
	"context"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy/auth"
)

// The keys that expire are counted apart from the others, for a tenant and for each principal.
const maxExpiring, maxExpiringEach = 10_000, 1000

// SignOn makes a key like model, which has a principal and expires. It returns it with its secret.
func (r *Registry) SignOn(ctx context.Context, model state.Key) (api.Key, error) {
	r.Await(ctx, model.Tenant)
	secret, key := auth.NewKey()
	model.Hash, model.CreatedAt = key.Hash, r.db.Now().UTC()
	err := r.save(func() (edit, error) {
		switch t := r.Record(model.Tenant); {
		case t.Name == "" || t.Deleting:
			return edit{}, api.Errorf(api.CodeForbidden, "your role is in the tenant %s, which does not exist; the operator makes it with `kiln tenant create`", model.Tenant)
		case t.Suspended:
			return edit{}, suspended(t.Name)
		}
		return r.addExpiring(&model)
	})
	view := model.View()
	view.Secret = secret
	return view, err
}

// addExpiring also clears away the keys that have expired, so that nothing else need.
func (r *Registry) addExpiring(key *state.Key) (edit, error) {
	keys, err := r.allKeys()
	e, now := edit{newKey: key}, r.db.Now()
	var tenants, own int
	for _, other := range keys {
		switch {
		case other.Expired(now):
			e.revoked = append(e.revoked, other)
		case other.Principal != nil && other.Tenant == key.Tenant:
			if tenants++; other.Principal.Issuer == key.Principal.Issuer && other.Principal.Subject == key.Principal.Subject {
				own++
			}
		}
	}
	if tenants >= maxExpiring || own >= maxExpiringEach {
		return e, api.Errorf(api.CodeLimitReached, "a tenant has at most %d keys from sign-ons at once, and one subject %d; end some with `kiln logout`, or shorten key_lifetime", maxExpiring, maxExpiringEach)
	}
	return e, err
}

// SignOff revokes the key of a sign-on, whatever its scope, and returns it. It leaves any other alone.
func (r *Registry) SignOff(ctx context.Context, secret string) (*state.Key, error) {
	r.catchUpFor(ctx, secret, "")
	key, err := auth.Check(r.key, secret)
	if err != nil {
		return nil, err
	}
	if key.Principal == nil {
		return key, api.Errorf(api.CodeInvalidRequest, "this key is not from a sign-on; `kiln key revoke` ends it")
	}
	return key, r.save(func() (edit, error) { return edit{revoked: []*state.Key{key}}, nil })
}

func expired() error {
	return api.Errorf(api.CodeUnauthorized, "the key of this sign-on has expired; sign in again, as with `kiln login`")
}
