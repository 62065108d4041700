package snapshots

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/internal/blocksum"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/sparse"
)

// Sum gives a new snapshot's files their sums. It reads only what they do not share with those of like.
func (c *Cache) Sum(ctx context.Context, id string, like ...string) error {
	unlock, err := c.summing.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	return c.sum(ctx, id, nil, like)
}

// sum is Sum for a caller that has the snapshot's lock, and notes on some of its files.
func (c *Cache) sum(ctx context.Context, id string, notes map[string]blocksum.Notes, like []string) error {
	s, err := snapshot.Open(c.Path(id))
	if err != nil {
		return err
	}
	like = slices.DeleteFunc(slices.Clone(like), func(other string) bool { return other == id || !c.IsWhole(other) })
	var group errgroup.Group
	for name := range s.Sizes {
		file := filepath.Join(s.Dir, name)
		if blocksum.StateOf(file) != blocksum.None {
			continue
		}
		var others []string
		for _, other := range like {
			others = append(others, filepath.Join(c.Path(other), name))
		}
		group.Go(func() error {
			err := notes[name].Make(ctx, file, others...)
			if err == nil {
				c.trust.checked(file)
			}
			return err
		})
	}
	return group.Wait()
}

// sumAfter spares the work for a pause that is resumed at once.
const sumAfter = 2 * time.Second

// SumSoon is Sum in the background. What it fails to do, the scrub makes up for.
func (c *Cache) SumSoon(tenant, id string, like ...string) {
	c.work.Go(func() {
		if retry.Sleep(c.life, sumAfter) != nil || !c.IsWhole(id) {
			return
		}
		// The lock comes first, since an upload may have it for long.
		unlock, err := c.summing.Lock(c.life, id)
		if err != nil {
			return
		}
		defer unlock()
		if done, err := c.sums.Wait(c.life, tenant); err == nil {
			defer done()
			_ = c.sum(c.life, id, nil, like)
		}
	})
}

const (
	// The scrub begins scrubAfter the node's start, and rests for scrubEvery after each pass.
	scrubAfter, scrubEvery = 10 * time.Minute, 24 * time.Hour
	scrubBytesPerSecond    = 32 << 20
)

// scrub reads all snapshots through, in a new order each time, so that restarts leave none out.
func (c *Cache) scrub(ctx context.Context) {
	entries, _ := os.ReadDir(c.Dir)
	rand.Shuffle(len(entries), func(i, j int) { entries[i], entries[j] = entries[j], entries[i] })
	seen := map[uint64]string{}
	for _, entry := range entries {
		s, err := snapshot.Open(c.Path(entry.Name()))
		if err != nil || time.Since(s.Taken) < scrubAfter { // which may still be being made
			continue
		}
		for name := range s.Sizes {
			c.scrubFile(ctx, entry.Name(), filepath.Join(s.Dir, name), seen)
		}
	}
}

// scrubFile is given a name of each file that the scrub has met, by its inode.
func (c *Cache) scrubFile(ctx context.Context, id, file string, seen map[uint64]string) {
	pace := func(bytes int) error { return retry.Sleep(ctx, time.Duration(bytes)*time.Second/scrubBytesPerSecond) }
	first, met := seen[inodeOf(file)]
	if seen[inodeOf(file)] = file; blocksum.StateOf(file) == blocksum.None {
		if blocksum.Make(ctx, file, first) == nil && !met {
			_ = pace(int(sparse.Allocated(file)))
		}
		return
	}
	if met && blocksum.StateOf(file) == blocksum.Sealed || c.fillOf(id) != nil {
		return
	}
	if err := blocksum.Scrub(ctx, file, pace); errors.Is(err, blocksum.ErrMismatch) {
		c.mend(ctx, id, file)
	}
}

// mend marks a file as damaged, so that no start trusts it, and has the store's copy replace that.
func (c *Cache) mend(ctx context.Context, id, file string) {
	_ = blocksum.Unseal(file)
	c.mu.Lock()
	local := c.copies[id]
	c.mu.Unlock()
	err := errors.New("the store has no copy")
	if local != nil {
		var release func()
		if _, release, err = c.Open(ctx, Want{Tenant: local.tenant, ID: id, Memory: true, Uploaded: true}); err == nil {
			release()
			c.Log.Warn("a damaged file has been mended from the store", "file", file)
			return
		}
	}
	c.Log.Error("a damaged file cannot be mended", "file", file, "error", err)
	c.damaged.Store(file, nil)
}

// Warnings name the files that the scrub has found damaged, and that still are.
func (c *Cache) Warnings() (warnings []string) {
	for file := range c.damaged.Range {
		if blocksum.StateOf(file.(string)) == blocksum.Unsealed {
			warnings = append(warnings, fmt.Sprintf("%s fails its checksum, and could not be mended from the store; nothing will start from it. Check the disk, and delete the snapshot or build the template again", file))
		} else {
			c.damaged.Delete(file)
		}
	}
	slices.Sort(warnings)
	return warnings
}
