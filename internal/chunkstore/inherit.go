package chunkstore

import (
	"os"
	"path/filepath"
	"slices"

	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/sparse"
)

// inherit takes over the bases' extents wherever the file system proves that s has the same content.
func (u *upload) inherit(s *source, bases []base) {
	if f, ok := u.linked(bases, s.info); ok {
		s.Digest, s.extents, s.unknown = f.Digest, slices.Clone(f.extents), nil
		return
	}
	for _, b := range bases {
		for _, f := range b.files {
			// A volume has one name in a sandbox's snapshots, and another in its own.
			if b.dir != "" && (f.Name == s.Name || f.Size == s.Size && filepath.Ext(f.Name) == filepath.Ext(s.Name)) {
				u.takeOver(s, f, reflinked(s.path, filepath.Join(b.dir, f.Name), f.Size))
			}
		}
	}
}

// linked returns a base's entry for the very same file, if all its packs are there.
func (u *upload) linked(bases []base, info os.FileInfo) (file, bool) {
	for _, b := range bases {
		for _, f := range b.files {
			if b.dir == "" || f.Size != info.Size() {
				continue
			}
			other, err := os.Stat(filepath.Join(b.dir, f.Name))
			if err == nil && os.SameFile(info, other) && !slices.ContainsFunc(f.extents, func(e extent) bool { return !u.isIndexed(e) }) {
				return f, true
			}
		}
	}
	return file{}, false
}

// reflinked returns what a file shares with a base's, if that is there and has the size that was stored.
func reflinked(path, basePath string, size int64) []sparse.Range {
	if info, err := os.Lstat(basePath); err != nil || !info.Mode().IsRegular() || info.Size() != size {
		return nil
	}
	theirs, err := os.Open(basePath)
	if err != nil {
		return nil
	}
	defer theirs.Close()
	ours, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer ours.Close()
	return clone.Shared(ours, theirs)
}

// takeOver gives s the extents that f has in the ranges at which they are equal. What is in a pack
// that is lost, or to be let go of, stays unknown.
func (u *upload) takeOver(s *source, f file, equal []sparse.Range) {
	var unusable []sparse.Range
	for _, e := range f.extents {
		if !u.isIndexed(e) || u.dropped[int(e.pack)] {
			unusable = sparse.Extend(unusable, sparse.Range{Start: e.start * chunkSize, End: e.past() * chunkSize})
		}
	}
	_, equal = sparse.Split(equal, unusable)
	equal, s.unknown = sparse.Split(s.unknown, equal)
	for _, r := range equal {
		for _, e := range f.within(r) {
			s.add(e)
		}
	}
}
