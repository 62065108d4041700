// Package lazy has the files that a guest uses before all their blocks are there.
//
// Such a file has a *map* beside it: a sparse.Set of the blocks that can be read. The node fills
// the file through a Writer, and sets a bit only after it has verified and written the block. The
// pager reads it through a Reader, and asks for what it lacks by a Fault. They share nothing else,
// so either may start again while the other goes on. A map that is empty or absent means that the
// file is whole.
//
// A Writer's map is not flushed, and so counts only while a guest that was started on it lives.
package lazy

import (
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/kilnvm/kiln/internal/sparse"
)

// MapPath is where a file's map is. The name has the format's version.
func MapPath(file string) string {
	return filepath.Join(filepath.Dir(file), "."+filepath.Base(file)+".map-v1")
}

// IsPartial reports that a file has a map, and blocks still to come.
func IsPartial(file string) bool {
	info, err := os.Stat(MapPath(file))
	return err == nil && info.Size() > 0
}

// A Fault asks for a part of a file. It may be lost, and is repeated.
type Fault struct {
	Inode uint64
	sparse.Range
}

// Inode is how a Fault names a file.
func Inode(info fs.FileInfo) uint64 { return info.Sys().(*syscall.Stat_t).Ino }

// save writes the bits of some of a set's blocks to its map.
func save(to *os.File, set sparse.Set, r sparse.Range) error {
	r = r.InSet()
	_, err := to.WriteAt(set[r.Start:r.End], r.Start)
	return err
}

// load reads the map of a file of the given size.
func load(from *os.File, size int64) (sparse.Set, error) {
	set := sparse.NewSet(size)
	_, err := from.ReadAt(set, 0)
	return set, err
}
