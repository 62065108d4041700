package store

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/retry"
)

// incoming is the subfolder in which objects are written before they get their names.
const incoming = ".incoming"

// A folder keeps each object in a file. Names change only under an flock on the
// root, which the kernel drops when its holder dies.
type folder struct {
	root string
	// turn queues this process's writers, so that only one polls for the flock.
	turn *semaphore.Weighted
}

func openFolder(dir string) (Store, error) {
	root, err := filepath.Abs(dir)
	if err != nil {
		return nil, fmt.Errorf("the store's folder: %w", err)
	}
	return &folder{root: root, turn: semaphore.NewWeighted(1)}, nil
}

func (f *folder) create() error {
	if err := makeDir(f.path(incoming)); err != nil {
		return fmt.Errorf("create the store's folder: %w", err)
	}
	return nil
}

// makeDir is a durable os.MkdirAll.
func makeDir(dir string) error {
	err := os.Mkdir(dir, 0o700)
	if errors.Is(err, fs.ErrNotExist) {
		if err = makeDir(filepath.Dir(dir)); err == nil {
			err = os.Mkdir(dir, 0o700)
		}
	}
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return durable.Sync(filepath.Dir(dir))
}

func (f *folder) path(key string) string { return filepath.Join(f.root, key) }

// explain turns a file system's error into a store's. A folder that has gone
// must not look empty.
func (f *folder) explain(key string, err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, fs.ErrNotExist) {
		if _, err = os.Stat(f.root); err == nil {
			return fmt.Errorf("%s: %w", key, ErrNotFound)
		}
	}
	return unavailable(err)
}

func unavailable(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", ErrUnavailable, err)
}

func versionOf(data []byte) Version {
	sum := sha256.Sum256(data)
	return Version(hex.EncodeToString(sum[:16]))
}

func (f *folder) Get(ctx context.Context, key string) ([]byte, Version, error) {
	if err := checkKey(key); err != nil {
		return nil, Absent, err
	}
	data, err := f.read(ctx, key, 0, MaxSize+1)
	if err != nil {
		return nil, Absent, err
	}
	return data, versionOf(data), nil
}

func (f *folder) GetRange(ctx context.Context, key string, offset, length int64) ([]byte, error) {
	if err := checkRange(key, offset, length); err != nil {
		return nil, err
	}
	return f.read(ctx, key, offset, length)
}

func (f *folder) read(ctx context.Context, key string, offset, length int64) ([]byte, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	file, err := os.Open(f.path(key))
	if err != nil {
		return nil, f.explain(key, err)
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, unavailable(err)
	}
	if info.Size()-offset > MaxSize && length > MaxSize {
		return nil, checkSize(key, info.Size())
	}
	data := make([]byte, max(0, min(length, info.Size()-offset)))
	n, err := file.ReadAt(data, offset)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, unavailable(err)
	}
	return data[:n], nil
}

func (f *folder) Put(ctx context.Context, key string, data []byte) error {
	return f.write(ctx, key, data, func() error { return nil })
}

func (f *folder) PutIf(ctx context.Context, key string, data []byte, version Version) (Version, error) {
	err := f.write(ctx, key, data, func() error {
		_, current, err := f.Get(ctx, key)
		if err != nil && !errors.Is(err, ErrNotFound) {
			return err
		}
		if current != version {
			return fmt.Errorf("%s: %w", key, ErrConflict)
		}
		return nil
	})
	if err != nil {
		return Absent, err
	}
	return versionOf(data), nil
}

// write does the slow work outside the lock, and under it only asks allowed and renames.
func (f *folder) write(ctx context.Context, key string, data []byte, allowed func() error) error {
	if err := errors.Join(checkKey(key), checkSize(key, int64(len(data)))); err != nil {
		return err
	}
	var temp *os.File
	err := f.locked(ctx, func() (err error) {
		f.sweep()
		temp, err = f.createTemp()
		return unavailable(err)
	})
	if err != nil {
		return err
	}
	defer temp.Close()
	defer os.Remove(temp.Name())
	_, err = temp.Write(data)
	dir := filepath.Dir(f.path(key))
	if err := errors.Join(err, temp.Sync(), makeDir(dir)); err != nil {
		return unavailable(err)
	}
	err = f.locked(ctx, func() error {
		if err := allowed(); err != nil {
			return err
		}
		return unavailable(os.Rename(temp.Name(), f.path(key)))
	})
	if err != nil {
		return err
	}
	return unavailable(durable.Sync(dir))
}

