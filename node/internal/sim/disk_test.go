package sim

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/kilnvm/kiln/internal/sparse"
)

// database flushes by itself, so it is always whole, as of its last commit.
const database = "kiln.db"

// A disk is a node's data folder. It knows what has been flushed: a file's content as of
// its last flush, and a folder's names as of its own.
type disk struct {
	dir string
	// broken fails every flush.
	broken atomic.Bool
	// latency is the time that each flush takes.
	latency atomic.Int64
	// beforeFlush, if set, may hold each flush up.
	beforeFlush atomic.Pointer[func()]

	mu      sync.Mutex // guards the rest
	size    int64      // zero means ample
	flushed image
}

// An image is what a power cut leaves. Files and folders are known by their inodes, whose
// numbers tmpfs does not use twice.
type image struct {
	root     uint64
	folders  map[uint64]map[string]entry
	contents map[uint64]content
}

// A content is a file's, without its holes.
type content struct {
	size     int64
	modified time.Time // by which its sums are sealed
	data     map[int64][]byte
}

func readContent(path string) (content, error) {
	f, err := os.Open(path)
	if err != nil {
		return content{}, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return content{}, err
	}
	c := content{info.Size(), info.ModTime(), map[int64][]byte{}}
	ranges, err := sparse.Data(f)
	for _, r := range ranges {
		c.data[r.Start] = make([]byte, r.Len())
		err = errors.Join(err, errorOf(f.ReadAt(c.data[r.Start], r.Start)))
	}
	return c, err
}

func (c content) write(path string) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	for at, data := range c.data {
		err = errors.Join(err, errorOf(f.WriteAt(data, at)))
	}
	return errors.Join(err, f.Truncate(c.size), f.Close(), os.Chtimes(path, time.Time{}, c.modified))
}

type entry struct {
	inode uint64
	kind  fs.FileMode
	link  string
}

func inode(info fs.FileInfo) uint64 { return info.Sys().(*syscall.Stat_t).Ino }

// flush stands in for fsync. A disk that is over its size fails here, as one does that
// allocates late.
func (d *disk) flush(f *os.File) error {
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if hold := d.beforeFlush.Load(); hold != nil {
		(*hold)()
	}
	if time.Sleep(time.Duration(d.latency.Load())); d.broken.Load() {
		return &os.PathError{Op: "sync", Path: f.Name(), Err: syscall.EIO}
	}
	if total, used := d.usage(); used > total {
		return &os.PathError{Op: "sync", Path: f.Name(), Err: syscall.ENOSPC}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if info.IsDir() {
		return d.flushed.note(f.Name(), info)
	}
	return d.flushed.note(fmt.Sprint("/proc/self/fd/", f.Fd()), info) // its name may be gone
}

func (im image) note(path string, info fs.FileInfo) (err error) {
	if !info.IsDir() {
		im.contents[inode(info)], err = readContent(path)
		return err
	}
	listed, err := os.ReadDir(path)
	names := map[string]entry{}
	for _, e := range listed {
		if info, err := e.Info(); err == nil {
			found := entry{inode: inode(info), kind: e.Type()}
			if e.Type() == fs.ModeSymlink {
				found.link, _ = os.Readlink(filepath.Join(path, e.Name()))
			}
			names[e.Name()] = found
		}
	}
	im.folders[inode(info)] = names
	return err
}

// whole returns the image of a folder in which all is flushed.
func whole(dir string) (image, error) {
	im := image{folders: map[uint64]map[string]entry{}, contents: map[uint64]content{}}
	err := filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil || info.Mode().Type() == fs.ModeSymlink {
			return err
		}
		if path == dir {
			im.root = inode(info)
		}
		return im.note(path, info)
	})
	return im, err
}

// restore makes the data folder, which must be absent, from an image.
func (d *disk) restore(from image) error {
	flushed := image{folders: map[uint64]map[string]entry{}, contents: map[uint64]content{}}
	made := map[uint64]string{}
	var write func(path string, e entry) (entry, error)
	write = func(path string, e entry) (_ entry, err error) {
		names := map[string]entry{}
		switch {
		case e.kind == fs.ModeSymlink:
			return e, os.Symlink(e.link, path)
		case e.kind == fs.ModeDir:
			err = os.Mkdir(path, 0o700)
			for name, child := range from.folders[e.inode] {
				if err == nil {
					names[name], err = write(filepath.Join(path, name), child)
				}
			}
		case made[e.inode] != "":
			err = os.Link(made[e.inode], path)
		default:
			made[e.inode], err = path, from.contents[e.inode].write(path)
		}
		info, statErr := os.Stat(path)
		if err := errors.Join(err, statErr); err != nil {
			return e, err
		}
		flushed.folders[inode(info)], flushed.contents[inode(info)] = names, from.contents[e.inode]
		return entry{inode: inode(info), kind: e.kind}, nil
	}
	root, err := write(d.dir, entry{inode: from.root, kind: fs.ModeDir})
	d.mu.Lock()
	defer d.mu.Unlock()
	flushed.root = root.inode
	d.flushed = flushed
	return err
}

// hide puts the folder out of the reach of a node that has just died, and is yet to be
// stopped. bringBack is for when it has been.
func (d *disk) hide(powerCut bool) (bringBack func() error, err error) {
	hidden := d.dir + ".hidden"
	if err := os.Rename(d.dir, hidden); err != nil {
		return nil, err
	}
	committed, err := os.ReadFile(filepath.Join(hidden, database)) // which the node has open
	d.mu.Lock()
	defer d.mu.Unlock()
	left := image{d.flushed.root, maps.Clone(d.flushed.folders), maps.Clone(d.flushed.contents)}
	return func() error {
		err := os.RemoveAll(d.dir)
		if powerCut {
			err = errors.Join(err, os.RemoveAll(hidden), d.restore(left))
		} else {
			err = errors.Join(err, os.Rename(hidden, d.dir))
			d.mu.Lock()
			d.flushed.folders = left.folders // guests have gone on flushing files
			d.mu.Unlock()
		}
		path := filepath.Join(d.dir, database)
		return errors.Join(err, os.Remove(path), os.WriteFile(path, committed, 0o600))
	}, err
}

func (d *disk) resize(size int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.size = size
}

// usage counts the snapshots and the machines' disks, each file once.
func (d *disk) usage() (total, used int64) {
	d.mu.Lock()
	total = d.size
	d.mu.Unlock()
	if total == 0 {
		return 1 << 40, 0
	}
	seen := map[uint64]bool{}
	for _, folder := range []string{"snapshots", "machines"} {
		_ = filepath.Walk(filepath.Join(d.dir, folder), func(_ string, info fs.FileInfo, err error) error {
			if err == nil && info.Mode().IsRegular() && !seen[inode(info)] {
				seen[inode(info)], used = true, used+min(info.Size(), info.Sys().(*syscall.Stat_t).Blocks*512)
			}
			return nil // what goes meanwhile takes no room
		})
	}
	return total, used
}

// names lists a folder of the data folder.
func (d *disk) names(folder string) (names []string) {
	entries, _ := os.ReadDir(filepath.Join(d.dir, folder))
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}
