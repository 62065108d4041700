package snapshots

import (
	"context"
	"path/filepath"
	"runtime"
	"time"

	"github.com/kilnvm/kiln/internal/blocksum"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/retry"
)

// TransfersAtOnce is how many uploads a host runs at once, each of which keeps about one CPU
// busy. It runs twice as many fetches. Each holds some packs in memory, which admission does not count.
func TransfersAtOnce() int { return max(4, runtime.NumCPU()) }

// Upload copies a snapshot to the store, less what the bases there already hold.
func (c *Cache) Upload(ctx context.Context, tenant, id string, baseIDs ...string) (sent int64, err error) {
	done, err := c.uploads.Wait(ctx, tenant)
	if err != nil {
		return 0, err
	}
	defer done()
	s, release, err := c.Open(ctx, Want{Tenant: tenant, ID: id, Memory: true})
	if err != nil {
		return 0, err
	}
	defer release()
	var bases []chunkstore.Base
	for _, base := range baseIDs {
		if base != "" {
			defer c.Hold(base)()
			bases = append(bases, c.base(base))
		}
	}
	// What the upload reads is not read again for its sums. If those fail, the scrub makes up for it.
	unlock, err := c.summing.Lock(ctx, id)
	if err != nil {
		return 0, err
	}
	defer unlock()
	notes, summed := map[string]blocksum.Notes{}, map[string]bool{}
	for name := range s.Sizes {
		summed[name] = blocksum.StateOf(filepath.Join(s.Dir, name)) != blocksum.None
	}
	stats, err := c.Chunks.UploadWatched(ctx, tenant, id, s.Dir, func(file string, offset int64, chunk []byte) {
		if !summed[file] {
			notes[file] = notes[file].Add(offset, chunk)
		}
	}, bases...)
	_ = c.sum(ctx, id, notes, baseIDs)
	if err == nil {
		c.Log.Info("snapshot uploaded", "snapshot", id, "uploaded_bytes", stats.Uploaded, "reused_bytes", stats.Reused, "read_bytes", stats.Read)
	}
	return stats.Uploaded, err
}

// base describes a snapshot that an upload or a fetch may build on.
func (c *Cache) base(id string) chunkstore.Base {
	if c.IsWhole(id) {
		return chunkstore.Base{ID: id, Dir: c.Path(id)}
	}
	return chunkstore.Base{ID: id}
}

// IsUploaded asks the store whether it has a snapshot.
func (c *Cache) IsUploaded(ctx context.Context, tenant, id string) (bool, error) {
	return c.Chunks.Has(ctx, tenant, id)
}

// DeleteUpload deletes a snapshot from the store. Its space is collected soon after.
func (c *Cache) DeleteUpload(ctx context.Context, tenant, id string) error {
	return c.Chunks.Delete(ctx, tenant, id)
}

const (
	// evictEvery is how often the disk is looked at, which guests fill without asking.
	evictEvery = time.Second
	// collectEvery is how soon the store is collected after something is deleted from it.
	collectEvery = 5 * time.Second
)

// Start evicts, scrubs, unpins and collects in the background, whenever held returns nil. Each has its own
// loop, so that a slow store never keeps the disk full.
func (c *Cache) Start(held func() error) {
	c.work.Go(func() {
		for retry.Sleep(c.life, evictEvery) == nil {
			if held() == nil {
				c.Evict()
				c.evictUncollected()
				c.trust.prune()
			}
		}
	})
	c.work.Go(func() {
		for wait := scrubAfter; retry.Sleep(c.life, wait) == nil; wait = scrubEvery {
			if held() == nil {
				c.scrub(c.life)
			}
		}
	})
	c.work.Go(func() {
		for retry.Sleep(c.life, evictEvery) == nil {
			if held() == nil {
				_ = c.pins.drop(c.life, c.needsPin) // the collector reports a store that is down
			}
		}
	})
	c.work.Go(func() {
		sweeper := chunkstore.NewSweeper(c.Chunks)
		for wait := collectEvery; retry.Sleep(c.life, wait) == nil; {
			if held() != nil {
				continue
			}
			started := time.Now()
			if err := sweeper.Sweep(c.life); err != nil && c.life.Err() == nil {
				c.Log.Warn("cannot collect the store's garbage; trying again", "error", err)
			}
			// A large store takes long to walk, and gets at most a tenth of the time.
			wait = max(collectEvery, 10*time.Since(started))
		}
	})
}
