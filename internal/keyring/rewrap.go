package keyring

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
)

// InVault lists the tenants whose keys are in Vault.
func (k *Keyring) InVault() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(k.tenants)), func(tenant string) bool { return k.vault(tenant) == nil })
}

func (k *Keyring) vault(tenant string) *vault {
	v, _ := k.tenants[tenant].source.(*vault)
	return v
}

// Rewrap wraps each of a tenant's data keys by the latest version of its transit key, and
// returns that version and their number. After a success, that version alone opens all.
// The tenant must be one of InVault.
//
// inUse lists the IDs of the keys that the tenant's objects are under, so that the derived
// ones among them get wrapped too. It is called only if wrapping is possible.
func (k *Keyring) Rewrap(ctx context.Context, tenant string, inUse func() ([]string, error)) (version, count int, err error) {
	version, count, err = k.vault(tenant).rewrap(ctx, inUse)
	return version, count, explain(ctx, tenant, err)
}

func (v *vault) rewrap(ctx context.Context, inUse func() ([]string, error)) (latest, count int, err error) {
	keys, latest, err := v.prepare(ctx)
	if err != nil {
		return 0, 0, err
	}
	ids, err := inUse()
	if err != nil {
		return 0, 0, err
	}
	for _, id := range ids {
		if _, _, derived := parseVersion(id); derived && keys[id] == "" {
			keys[id] = ""
		}
	}
	news := wrappedKeys{}
	var failure error
	for _, id := range slices.Sorted(maps.Keys(keys)) {
		if version, _, _ := parseVersion(keys[id]); version == latest {
			continue
		}
		_, secret, err := v.find(ctx, id)
		if err == nil {
			news[id], _, err = v.transit.wrap(ctx, id, secret)
		}
		if err != nil {
			// One key that is locked must not keep the others under an old version.
			delete(news, id)
			failure = fmt.Errorf("the data key %.64q: %w", id, err)
		}
	}
	_, err = v.wrapped.add(ctx, news)
	return latest, len(keys), errors.Join(failure, err)
}

// Forget drops what the node holds of a deleted tenant's data keys.
func (k *Keyring) Forget(_ context.Context, tenant string) error {
	v := k.vault(tenant)
	if v == nil {
		return nil
	}
	v.leases.Clear()
	return v.wrapped.Copies.Write(tenant, nil)
}
