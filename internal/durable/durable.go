// Package durable writes files so that they survive a power cut.
package durable

import (
	"errors"
	"os"
	"path/filepath"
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

// SyncDir flushes a folder and the files directly in it.
func SyncDir(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if err := Sync(filepath.Join(dir, entry.Name())); err != nil {
			return err
		}
	}
	return Sync(dir)
}
