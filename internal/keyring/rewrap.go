package keyring

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
)

// InKMS lists the tenants whose keys are in Vault or in a cloud's KMS.
func (k *Keyring) InKMS() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(k.tenants)), func(tenant string) bool { return k.dataKeys(tenant) == nil })
}

// dataKeys returns nil for any other tenant.
func (k *Keyring) dataKeys(tenant string) *dataKeys {
	d, _ := k.source(tenant).(*dataKeys)
	return d
}

// Rewrap wraps each of a tenant's data keys by the latest version of its key in the KMS, and
// returns that version and their number. After a success, that version alone opens all.
// The tenant must be one of InKMS.
//
// inUse lists the IDs of the keys that the tenant's objects are under, so that the derived
// ones among them get wrapped too. It is called only if wrapping is possible.
func (k *Keyring) Rewrap(ctx context.Context, tenant string, inUse func() ([]string, error)) (version, count int, err error) {
	version, count, err = k.dataKeys(tenant).rewrap(ctx, inUse)
	return version, count, explain(ctx, tenant, err)
}

func (d *dataKeys) rewrap(ctx context.Context, inUse func() ([]string, error)) (latest, count int, err error) {
	keys, latest, err := d.prepare(ctx)
	if err != nil {
		return 0, 0, err
	}
	ids, err := inUse()
	if err != nil {
		return 0, 0, err
	}
	for _, id := range ids {
		if isDerived(id) && keys[id] == "" {
			keys[id] = ""
		}
	}
	news := wrappedKeys{}
	var failure error
	for _, id := range slices.Sorted(maps.Keys(keys)) {
		if versionOf(keys[id]) == latest {
			continue
		}
		_, secret, err := d.find(ctx, id)
		if err == nil {
			news[id], err = d.wrap(ctx, id, secret)
		}
		if err != nil {
			// One key that is locked must not keep the others under an old version.
			delete(news, id)
			failure = fmt.Errorf("the data key %.64q: %w", id, err)
		}
	}
	_, err = d.wrapped.add(ctx, news)
	return latest, len(keys), errors.Join(failure, err)
}

// Forget drops what the node holds of a deleted tenant's data keys.
func (k *Keyring) Forget(_ context.Context, tenant string) error {
	d := k.dataKeys(tenant)
	if d == nil {
		return nil
	}
	d.leases.clear()
	d.standing.admit()
	return d.wrapped.Copies.Write(tenant, nil)
}
