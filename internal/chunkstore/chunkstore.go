// Package chunkstore keeps snapshots, and the ownership of sandboxes, in a store.
//
// Files are cut into 4 KiB chunks. An upload compresses and seals the chunks that
// no base has into packs, writes a manifest that says where every chunk is, and
// commits by one conditional write to its record. Records list their packs in
// the clear, so collecting garbage takes no key. docs/store.md has the formats
// and the argument that collection is safe.
package chunkstore

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
)

// format is the version of every object's encoding.
const format = 1

// ErrDamaged marks an object that is missing, altered, or not the one that was
// written under its name.
var ErrDamaged = errors.New("an object in the store is damaged")

func damaged(object string, cause error) error {
	// The cause is not wrapped: a lost pack must not look like an unknown snapshot.
	return fmt.Errorf("%w: %s: %s", ErrDamaged, object, cause.Error())
}

// A Store is safe for concurrent use, and any number may share an object store.
type Store struct {
	// AbandonAfter is how long an upload may be silent before Collect ends it.
	// New sets it to an hour. Too short a time fails uploads, but loses nothing.
	AbandonAfter time.Duration

	store store.Store
	keys  *keyring.Keyring
	// packBytes is the size at which a pack is closed.
	packBytes int
	// dirty holds, as keys, the tenants in which a Sweeper has garbage to look for.
	dirty sync.Map
}

// New returns the chunk store in s. With nil keys, every tenant stores in the clear.
func New(s store.Store, keys *keyring.Keyring) *Store {
	return &Store{AbandonAfter: time.Hour, store: s, keys: keys, packBytes: 8 << 20}
}

// A Base is another snapshot of the same tenant that is likely to share content.
type Base struct {
	ID string
	// Dir is the base's local folder, if it has one. Its files are trusted to be
	// the ones that were uploaded under ID.
	Dir string
}

// The folders of a tenant.
const (
	recordsFolder    = "snapshots"
	dataFolder       = "data"
	ownersFolder     = "owners"
	collectorsFolder = "collectors"
)

const tenantsPrefix = "tenants/"

func objectKey(tenant, folder, name string) string {
	return tenantsPrefix + tenant + "/" + folder + "/" + name
}

func checkNames(names ...string) error {
	for _, name := range names {
		if !store.ValidName(name) || len(name) > 200 {
			return fmt.Errorf("%q cannot name a tenant, snapshot or sandbox in the store: use up to 200 letters, digits, '.', '_' and '-'", name)
		}
	}
	return nil
}

// Has reports whether a snapshot was uploaded and not deleted. It authenticates
// the snapshot's record, so it needs the tenant's key, but it reads no data.
func (cs *Store) Has(ctx context.Context, tenant, id string) (bool, error) {
	_, err := cs.find(ctx, tenant, id)
	if errors.Is(err, store.ErrNotFound) {
		return false, nil
	}
	return err == nil, err
}

// Delete ends a snapshot and any upload of it. It needs no key and works however
// damaged the snapshot is. Collect frees the space.
func (cs *Store) Delete(ctx context.Context, tenant, id string) error {
	objects, err := cs.listRecords(ctx, tenant, id)
	if err != nil {
		return err
	}
	defer cs.dirty.Store(tenant, nil)
	for _, object := range objects {
		if err := cs.store.Put(ctx, object, tombstone(object)); err != nil {
			return err
		}
	}
	return nil
}
