// Package snapshots owns the bytes of a node's snapshots: the local copies, their uploads
// and fetches, their checks, their eviction, and the collection of what is deleted from the store.
//
// A snapshot is a folder that never changes. Once the store has it, the folder is only a
// copy, which goes when room is needed and comes back when it is opened. The records of
// sandboxes and templates say which snapshots exist; this package keeps none.
package snapshots

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/fair"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// Config is what a cache works with.
type Config struct {
	// Dir has a folder for each snapshot, and Node ends the ids of new ones.
	Dir, Node string
	// PinsDir notes what the node has pinned in the store.
	PinsDir string
	Chunks  *chunkstore.Store
	// Peers is nil outside a fleet.
	Peers *Peers
	// LazyFrom is the size above which a file is worth fetching under a running VM.
	LazyFrom Threshold
	// CanPage reports whether the host's pager is ready for such a VM.
	CanPage func() bool
	// Cached is nil for the host's own.
	Cached PageCache
	// Disk is the one that Dir is on.
	Disk *admission.Disk
	// PrivateStore means that the store shares the data folder's fate. It then makes no
	// copy needless, though what it holds can be fetched.
	PrivateStore bool
	Log          *slog.Logger
}

// A Threshold is a number of bytes.
type Threshold int64

// UsualLazyFrom takes about as long to fetch as a few faults do.
const UsualLazyFrom Threshold = 8 << 20

// Cache is safe for concurrent use.
type Cache struct {
	Config
	// Missing is the error for a snapshot that was uploaded, and that the store lacks. New
	// takes that for damage. Change it before any other use.
	Missing error

	life context.Context // of fills
	end  context.CancelFunc
	work sync.WaitGroup

	uploads, fetches, sums *fair.Turns // by tenant

	pins    *pins
	layouts layouts
	trust   *trust
	damaged sync.Map // has the paths that the scrub could not mend

	evicting, joining sync.Mutex
	summing           keylock.Set // by id

	mu     sync.Mutex
	held   map[string]*hold
	copies map[string]*storedCopy
	parts  map[uint64]*part // by inode
}

// A hold keeps a folder in place while somebody uses it.
type hold struct {
	users   int
	removed bool // delete the folder when the last user is done
	opened  bool // one of the users has had the snapshot
	origin  Want // of the last who had it partial
	fill    *fill
	lent    *time.Timer // ends the hold that a peer has
}

// New makes config.Dir if need be.
func New(config Config) (*Cache, error) {
	if config.Cached == nil {
		config.Cached = snapshot.IsCached
	}
	c := &Cache{
		Config: config, Missing: fmt.Errorf("%w: the store has lost it", snapshot.ErrDamaged),
		uploads: fair.NewTurns(TransfersAtOnce()), fetches: fair.NewTurns(2 * TransfersAtOnce()), sums: fair.NewTurns(TransfersAtOnce() / 2),
		held: map[string]*hold{}, copies: map[string]*storedCopy{}, parts: map[uint64]*part{},
		trust: &trust{cached: config.Cached, until: map[uint64]time.Time{}},
	}
	c.life, c.end = context.WithCancel(context.Background())
	if c.Peers != nil {
		c.Peers.Net.Mux.HandleFunc("POST "+blocksPath, c.serveBlocks)
	}
	var err error
	c.pins, err = openPins(config)
	return c, errors.Join(err, os.MkdirAll(c.Dir, 0o700))
}

// Close ends the fills under way, and the work that Start began.
func (c *Cache) Close() {
	c.end()
	c.work.Wait()
}

// Path is where a snapshot's folder is or would be.
func (c *Cache) Path(id string) string { return filepath.Join(c.Dir, id) }

// Add makes an empty folder for a new snapshot. Until a record names the id, the
// next start of the node sweeps it away.
func (c *Cache) Add() (id string, err error) {
	id = ids.New(c.Node)
	return id, os.Mkdir(c.Path(id), 0o700)
}

// Copy makes a new snapshot that shares all its files with s.
func (c *Cache) Copy(s *snapshot.Snapshot) (id string, err error) {
	if id, err = c.Add(); err != nil {
		return "", err
	}
	if err := s.LinkInto(c.Path(id)); err != nil {
		c.Remove(id)
		return "", err
	}
	return id, nil
}

