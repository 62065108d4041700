package chunkstore

import (
	"context"

	"github.com/kilnvm/kiln/internal/store"
)

// Purge removes every object under a tenant's prefix, whoever wrote it, and the old
// versions that a bucket keeps of them. It needs no key. The caller must first
// have stopped the tenant's uploads.
func (cs *Store) Purge(ctx context.Context, tenant string) error {
	if err := checkNames(tenant); err != nil {
		return err
	}
	// Whatever leads to data goes before the data, so that nobody finds half a snapshot.
	for _, prefix := range []string{objectKey(tenant, ownersFolder, ""), objectKey(tenant, recordsFolder, ""), tenantsPrefix + tenant + "/", receiptsPrefix + tenant + "/"} {
		if err := cs.removeAll(ctx, prefix); err != nil {
			return err
		}
	}
	if err := cs.purgeHoldings(ctx, tenant); err != nil {
		return err
	}
	return store.Erase(ctx, cs.store, tenantsPrefix+tenant+"/")
}

func (cs *Store) removeAll(ctx context.Context, prefix string) error {
	objects, err := cs.store.List(ctx, prefix)
	if err != nil {
		return err
	}
	return (&collector{Store: cs}).remove(ctx, objects, nil)
}
