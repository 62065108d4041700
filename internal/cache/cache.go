// Package cache locates the folder for Kiln's downloads and builds, and lets
// processes share it.
package cache

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/retry"
)

// systemDir is the cache of the node's systemd service.
const systemDir = "/var/cache/kiln"

// Dir returns KILN_CACHE_DIR, or else the kiln folder in the user's cache. Root
// shares the service's, if there is one. Dir does not create the folder.
func Dir() (string, error) {
	if dir := os.Getenv("KILN_CACHE_DIR"); dir != "" {
		return filepath.Abs(dir)
	}
	if _, err := os.Stat(systemDir); err == nil && os.Geteuid() == 0 {
		return systemDir, nil
	}
	dir, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("find a cache folder: %w; set KILN_CACHE_DIR", err)
	}
	return filepath.Join(dir, "kiln"), nil
}

// Path returns the absolute path of an entry of the cache at dir. An empty dir means [Dir].
func Path(dir string, names ...string) (_ string, err error) {
	if dir == "" {
		if dir, err = Dir(); err != nil {
			return "", err
		}
	}
	return filepath.Abs(filepath.Join(dir, filepath.Join(names...)))
}

// Lock waits until no other process or goroutine is making the entry at path,
// and keeps them out until unlock is called.
func Lock(ctx context.Context, path string) (unlock func(), err error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, fmt.Errorf("%w; set KILN_CACHE_DIR to a writable folder", err)
	}
	f, err := os.OpenFile(path+".lock", os.O_CREATE|os.O_RDWR, 0o644)
	if err != nil {
		return nil, fmt.Errorf("%w; set KILN_CACHE_DIR to a writable folder", err)
	}
	// A blocking flock could not be cancelled.
	for {
		err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err == nil {
			return func() { _ = f.Close() }, nil
		}
		if errors.Is(err, unix.EWOULDBLOCK) {
			if err = retry.Sleep(ctx, 50*time.Millisecond); err == nil {
				continue
			}
		}
		_ = f.Close()
		return nil, fmt.Errorf("lock %s: %w", path, err)
	}
}

// Ensure has fill make the entry at dir, unless whole says that it is there. fill writes
// to an empty folder, which then becomes dir whole or not at all.
func Ensure(ctx context.Context, dir string, whole func() bool, fill func(partial string) error) error {
	if whole() {
		return nil
	}
	unlock, err := Lock(ctx, dir)
	if err != nil {
		return err
	}
	defer unlock()
	if whole() {
		return nil
	}
	// The name is fixed, so that what a killed process left goes now.
	partial := dir + ".partial"
	if err := errors.Join(os.RemoveAll(partial), os.Mkdir(partial, 0o755)); err != nil {
		return err
	}
	defer os.RemoveAll(partial)
	if err := fill(partial); err != nil {
		return err
	}
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	return os.Rename(partial, dir)
}
