package chunkstore

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/store"
)

// Download writes the files of snapshot id into dir, which must exist and be
// empty, and is left empty on failure. The files are verified, sparse and synced.
// One that equals a base's local file becomes a hard link to it, and so has that
// file's mode; the others have mode 0644.
//
// It returns store.ErrNotFound if the snapshot is unknown or deleted.
func (cs *Store) Download(ctx context.Context, tenant, id, dir string, bases ...Base) error {
	err := cs.download(ctx, tenant, id, dir, bases)
	if errors.Is(err, store.ErrNotFound) {
		// Encrypt may have put another attempt in the place of the one that was being read.
		err = cs.download(ctx, tenant, id, dir, bases)
	}
	return err
}

func (cs *Store) download(ctx context.Context, tenant, id, dir string, bases []Base) (err error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	if len(entries) > 0 {
		return fmt.Errorf("cannot download into %s: it is not empty", dir)
	}
	layout, err := cs.Layout(ctx, tenant, id)
	if err != nil {
		return err
	}
	fetcher, targets, data := cs.NewFetcher(layout), map[string]Target{}, Ranges{}
	fetcher.Target = func(name string) Target { return targets[name] }
	if fetcher.Copies, err = cs.Copies(ctx, tenant, bases...); err != nil {
		return err
	}
	for _, f := range layout.Files() {
		path := filepath.Join(dir, f.Name)
		defer func() {
			if err != nil {
				_ = os.Remove(path)
			}
		}()
		if slices.ContainsFunc(fetcher.Copies, func(c Copy) bool {
			theirs := layout.SameFile(ctx, f.Name, c)
			return theirs != "" && os.Link(filepath.Join(c.Dir, theirs), path) == nil
		}) {
			continue
		}
		out, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
		if err != nil {
			return err
		}
		defer out.Close()
		if err := errors.Join(out.Chmod(0o644), out.Truncate(f.Size)); err != nil {
			return err
		}
		targets[f.Name], data[f.Name] = &plainTarget{file: out, size: f.Size, present: sparse.NewSet(f.Size)}, f.Data
	}
	if err := fetcher.Fetch(ctx, data); err != nil {
		return err
	}
	return durable.SyncDir(dir)
}

// Copies reads the layouts of the bases that have a local folder.
func (cs *Store) Copies(ctx context.Context, tenant string, bases ...Base) (copies []Copy, err error) {
	for _, b := range bases {
		c := Copy{Dir: b.Dir}
		if b.Dir == "" {
			continue
		} else if b.ID != "" {
			if c.Layout, err = cs.Layout(ctx, tenant, b.ID); err != nil && !unusable(err) {
				return nil, err
			}
		}
		copies = append(copies, c)
	}
	return copies, nil
}

// A plainTarget is a file that nobody reads until it is whole.
type plainTarget struct {
	file *os.File
	size int64

	mu      sync.Mutex
	present sparse.Set
}

func (t *plainTarget) Absent(r sparse.Range) []sparse.Range {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.present.Missing(sparse.Range{Start: r.Blocks().Start, End: min(r.Blocks().End, t.size)})
}

func (t *plainTarget) Put(offset int64, data []byte, _ *os.File, _ int64) error {
	if _, err := t.file.WriteAt(data, offset); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.present.Add(sparse.Range{Start: offset, End: offset + int64(len(data))})
	return nil
}
