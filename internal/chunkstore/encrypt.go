package chunkstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
)

// byKey lists a tenant's records and ownership records by the ID of the key that each says
// it is under. It needs no key, and passes over what is damaged.
func (cs *Store) byKey(ctx context.Context, tenant string) (map[string][]string, error) {
	records, err := cs.store.List(ctx, objectKey(tenant, recordsFolder, ""))
	if err != nil {
		return nil, err
	}
	owners, err := cs.store.List(ctx, objectKey(tenant, ownersFolder, ""))
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	objects := map[string][]string{}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(lookups)
	for _, object := range slices.Concat(records, owners) {
		group.Go(func() error {
			var s stamp
			data, _, err := cs.store.Get(ctx, object.Key)
			if err == nil {
				_, err = unwrap(object.Key, data, &s)
			}
			if err != nil && !unusable(err) {
				return err
			}
			mu.Lock()
			defer mu.Unlock()
			if s.Key != "" {
				objects[s.Key] = append(objects[s.Key], object.Key)
			}
			return nil
		})
	}
	return objects, group.Wait()
}

// KeysInUse lists the IDs of the keys that a tenant's objects are under.
func (cs *Store) KeysInUse(ctx context.Context, tenant string) ([]string, error) {
	objects, err := cs.byKey(ctx, tenant)
	return slices.Collect(maps.Keys(objects)), err
}

// Tenants lists those that have anything in the store.
func (cs *Store) Tenants(ctx context.Context) (tenants []string, err error) {
	objects, err := cs.store.List(ctx, tenantsPrefix)
	for _, object := range objects {
		tenants = append(tenants, strings.Split(object.Key, "/")[1])
	}
	return slices.Compact(tenants), err
}

// Encrypt puts what a tenant has in the clear under its key, and returns the number of
// snapshots and ownership records that it found so. It does nothing unless the tenant has
// a key and may read such objects. It is safe beside every other call.
//
// Up to two snapshots at a time pass through scratch, a folder that Encrypt makes and
// removes. It fails if room does, before any of them.
func (cs *Store) Encrypt(ctx context.Context, tenant, scratch string, room func() error) (found int, err error) {
	if _, err := cs.keys.Find(ctx, tenant, keyring.ClearID); !cs.keys.Has(tenant) || errors.Is(err, keyring.ErrKey) {
		return 0, nil
	}
	objects, err := cs.byKey(ctx, tenant)
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(scratch)
	e := encrypter{Store: cs, tenant: tenant, scratch: scratch, done: map[string]string{}}
	var records []*record
	var failure error
	note := func(object string, err error) {
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			failure = cmp.Or(failure, fmt.Errorf("encrypt %s: %w", object, err))
		}
	}
	for _, object := range objects[keyring.ClearID] {
		if path.Base(path.Dir(object)) == ownersFolder {
			found++
			note(object, e.owner(ctx, path.Base(object)))
		} else if r, err := cs.readRecord(ctx, object); err != nil {
			return found, err
		} else if r.State == stored {
			records = append(records, r)
		}
	}
	// A template comes before those that build on it, and they come together.
	slices.SortFunc(records, func(a, b *record) int {
		x, y := a.sources(), b.sources()
		return cmp.Or(cmp.Compare(x[0], y[0]), cmp.Compare(len(x), len(y)))
	})
	for _, r := range records {
		if err := cmp.Or(ctx.Err(), room()); err != nil {
			return found, err
		}
		found++
		note(r.envelope.object, e.snapshot(ctx, r))
	}
	if len(records) > 0 {
		_, err = cs.collect(ctx, tenantsPrefix+tenant+"/")
	}
	return found, cmp.Or(failure, err)
}

// sources lists the attempts that wrote a record's packs, and last its own.
func (r *record) sources() (attempts []string) {
	for _, pack := range append(slices.Clip(r.Packs), attemptOf(r.envelope.object)) {
		if attempt, _, _ := strings.Cut(pack, "."); !slices.Contains(attempts, attempt) {
			attempts = append(attempts, attempt)
		}
	}
	return attempts
}

// An encrypter makes one pass over one tenant.
type encrypter struct {
	*Store
	tenant, scratch string
	done            map[string]string // the ids of snapshots, by their attempts in the clear
	last            Base
}

func (e *encrypter) owner(ctx context.Context, sandbox string) error {
	o, err := e.Owner(ctx, e.tenant, sandbox)
	if err == nil {
		err = e.SetOwner(ctx, sandbox, o)
	}
	if errors.Is(err, store.ErrConflict) {
		return nil // its node has written it anew
	}
	return err
}

// snapshot uploads r's snapshot again, sharing chunks as it did, and then deletes r.
func (e *encrypter) snapshot(ctx context.Context, r *record) error {
	object := r.envelope.object
	this := Base{ID: strings.TrimSuffix(path.Base(object), path.Ext(object)), Dir: filepath.Join(e.scratch, attemptOf(object))}
	key, err := e.keys.Current(ctx, e.tenant)
	if err := errors.Join(err, os.MkdirAll(this.Dir, 0o700)); err != nil {
		return err
	}
	if err := e.Download(ctx, e.tenant, this.ID, this.Dir, e.last); err != nil {
		return err
	}
	bases := []Base{e.last}
	for _, attempt := range r.sources() {
		if id := e.done[attempt]; id != e.last.ID {
			bases = append(bases, Base{ID: id})
		}
	}
	u := e.newUpload(e.tenant, this.ID, key)
	// A deletion that began before this upload's record was written has missed it.
	u.stillWanted = func() error {
		now, err := e.readRecord(ctx, object)
		if err == nil && now.State != stored {
			err = store.ErrNotFound
		}
		return err
	}
	if err := u.run(ctx, this.Dir, bases); err != nil {
		u.abandon(ctx, err)
		return errors.Join(err, os.RemoveAll(this.Dir))
	}
	err = errors.Join(os.RemoveAll(e.last.Dir), e.store.Put(ctx, object, tombstone(object)))
	e.last, e.done[attemptOf(object)] = this, this.ID
	return err
}
