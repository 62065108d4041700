package chunkstore

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"
	"unicode/utf8"

	folder "github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
)

// A source is a file that is being uploaded. Its extents are found in any order.
type source struct {
	file
	path string
	info os.FileInfo
	// unknown is what has been neither read nor taken over from a base, in whole chunks.
	unknown []sparse.Range
}

func listSources(dir string) (sources []*source, err error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if folder.IsSidecar(entry.Name()) {
			continue
		}
		path := filepath.Join(dir, entry.Name())
		info, err := os.Lstat(path)
		if err != nil {
			return nil, err
		}
		if !info.Mode().IsRegular() || !utf8.ValidString(info.Name()) {
			return nil, fmt.Errorf("cannot upload %q: a snapshot has only regular files with names in UTF-8", path)
		}
		sources = append(sources, &source{file{Name: info.Name(), Size: info.Size()}, path, info, []sparse.Range{{End: roundUp(info.Size())}}})
	}
	return sources, nil
}

// addFiles sends what the bases lack, and returns the manifest's entries.
func (u *upload) addFiles(ctx context.Context, dir string, sources []*source, bases []base) ([]file, error) {
	for _, s := range sources {
		u.inherit(s, bases)
	}
	if err := u.addFirst(ctx, dir, sources); err != nil {
		return nil, err
	}
	for _, s := range sources {
		if err := u.addRanges(ctx, s, s.unknown); err != nil {
			return nil, err
		}
	}
	u.closePack(ctx)
	files := make([]file, len(sources))
	for i, s := range sources {
		files[i] = u.complete(s.file)
	}
	return files, nil
}

// addFirst puts what a start needs first at the front of the packs, where a few large requests get it.
func (u *upload) addFirst(ctx context.Context, dir string, sources []*source) error {
	described, err := folder.Open(dir)
	if err != nil {
		return nil //nolint:nilerr // any folder can be stored, in any order
	}
	for _, name := range []string{folder.ManifestFile, vmm.StateFile, vmm.MemoryFile, vmm.BaseFile, vmm.DiskFile} {
		i := slices.IndexFunc(sources, func(s *source) bool { return s.Name == name })
		if i < 0 {
			continue
		}
		s, first := sources[i], described.FirstRanges(name)
		if name == folder.ManifestFile || name == vmm.StateFile && s.Size <= vmm.StateSize {
			first = s.unknown
		} else if n := len(first); n > 0 {
			first[n-1].End = roundUp(first[n-1].End) // it may end with the file
		}
		if err := u.addRanges(ctx, s, first); err != nil {
			return err
		}
	}
	return nil
}

// addRanges reads what is still unknown of some ranges, and sends the chunks that are new.
func (u *upload) addRanges(ctx context.Context, s *source, ranges []sparse.Range) error {
	if ranges, s.unknown = sparse.Split(s.unknown, ranges); len(ranges) == 0 {
		return nil
	}
	read, err := scanRanges(ctx, s.path, s.Size, ranges, u.key, func(position int64, name chunkName, chunk []byte) error {
		if time.Since(u.written) > heartbeat {
			if err := u.write(ctx, uploading, u.pins); err != nil {
				return err
			}
		}
		if u.watch != nil {
			u.watch(s.Name, position*chunkSize, chunk)
		}
		p, ok := u.chunkIndex.find(name)
		if !ok {
			if len(u.packs) >= maxPacks {
				return errTooLarge
			}
			p = u.addChunk(ctx, name, chunk)
		}
		s.add(extent{position, p, 1})
		return nil
	})
	u.read += read
	return err
}

// complete puts the extents of a file in order, and gives it the digest that reading all of it would.
func (u *upload) complete(f file) file {
	found := f.extents
	slices.SortFunc(found, func(a, b extent) int { return cmp.Compare(a.start, b.start) })
	f.extents = found[:0]
	for _, e := range found {
		if f.add(e); int(e.pack) < u.inherited {
			u.reused += min(int64(e.count)*chunkSize, f.Size-e.start*chunkSize)
		}
	}
	if f.Digest == nil {
		digest := newDigester(u.key, f.Size)
		for _, e := range f.extents {
			for i, name := range u.chunkIndex.names[e.pack][e.chunk:][:e.count] {
				digest.add(e.start+int64(i), name)
			}
		}
		f.Digest = digest.sum()
	}
	return f
}
