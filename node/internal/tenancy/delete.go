package tenancy

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/fleet/kv"
	"github.com/kilnvm/kiln/node/internal/state"
)

// retryAfter is the wait between attempts to finish a deletion.
const retryAfter = 2 * time.Second

// Delete shuts a tenant out for good, and leaves the rest to FinishDeletions.
func (r *Registry) Delete(name string) (api.Tenant, error) {
	return r.change(name, func(t *state.Tenant) error {
		t.Deleting = true
		return nil
	})
}

// A Purge removes one kind of a tenant's things. It must be safe to repeat.
type Purge func(ctx context.Context, tenant string) error

// FinishDeletions finishes deletions until ctx ends, those that an earlier process began too.
// It repeats the purges, in order, until all succeed with nothing else under way.
func (r *Registry) FinishDeletions(ctx context.Context, log *slog.Logger, purges ...Purge) {
	for {
		var retry <-chan time.Time
		var reaping sync.WaitGroup
		for _, t := range r.List() {
			if t.State != api.TenantDeleting {
				continue
			}
			retry = time.After(retryAfter)
			reaping.Go(func() {
				if err := r.finishDeletion(ctx, t.Name, purges); err == nil {
					log.Info("tenant deleted", "tenant", t.Name)
				} else if ctx.Err() == nil && err.Error() != t.Delay {
					if !errors.Is(err, errOthers) {
						log.Warn("a tenant is not yet deleted; trying again", "tenant", t.Name, "error", err)
					}
					r.mu.Lock()
					defer r.mu.Unlock()
					r.accounts[t.Name].delay = err.Error()
				}
			})
		}
		reaping.Wait()
		select {
		case <-r.doomed:
		case <-retry:
		case <-ctx.Done():
			return
		}
	}
}

func (r *Registry) finishDeletion(ctx context.Context, name string, purges []Purge) error {
	// A request or build that is still winding down may add something behind the
	// purges. They run regardless, since deleting a sandbox is what ends its operations.
	r.mu.Lock()
	a := r.accounts[name]
	quiet := len(a.calls) == 0 && a.used.Builds == 0
	r.mu.Unlock()
	for _, purge := range purges {
		if err := purge(ctx, name); err != nil {
			return err
		}
	}
	if !quiet {
		return errors.New("some of its requests are still ending")
	}
	if r.fleet != nil {
		return r.finishDeletionInFleet(ctx, name)
	}
	return r.forget(name)
}

// forget drops the node's record of a tenant that has nothing left.
func (r *Registry) forget(name string) error {
	r.changing.Lock()
	defer r.changing.Unlock()
	if err := r.db.DeleteTenant(name); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.accounts, name)
	return nil
}

// finishDeletionInFleet follows the purges of this node's own things. Whichever node gets there
// first then clears the store, and frees the name.
func (r *Registry) finishDeletionInFleet(ctx context.Context, name string) error {
	f, doomed := r.fleet, r.Record(name)
	gone := func() bool {
		current, err := kv.Get[state.Tenant](f.Records, tenantPrefix+name)
		return err == nil && !isSameTenant(doomed, current)
	}
	if !gone() {
		if err := r.othersHaveStopped(name); err != nil {
			return err
		}
		err := f.Locks.Do(ctx, "purge-"+name, gone, func(ctx context.Context) error {
			if err := f.Records.Sync(ctx); err != nil || gone() {
				return err
			}
			if err := f.Purge(ctx, name); err != nil {
				return err
			}
			return f.Records.Change(func() (kv.Changes, error) {
				if gone() {
					return nil, nil
				}
				return r.removalChanges(name)
			})
		})
		if err != nil {
			return err
		}
	}
	if err := r.forget(name); err != nil {
		return err
	}
	r.mu.Lock()
	delete(f.doomedAt, name)
	r.mu.Unlock()
	f.logCopy(f.Records.Renotify(tenantPrefix + name))
	return nil
}

// othersHaveStopped waits until each node that reaches the store has had time to look at
// it, and none reports that it holds anything.
func (r *Registry) othersHaveStopped(name string) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	f := r.fleet
	if f.doomedAt[name].IsZero() {
		f.doomedAt[name] = time.Now()
	}
	if time.Since(f.doomedAt[name]) < 2*f.Records.Every || r.accounts[name].elsewhere != (api.Holdings{}) {
		return errOthers
	}
	return nil
}

var errOthers = errors.New("the other nodes are still deleting what they have of it")

// removalChanges removes a tenant with its keys.
func (r *Registry) removalChanges(name string) (kv.Changes, error) {
	changes := kv.Changes{tenantPrefix + name: nil}
	keys, err := r.allKeys()
	for _, key := range keys {
		if key.Tenant == name {
			changes[recordName(key)] = nil
		}
	}
	return changes, err
}
