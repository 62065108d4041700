package snapshots

import (
	"context"
	"slices"
	"time"

	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/node/internal/admission"
)

// A storedCopy is the folder of a snapshot that the store has too, and so may be evicted.
type storedCopy struct {
	tenant string
	// borrowed means that no record of this node names the snapshot; see Want.
	borrowed bool
	fetched  time.Time
}

// keepBorrowed is how long a fetch that outlasted its callers waits for one to come back.
const keepBorrowed = 10 * time.Minute

// MarkStored says that a record of this node names a snapshot, and that the store has it.
func (c *Cache) MarkStored(tenant, id string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if local := c.copies[id]; local != nil {
		local.borrowed = false
	} else if _, here := c.LastUsed(id); here {
		c.copies[id] = &storedCopy{tenant: tenant}
	}
}

// Reserve claims room for so many bytes in dir, and evicts copies to make it. Call release
// once the bytes are written.
func (c *Cache) Reserve(dir string, bytes int64) (release func(), err error) {
	if bytes == 0 {
		return func() {}, nil
	}
	claim := c.claim(dir, bytes, false)
	if !c.makeRoomFor(claim) {
		return nil, claim.Refuse()
	}
	return claim.Release, nil
}

// ReserveForPause is Reserve in the room that is kept for pauses. That holds the scratch files
// of only one, so it waits for its turn if it must.
func (c *Cache) ReserveForPause(ctx context.Context, dir string, bytes int64) (release func(), err error) {
	claim := c.claim(dir, bytes, true)
	for first := claim.IsFirst(); !c.makeRoomFor(claim); first = claim.IsFirst() {
		if first || retry.Sleep(ctx, 100*time.Millisecond) != nil {
			return nil, claim.Refuse()
		}
	}
	return claim.Release, nil
}

func (c *Cache) claim(dir string, bytes int64, forPause bool) *admission.Claim {
	return c.Disk.Claim(admission.Write{Bytes: bytes, ForPause: forPause, Written: func() int64 { return OwnSize(dir) }})
}

func (c *Cache) makeRoomFor(claim *admission.Claim) bool {
	c.evictWhile(func() bool { return c.Disk.Room().Rationed() || !claim.Fits() })
	return claim.Fits()
}

// Evict removes copies until no guest's disk need be rationed for their sake.
func (c *Cache) Evict() { c.evictWhile(func() bool { return c.Disk.Room().Rationed() }) }

// evictWhile removes copies that nobody holds, the least lately used first. With none to
// remove, it costs nothing.
func (c *Cache) evictWhile(short func() bool) {
	c.mu.Lock()
	evictable := len(c.copies) > 0 && !c.PrivateStore
	c.mu.Unlock()
	if !evictable || !short() {
		return
	}
	c.evicting.Lock()
	defer c.evicting.Unlock()
	ids, used := c.idle(func(*storedCopy) bool { return true }), map[string]time.Time{}
	for _, id := range ids {
		used[id], _ = c.LastUsed(id)
	}
	slices.SortFunc(ids, func(a, b string) int { return used[a].Compare(used[b]) })
	for ; len(ids) > 0 && short(); ids = ids[1:] {
		c.evict(ids[0])
	}
}

// idle lists the copies that are wanted and that nobody holds.
func (c *Cache) idle(wanted func(*storedCopy) bool) (ids []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for id, local := range c.copies {
		if c.held[id] == nil && wanted(local) {
			ids = append(ids, id)
		}
	}
	return ids
}

func (c *Cache) evict(id string) {
	c.mu.Lock()
	if c.held[id] != nil || c.copies[id] == nil {
		c.mu.Unlock()
		return
	}
	doomed := c.setAside(id)
	c.mu.Unlock()
	c.Log.Info("evicting the local copy of a stored snapshot", "snapshot", id)
	c.destroy(doomed)
}

// evictUncollected removes the borrowed copies that nobody came back for.
func (c *Cache) evictUncollected() {
	for _, id := range c.idle(func(local *storedCopy) bool { return local.borrowed && time.Since(local.fetched) > keepBorrowed }) {
		c.evict(id)
	}
}
