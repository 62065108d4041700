package chunkstore

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/internal/store"
)

// Duplicate stores a snapshot once more, as id. It sends no chunk, and the duplicate keeps the packs
// from collection whatever becomes of the original. It takes the steps of any upload.
func (cs *Store) Duplicate(ctx context.Context, l *Layout, id string) (err error) {
	if err := checkNames(id); err != nil {
		return err
	}
	u := cs.newUpload(l.tenant, id, l.key)
	defer func() {
		if err != nil {
			u.abandon(ctx, err)
		}
	}()
	object := objectKey(l.tenant, dataFolder, manifestName(u.attempt))
	manifest, err := encodeManifest(object, l.key, slices.Clone(l.files))
	if err != nil {
		return err
	}
	if err := u.write(ctx, uploading, l.packs); err != nil {
		return err
	}
	original := inBackground(func() (*record, error) { return cs.readRecord(ctx, l.object) })
	putErr := u.put(ctx, object, manifest)
	switch r, err := original(); {
	case err != nil:
		return err
	case putErr != nil:
		return putErr
	case r.State != stored:
		return fmt.Errorf("%s has been deleted: %w", l.object, store.ErrNotFound)
	}
	return u.write(ctx, stored, l.packs)
}

// DeleteAll is Delete for each of a tenant's snapshots whose id starts with prefix.
func (cs *Store) DeleteAll(ctx context.Context, tenant, prefix string) error {
	if err := checkNames(tenant, prefix); err != nil {
		return err
	}
	records, err := cs.store.List(ctx, objectKey(tenant, recordsFolder, prefix))
	for _, r := range records {
		if err == nil {
			err = cs.Delete(ctx, tenant, strings.TrimSuffix(path.Base(r.Key), "."+attemptOf(r.Key)))
		}
	}
	return err
}
