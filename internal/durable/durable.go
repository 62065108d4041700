// Package durable writes files so that they survive a power cut.
package durable

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"
)

// Flush is fsync. Only a simulation replaces it, to learn what a power cut would leave.
var Flush = (*os.File).Sync

// WriteFile replaces path in one step: after a crash it holds the old content or
// the new.
func WriteFile(path string, content []byte, mode os.FileMode) error {
	f, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+"-*")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	_, err = f.Write(content)
	if err := errors.Join(err, f.Chmod(mode), Flush(f), f.Close()); err != nil {
		return err
	}
	return Rename(f.Name(), path)
}

// Rename moves a file or folder whose content is already synced.
func Rename(from, to string) error {
	if err := os.Rename(from, to); err != nil {
		return err
	}
	return Sync(filepath.Dir(to))
}

// Sync flushes one file, or one folder's list of names.
func Sync(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(Flush(f), f.Close())
}

// SyncAll flushes files and folders side by side, so that it waits for the disk about once.
func SyncAll(paths ...string) error {
	var flushing errgroup.Group
	flushing.SetLimit(16)
	for _, path := range paths {
		flushing.Go(func() error { return Sync(path) })
	}
	return flushing.Wait()
}

// SyncDir flushes a folder, its name, and the files directly in it.
func SyncDir(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	paths := []string{dir, filepath.Dir(dir)}
	for _, entry := range entries {
		paths = append(paths, filepath.Join(dir, entry.Name()))
	}
	return SyncAll(paths...)
}