// Hold keeps a snapshot's folder from being removed until release is called.
func (c *Cache) Hold(id string) (release func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, release = c.hold(id)
	return release
}

// hold needs c.mu, which release must not have.
func (c *Cache) hold(id string) (h *hold, release func()) {
	if h = c.held[id]; h == nil {
		h = &hold{}
		c.held[id] = h
	}
	h.users++
	return h, sync.OnceFunc(func() {
		var doomed string
		c.mu.Lock()
		if h.users--; h.users > 0 {
			c.cancelIfUnwanted(h)
		} else if delete(c.held, id); c.isNeedless(id, h) {
			doomed = c.setAside(id)
		}
		c.mu.Unlock()
		c.destroy(doomed)
	})
}

// isNeedless holds for a folder that is to go with its last user. The caller holds c.mu.
func (c *Cache) isNeedless(id string, h *hold) bool {
	local := c.copies[id]
	return h.removed || h.opened && local != nil && local.borrowed
}

// cancelIfUnwanted ends a fill that is its folder's last user, if it is failing or of no use. The
// caller holds c.mu.
func (c *Cache) cancelIfUnwanted(h *hold) {
	if f := h.fill; f != nil && h.users == 1 && (c.isNeedless(f.want.ID, h) || f.problem() != nil) {
		f.cancel()
	}
}

// setAside takes a folder out of sight in one quick step, so that nobody opens it half
// deleted, and returns where it is now. The caller holds c.mu.
func (c *Cache) setAside(id string) string {
	delete(c.copies, id)
	c.layouts.forget(id)
	aside := c.Path(ids.New(c.Node) + ".removed")
	if os.Rename(c.Path(id), aside) != nil {
		return c.Path(id) // it is absent, or the disk is too full to rename on
	}
	return aside
}

func (c *Cache) destroy(dir string) {
	if err := os.RemoveAll(dir); err != nil {
		c.Log.Error("cannot remove a snapshot", "error", err)
	}
}

// Remove deletes a snapshot's folder, as soon as nobody holds it.
func (c *Cache) Remove(id string) {
	c.mu.Lock()
	h, release := c.hold(id)
	h.removed = true
	c.mu.Unlock()
	release()
}

// Sweep removes every folder that is not to be kept, or was left partial. It spares those that
// are held.
func (c *Cache) Sweep(keep map[string]bool) error {
	c.mu.Lock()
	for id, h := range c.held {
		h.removed = h.removed || !keep[id] // a power cut may have taken its folder, which is then fetched anew
	}
	c.mu.Unlock()
	entries, err := os.ReadDir(c.Dir)
	for _, entry := range entries {
		if id := entry.Name(); !keep[id] {
			c.Remove(id)
		} else if _, err := os.Stat(filepath.Join(c.Path(id), snapshot.PartialManifestFile)); err == nil && !c.IsWhole(id) && c.fillOf(id) == nil {
			c.destroy(c.Path(id))
		}
	}
	return err
}

// Touch notes that a snapshot is in use. The time is on its folder, so it outlasts a restart.
func (c *Cache) Touch(id string) { _ = os.Chtimes(c.Path(id), time.Time{}, time.Now()) }

// LastUsed is when a snapshot's folder was made or last touched. It reports false if there is none.
func (c *Cache) LastUsed(id string) (time.Time, bool) {
	info, err := os.Stat(c.Path(id))
	if err != nil {
		return time.Time{}, false
	}
	return info.ModTime(), true
}

// IsWhole reports that a snapshot is here, and is not being fetched.
func (c *Cache) IsWhole(id string) bool {
	_, err := os.Stat(filepath.Join(c.Path(id), snapshot.ManifestFile))
	return err == nil && id != ""
}

// OwnSize is Size without the files that the folder shares with a template or a volume.
func OwnSize(dir string) int64 {
	shared := slices.Clone(vmm.SharedFiles)
	for _, bay := range vmm.Bays {
		if bay.ReadOnly {
			shared = append(shared, bay.File)
		}
	}
	return Size(dir, shared...)
}

// Size is the room that the files in dir take, not counting holes, sidecars or the files named in
// except. What they share with other files is counted in full.
func Size(dir string, except ...string) (bytes int64) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if !slices.Contains(except, entry.Name()) && !snapshot.IsSidecar(entry.Name()) {
			bytes += sparse.Allocated(filepath.Join(dir, entry.Name()))
		}
	}
	return bytes
}
