// Package snapshots keeps the node's snapshots: a folder each, fetched from the
// store when the local copy is gone or damaged.
package snapshots

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// Cache is safe for concurrent use.
type Cache struct {
	// Missing is the error for a snapshot that was uploaded, and that the store lacks. New
	// takes that for damage. Change it before any other use.
	Missing error

	dir     string
	node    string
	archive *chunkstore.Store
	log     *slog.Logger

	mu   sync.Mutex
	held map[string]*hold
}

// A hold keeps a folder in place while somebody reads it.
type hold struct {
	users    int
	removed  bool // delete the folder when the last user is done
	fetching sync.Mutex
}

// New uses dir, making it if need be.
func New(dir, node string, a *chunkstore.Store, log *slog.Logger) (*Cache, error) {
	missing := fmt.Errorf("%w: the store has lost it", snapshot.ErrDamaged)
	return &Cache{Missing: missing, dir: dir, node: node, archive: a, log: log, held: map[string]*hold{}}, os.MkdirAll(dir, 0o700)
}

// Dir is where a snapshot's local copy is or would be.
func (l *Cache) Dir(id string) string { return filepath.Join(l.dir, id) }

// Add makes an empty folder for a new snapshot. Until a record names the id, the
// next start of the node sweeps it away.
func (l *Cache) Add() (id string, err error) {
	id = ids.New(l.node)
	return id, os.Mkdir(l.Dir(id), 0o700)
}

// Copy makes a new snapshot that shares all its files with s.
func (l *Cache) Copy(s *snapshot.Snapshot) (id string, err error) {
	if id, err = l.Add(); err != nil {
		return "", err
	}
	if err := s.LinkInto(l.Dir(id)); err != nil {
		l.Remove(id)
		return "", err
	}
	return id, nil
}

// Hold keeps a snapshot's folder from being removed until release is called.
func (l *Cache) Hold(id string) (release func()) {
	_, release = l.hold(id)
	return release
}

func (l *Cache) hold(id string) (*hold, func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	h := l.held[id]
	if h == nil {
		h = &hold{}
		l.held[id] = h
	}
	h.users++
	return h, sync.OnceFunc(func() {
		var doomed string
		l.mu.Lock()
		if h.users--; h.users == 0 {
			delete(l.held, id)
			if h.removed {
				doomed = l.setAside(id)
			}
		}
		l.mu.Unlock()
		l.destroy(doomed)
	})
}

// setAside takes a folder out of sight in one quick step, so that nobody opens
// it half deleted, and returns where it is now.
func (l *Cache) setAside(id string) string {
	aside := l.Dir(ids.New(l.node) + ".removed")
	if os.Rename(l.Dir(id), aside) != nil {
		return l.Dir(id) // it is absent, or the disk is too full to rename on
	}
	return aside
}

func (l *Cache) destroy(dir string) {
	if err := os.RemoveAll(dir); err != nil {
		l.log.Error("cannot remove a snapshot", "error", err)
	}
}

// Remove deletes the local copy, as soon as nobody holds it.
func (l *Cache) Remove(id string) {
	h, release := l.hold(id)
	defer release()
	l.mu.Lock()
	defer l.mu.Unlock()
	h.removed = true
}

// Touch notes that a snapshot is in use.
func (l *Cache) Touch(id string) { _ = os.Chtimes(l.Dir(id), time.Time{}, time.Now()) }

// LastUsed is when the local copy was made or last touched. It reports false if there is none.
func (l *Cache) LastUsed(id string) (time.Time, bool) {
	info, err := os.Stat(l.Dir(id))
	if err != nil {
		return time.Time{}, false
	}
	return info.ModTime(), true
}

// Want says which snapshot to open.
type Want struct {
	Tenant, ID string
	// Memory is false when only the disks will be used.
	Memory bool
	// Uploaded says that the store has a copy.
	Uploaded bool
	// Like is a local snapshot whose files a download may share.
	Like string
}

// Open checks a snapshot and holds it until release is called.
func (l *Cache) Open(ctx context.Context, want Want) (s *snapshot.Snapshot, release func(), err error) {
	h, release := l.hold(want.ID)
	s, err = l.open(want)
	if errors.Is(err, snapshot.ErrDamaged) && want.Uploaded {
		s, err = l.fetch(ctx, h, want)
	}
	if err != nil {
		release()
		return nil, nil, err
	}
	if want.Uploaded {
		l.Touch(want.ID)
	}
	return s, release, nil
}

func (l *Cache) open(want Want) (*snapshot.Snapshot, error) {
	s, err := snapshot.Open(l.Dir(want.ID))
	if err != nil {
		return nil, err
	}
	return s, s.Check(want.Memory && s.HasMemory())
}

func (l *Cache) fetch(ctx context.Context, h *hold, want Want) (*snapshot.Snapshot, error) {
	h.fetching.Lock()
	defer h.fetching.Unlock()
	if s, err := l.open(want); err == nil {
		return s, nil
	}
	temporary, err := l.Add()
	if err != nil {
		return nil, err
	}
	defer l.Remove(temporary)
	defer l.Hold(want.Like)()
	err = l.archive.Download(ctx, want.Tenant, want.ID, l.Dir(temporary), l.Base(want.Like))
	if errors.Is(err, store.ErrNotFound) {
		err = l.Missing
	}
	if err != nil {
		return nil, fmt.Errorf("fetch the snapshot %s from the store: %w", want.ID, err)
	}
	l.destroy(l.setAside(want.ID))
	if err := durable.Rename(l.Dir(temporary), l.Dir(want.ID)); err != nil {
		return nil, err
	}
	return l.open(want)
}

// Base describes a snapshot that an upload or a download may build on.
func (l *Cache) Base(id string) chunkstore.Base {
	if _, local := l.LastUsed(id); local && id != "" {
		return chunkstore.Base{ID: id, Dir: l.Dir(id)}
	}
	return chunkstore.Base{ID: id}
}

// Upload copies a snapshot to the store, less what the bases there already hold.
func (l *Cache) Upload(ctx context.Context, tenant, id string, baseIDs ...string) error {
	s, release, err := l.Open(ctx, Want{Tenant: tenant, ID: id, Memory: true})
	if err != nil {
		return err
	}
	defer release()
	var bases []chunkstore.Base
	for _, base := range baseIDs {
		if base != "" {
			defer l.Hold(base)()
			bases = append(bases, l.Base(base))
		}
	}
	stats, err := l.archive.Upload(ctx, tenant, id, s.Dir, bases...)
	if err == nil {
		l.log.Info("snapshot uploaded", "snapshot", id, "uploaded_bytes", stats.Uploaded, "reused_bytes", stats.Reused)
	}
	return err
}

// Sweep removes every folder that is not to be kept. Nothing else may be using the
// cache meanwhile.
func (l *Cache) Sweep(keep map[string]bool) error {
	entries, err := os.ReadDir(l.dir)
	for _, entry := range entries {
		if !keep[entry.Name()] {
			l.destroy(l.Dir(entry.Name()))
		}
	}
	return err
}
