package chunkstore

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/internal/store"
)

// maxRelists bounds a collector's wait for a listing in which nothing has died.
const maxRelists = 10

// Collect removes the data that no snapshot or living upload uses, and returns
// the number of bytes removed. It needs no key, and is safe beside every other
// call in any process. When collectors overlap, one may yield to another and
// leave some garbage for the next call.
//
// A damaged record hides what it pins, so its tenant is skipped, with ErrDamaged,
// until that snapshot is deleted or uploaded again.
func (cs *Store) Collect(ctx context.Context) (freed int64, err error) {
	return cs.collect(ctx, tenantsPrefix)
}

// collect is Collect for the tenants under a prefix. Those that it leaves unfinished
// are marked dirty.
func (cs *Store) collect(ctx context.Context, prefix string) (freed int64, err error) {
	objects, err := cs.store.List(ctx, prefix)
	if err != nil {
		return 0, err
	}
	tenants := map[string]map[string][]store.Object{}
	for _, object := range objects {
		if parts := strings.Split(object.Key, "/"); len(parts) == 4 {
			tenant, folder := parts[1], parts[2]
			if tenants[tenant] == nil {
				tenants[tenant] = map[string][]store.Object{}
			}
			tenants[tenant][folder] = append(tenants[tenant][folder], object)
		}
	}
	var failures []error
	for _, tenant := range slices.Sorted(maps.Keys(tenants)) {
		c := &collector{Store: cs, tenant: tenant, seen: map[string]bool{}, pinned: map[string]bool{}}
		err := c.run(ctx, tenants[tenant])
		freed += c.freed.Load()
		if err != nil || c.yielded {
			cs.dirty.Store(tenant, nil)
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("collect for tenant %s: %w", tenant, err))
			if !unusable(err) {
				break
			}
		}
	}
	return freed, errors.Join(failures...)
}

// A collector makes one pass over one tenant.
//
// A listing is not a view of one instant: it can miss an upload's new record, and
// then find the upload's base deleted. But an upload uses a base only if its own
// record was written before the base died. So a listing that starts after the
// death was seen has the heir, and the collector lists until it sees no new death.
// That leaves a record that dies and is removed, unseen, during a listing. So a
// collector puts up a flag before it lists, and trusts the result only if the flag
// is still there; and whoever removes records takes down all flags first.
type collector struct {
	*Store
	tenant string
	freed  atomic.Int64
	// yielded means that other collectors or deletions kept this one from its work.
	yielded bool

	mu   sync.Mutex      // guards the rest while records are read
	seen map[string]bool // records
	dead []store.Object
	// pinned has names of data, and attempts all of whose data is pinned.
	pinned map[string]bool
}

func (c *collector) run(ctx context.Context, folders map[string][]store.Object) error {
	if err := c.mark(ctx, folders[recordsFolder]); err != nil {
		return err
	}
	garbage := c.unpinned(folders[dataFolder])
	if len(garbage) == 0 && len(c.dead) == 0 {
		return c.remove(ctx, folders[collectorsFolder], nil)
	}
	flag := objectKey(c.tenant, collectorsFolder, randomName())
	if err := c.store.Put(ctx, flag, wrap(flag, stamp{Format: format}, nil, nil)); err != nil {
		return err
	}
	if settled, err := c.settle(ctx); errors.Is(err, store.ErrUnavailable) {
		return err // the next collector takes the flag down
	} else if !settled {
		c.yielded = true
		return errors.Join(err, c.store.Delete(ctx, flag))
	}
	flags, err := c.store.List(ctx, objectKey(c.tenant, collectorsFolder, ""))
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(flags, func(o store.Object) bool { return o.Key == flag }) {
		c.yielded = true
		return nil
	}
	if err := c.remove(ctx, flags, nil); err != nil {
		return err
	}
	return c.remove(ctx, append(c.unpinned(garbage), c.dead...), &c.freed)
}

// settle marks from fresh listings until one shows no new death.
func (c *collector) settle(ctx context.Context) (bool, error) {
	for range maxRelists {
		deaths := len(c.dead)
		records, err := c.store.List(ctx, objectKey(c.tenant, recordsFolder, ""))
		if err == nil {
			err = c.mark(ctx, records)
		}
		if err != nil || len(c.dead) == deaths {
			return err == nil, err
		}
	}
	return false, nil
}

// mark reads the records not yet seen. Once is enough: a record's pins only shrink.
func (c *collector) mark(ctx context.Context, records []store.Object) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(lookups)
	for _, object := range records {
		if c.seen[object.Key] {
			continue
		}
		c.seen[object.Key] = true
		group.Go(func() error {
			r, err := c.readRecord(ctx, object.Key)
			if err != nil {
				return err
			}
			if r.State == uploading && time.Since(object.Modified) >= c.AbandonAfter {
				// Of this write and the upload's commit, only one can succeed.
				_, err := c.swap(ctx, object.Key, tombstone(object.Key), r.version)
				if err == nil {
					r.State = deleted
				} else if !errors.Is(err, store.ErrConflict) {
					return err
				}
			}
			c.note(object, r)
			return nil
		})
	}
	return group.Wait()
}

func (c *collector) note(object store.Object, r *record) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch r.State {
	case deleted:
		c.dead = append(c.dead, object)
		return
	case uploading:
		c.pinned[attemptOf(object.Key)] = true
	case stored:
		c.pinned[manifestName(attemptOf(object.Key))] = true
	}
	for _, name := range r.Packs {
		c.pinned[name] = true
	}
}

func (c *collector) unpinned(data []store.Object) []store.Object {
	return slices.DeleteFunc(data, func(object store.Object) bool {
		name := object.Key[strings.LastIndexByte(object.Key, '/')+1:]
		attempt, _, _ := strings.Cut(name, ".")
		return c.pinned[name] || c.pinned[attempt]
	})
}

// remove deletes objects, and adds their sizes to freed if that is not nil.
func (c *collector) remove(ctx context.Context, objects []store.Object, freed *atomic.Int64) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(lookups)
	for _, object := range objects {
		group.Go(func() error {
			err := c.store.Delete(ctx, object.Key)
			if err == nil && freed != nil {
				freed.Add(object.Size)
			}
			return err
		})
	}
	return group.Wait()
}
