package tenancy

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
)

// retryAfter is the wait between attempts to finish a deletion.
const retryAfter = 2 * time.Second

// Delete shuts a tenant out for good, and leaves the rest to Reap.
func (r *Registry) Delete(name string) (api.Tenant, error) {
	view, err := r.change(name, func(t *state.Tenant) error {
		t.Deleting = true
		return nil
	})
	select {
	case r.doomed <- struct{}{}:
	default:
	}
	return view, err
}

// A Purge removes one kind of a tenant's things. It must be safe to repeat.
type Purge func(ctx context.Context, tenant string) error

// Reap finishes deletions until ctx ends, those that an earlier process began too.
// It repeats the purges, in order, until all succeed with nothing else under way.
func (r *Registry) Reap(ctx context.Context, log *slog.Logger, purges ...Purge) {
	for {
		var retry <-chan time.Time
		var reaping sync.WaitGroup
		for _, t := range r.List() {
			if t.State != api.TenantDeleting {
				continue
			}
			retry = time.After(retryAfter)
			reaping.Go(func() {
				if err := r.reap(ctx, t.Name, purges); err == nil {
					log.Info("tenant deleted", "tenant", t.Name)
				} else if ctx.Err() == nil && err.Error() != t.Delay {
					log.Warn("a tenant is not yet deleted; trying again", "tenant", t.Name, "error", err)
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

func (r *Registry) reap(ctx context.Context, name string, purges []Purge) error {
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
