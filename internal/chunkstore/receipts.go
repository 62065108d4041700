package chunkstore

import (
	"context"
	"fmt"
)

// A receipt is an empty object by which a former owner says that it has dropped its copy.
// Its name has the epoch in which that node was the owner.
const receiptsPrefix = "receipts/"

func receiptsOf(tenant, id string) string { return receiptsPrefix + tenant + "/" + id + "." }

// AddReceipt writes the receipt for one epoch of an ownership record.
func (cs *Store) AddReceipt(ctx context.Context, tenant, id string, epoch uint64) error {
	if err := checkNames(tenant, id); err != nil {
		return err
	}
	return cs.store.Put(ctx, fmt.Sprint(receiptsOf(tenant, id), epoch), nil)
}

// HasReceipts reports that there is one for each epoch from 1 to last.
func (cs *Store) HasReceipts(ctx context.Context, tenant, id string, last uint64) (bool, error) {
	objects, err := cs.store.List(ctx, receiptsOf(tenant, id))
	found := map[string]bool{}
	for _, object := range objects {
		found[object.Key] = true
	}
	for last > 0 && found[fmt.Sprint(receiptsOf(tenant, id), last)] {
		last--
	}
	return last == 0, err
}

// DeleteReceipts removes all those of an ownership record.
func (cs *Store) DeleteReceipts(ctx context.Context, tenant, id string) error {
	return cs.removeAll(ctx, receiptsOf(tenant, id))
}
