package chunkstore

import (
	"context"
	"path"
	"strings"
)

// An Inventory names what a store has records of for one tenant.
type Inventory struct {
	Snapshots, Sandboxes map[string]bool
}

// Inventory goes by listings alone, and so needs no key.
func (cs *Store) Inventory(ctx context.Context, tenant string) (Inventory, error) {
	found := Inventory{map[string]bool{}, map[string]bool{}}
	records, err := cs.store.List(ctx, objectKey(tenant, recordsFolder, ""))
	if err != nil {
		return found, err
	}
	for _, record := range records {
		found.Snapshots[strings.TrimSuffix(path.Base(record.Key), "."+attemptOf(record.Key))] = true
	}
	owners, err := cs.store.List(ctx, objectKey(tenant, ownersFolder, ""))
	for _, owner := range owners {
		found.Sandboxes[path.Base(owner.Key)] = true
	}
	return found, err
}
