package tenancy

import (
	"fmt"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy/auth"
)

// maxKeys bounds a tenant's keys, since it can make its own.
const maxKeys = 1000

// canSee reports whether a key exists for the caller.
func canSee(caller, key *state.Key) bool {
	return caller.Operator || key.Tenant == caller.Tenant && !key.Operator
}

// Keys lists the keys of the caller's tenant, oldest first.
func (r *Registry) Keys(caller *state.Key) ([]api.Key, error) {
	keys, err := r.allKeys()
	list := []api.Key{}
	for _, key := range keys {
		if key.Tenant == caller.Tenant && canSee(caller, key) && !key.Expired(r.db.Now()) {
			list = append(list, key.View())
		}
	}
	slices.SortStableFunc(list, func(a, b api.Key) int { return a.CreatedAt.Compare(b.CreatedAt) })
	return list, err
}

// CreateKey makes a key of the caller's tenant, and returns it with its secret.
func (r *Registry) CreateKey(caller *state.Key, request api.CreateKeyRequest) (api.Key, error) {
	secret, key := auth.NewKey()
	key.Name, key.Tenant, key.CreatedAt, key.CreatedBy = request.Name, caller.Tenant, r.db.Now().UTC(), caller.ID()
	key.Operator, key.ReadOnly = request.Scope == api.ScopeOperator, request.Scope == api.ScopeReadOnly
	switch {
	case key.Operator && !caller.Operator:
		return api.Key{}, api.Errorf(api.CodeForbidden, "only an operator can make an operator's key")
	case key.Operator && key.Tenant != state.DefaultTenant:
		return api.Key{}, api.Errorf(api.CodeInvalidRequest, "an operator's key reaches every tenant, so it cannot be %s's; choose another scope, or name no tenant", key.Tenant)
	case auth.IsAdminKey(&key):
		return api.Key{}, api.Errorf(api.CodeInvalidRequest, "the name %q is for the key in admin.key; choose another", key.Name)
	case auth.IsConfiguredKey(&key):
		return api.Key{}, api.Errorf(api.CodeInvalidRequest, "the name %q is for the key of operator_key_sha256; choose another", key.Name)
	}
	err := r.save(func() (edit, error) {
		if err := r.mayMakeKey(caller); err != nil || caller.Principal == nil || !caller.Principal.Workload {
			return edit{newKey: &key}, err
		}
		// A program's short-lived token must not become a lasting key.
		key.Principal, key.ExpiresAt = caller.Principal, caller.ExpiresAt
		return r.addExpiring(&key)
	})
	if err != nil {
		return api.Key{}, err
	}
	view := key.View()
	view.Secret = secret
	return view, nil
}

func (r *Registry) mayMakeKey(caller *state.Key) error {
	// A key that is being revoked must not leave an heir after the revocation has returned.
	if maker, err := r.key(caller.Hash); err != nil {
		return err
	} else if maker == nil {
		return revoked()
	}
	keys, err := r.allKeys()
	others := slices.DeleteFunc(keys, func(key *state.Key) bool {
		return key.Tenant != caller.Tenant || !canSee(caller, key) || key.Node != "" || key.Principal != nil
	})
	if len(others) >= maxKeys {
		return api.Errorf(api.CodeLimitReached, "a tenant has at most %d keys; revoke one", maxKeys)
	}
	return err
}

func revoked() error { return api.Errorf(api.CodeUnauthorized, "the API key has been revoked") }

// RevokeKey deletes a key and ends its calls. An operator may name any tenant's.
func (r *Registry) RevokeKey(caller *state.Key, id string) error {
	return r.save(func() (edit, error) {
		key, err := r.revocable(caller, id)
		return edit{revoked: []*state.Key{key}}, err
	})
}

func (r *Registry) revocable(caller *state.Key, id string) (*state.Key, error) {
	keys, err := r.allKeys()
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(keys, func(key *state.Key) bool { return key.ID() == id && canSee(caller, key) })
	if i < 0 {
		// What was given is not repeated, since it may be a key in place of its id.
		return nil, api.Errorf(api.CodeKeyNotFound, "no key has that id; `kiln key ls` lists them")
	}
	key, where := keys[i], ""
	if key.Node != "" {
		where = fmt.Sprintf(" (it is node %s's, and `kiln cluster remove` revokes that of a node that is gone)", key.Node)
	}
	if auth.IsAdminKey(key) {
		return nil, api.Errorf(api.CodeForbidden, "this is the key in admin.key, which the next start would take in again; to replace it, delete that file and restart the node%s", where)
	}
	if auth.IsConfiguredKey(key) {
		return nil, api.Errorf(api.CodeForbidden, "this is the key of operator_key_sha256, which the next start would take in again; change that setting to replace it%s", where)
	}
	return key, nil
}

// endCalls ends those of keys that have been revoked.
func (r *Registry) endCalls(hashes ...string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, a := range r.accounts {
		for call := range a.calls {
			if slices.Contains(hashes, call.Key.Hash) {
				call.cancel(revoked())
			}
		}
	}
}
