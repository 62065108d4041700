package snapshots

import (
	"slices"
	"time"

	"github.com/kilnvm/kiln/internal/vmm"
)

// Disk says how full the cache's disk is.
type Disk interface {
	// SpareDisk is how much can be written before the host's reserve is touched.
	SpareDisk() int64
	// DiskIsLow reports that the reserve is near.
	DiskIsLow() bool
}

// A storedCopy is the folder of a snapshot that the store has too, and so may be evicted.
type storedCopy struct {
	// borrowed means that no record of this node names the snapshot; see Want.
	borrowed bool
	fetched  time.Time
}

// keepBorrowed is how long a fetch that outlasted its callers waits for one to come back.
const keepBorrowed = 10 * time.Minute

// MarkStored says that a record of this node names a snapshot, and that the store has it.
func (c *Cache) MarkStored(id string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if local := c.copies[id]; local != nil {
		local.borrowed = false
	} else if _, here := c.LastUsed(id); here {
		c.copies[id] = &storedCopy{}
	}
}

// Reserve evicts copies until so many bytes can be written, beside those of other
// reservations. It does what it can: only the write shows whether that was enough, since
// files may share their blocks. Call release once the bytes are written.
func (c *Cache) Reserve(bytes int64) (release func()) {
	add := func(bytes int64) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.reserved += bytes
	}
	add(bytes)
	c.Evict()
	return func() { add(-bytes) }
}

// ReserveCapture is Reserve for a snapshot of a VM, whose disks are in a folder. Without
// reflink, the VMM's own file of the memory is copied once more.
func (c *Cache) ReserveCapture(memoryBytes int64, disks string) (release func()) {
	return c.Reserve(2*memoryBytes + Size(disks, vmm.SharedFiles...))
}

// Evict removes copies that nobody holds, the least lately used first, until the disk is
// not low and has room for what is reserved. With none to remove, it costs nothing.
func (c *Cache) Evict() {
	if !c.needsRoom() {
		return
	}
	c.evicting.Lock()
	defer c.evicting.Unlock()
	ids, used := c.idle(func(*storedCopy) bool { return true }), map[string]time.Time{}
	for _, id := range ids {
		used[id], _ = c.LastUsed(id)
	}
	slices.SortFunc(ids, func(a, b string) int { return used[a].Compare(used[b]) })
	for ; len(ids) > 0 && c.needsRoom(); ids = ids[1:] {
		c.evict(ids[0])
	}
}

func (c *Cache) needsRoom() bool {
	c.mu.Lock()
	evictable, reserved := len(c.copies) > 0 && !c.PrivateStore, c.reserved
	c.mu.Unlock()
	return evictable && (c.Disk.DiskIsLow() || reserved > 0 && c.Disk.SpareDisk() < reserved)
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