// createTemp returns a file whose flock tells sweep that its writer is alive.
func (f *folder) createTemp() (*os.File, error) {
	if err := makeDir(f.path(incoming)); err != nil {
		return nil, err
	}
	temp, err := os.CreateTemp(f.path(incoming), "")
	if err != nil {
		return nil, err
	}
	if err := tryLock(temp); err != nil {
		return nil, errors.Join(err, temp.Close())
	}
	return temp, nil
}

// sweep removes what dead writers left half written. The caller holds the lock.
func (f *folder) sweep() {
	entries, _ := os.ReadDir(f.path(incoming))
	for _, entry := range entries {
		temp, err := os.Open(filepath.Join(f.root, incoming, entry.Name()))
		if err != nil {
			continue
		}
		if tryLock(temp) == nil {
			_ = os.Remove(temp.Name())
		}
		_ = temp.Close()
	}
}

func tryLock(file *os.File) error {
	return syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
}

func (f *folder) locked(ctx context.Context, do func() error) error {
	waiting, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	stuck := func() error {
		return cmp.Or(ctx.Err(), fmt.Errorf("%w: another writer has held the lock on %s for %s", ErrUnavailable, f.root, patience))
	}
	if f.turn.Acquire(waiting, 1) != nil {
		return stuck()
	}
	defer f.turn.Release(1)
	root, err := os.Open(f.root)
	if err != nil {
		return unavailable(err)
	}
	defer root.Close()
	for {
		err := tryLock(root)
		if err == nil {
			// Closing would not do: a child between fork and exec shares the lock.
			defer func() { _ = syscall.Flock(int(root.Fd()), syscall.LOCK_UN) }()
			return do()
		}
		if !errors.Is(err, syscall.EWOULDBLOCK) {
			return unavailable(fmt.Errorf("lock %s: %w", f.root, err))
		}
		if retry.Sleep(waiting, time.Millisecond) != nil {
			return stuck()
		}
	}
}

func (f *folder) Delete(ctx context.Context, key string) error {
	if err := checkKey(key); err != nil {
		return err
	}
	err := f.locked(ctx, func() error {
		f.sweep()
		return f.explain(key, os.Remove(f.path(key)))
	})
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	if err != nil {
		return err
	}
	return unavailable(durable.Sync(filepath.Dir(f.path(key))))
}

func (f *folder) List(ctx context.Context, prefix string) ([]Object, error) {
	if err := checkPrefix(prefix); err != nil {
		return nil, err
	}
	dir, start := path.Split(prefix)
	objects, err := f.list(ctx, nil, dir, start)
	slices.SortFunc(objects, func(a, b Object) int { return strings.Compare(a.Key, b.Key) })
	return objects, err
}

func (f *folder) list(ctx context.Context, objects []Object, dir, start string) ([]Object, error) {
	var entries []os.DirEntry
	// Without the lock, a name that a rename replaces meanwhile could be missed.
	err := f.locked(ctx, func() (err error) {
		entries, err = os.ReadDir(f.path(dir))
		return f.explain(dir, err)
	})
	if err != nil && !errors.Is(err, ErrNotFound) {
		return nil, err
	}
	for _, entry := range entries {
		name := entry.Name()
		if !strings.HasPrefix(name, start) || !ValidName(name) {
			continue
		}
		if entry.IsDir() {
			if objects, err = f.list(ctx, objects, dir+name+"/", ""); err != nil {
				return nil, err
			}
			continue
		}
		info, err := entry.Info()
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return nil, unavailable(err)
		}
		objects = append(objects, Object{dir + name, info.Size(), info.ModTime()})
	}
	return objects, nil
}
