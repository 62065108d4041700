// Package flatten stacks image layers into one file tree, as a container
// runtime would, without touching the host's file system.
//
// Names and metadata stay in memory; file contents go to one scratch file. No
// name from a layer is ever passed to the operating system.
package flatten

import (
	"archive/tar"
	"bufio"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/rootfs/internal/fault"
)

// Linux's own limits.
const (
	maxName     = 255
	maxPath     = 4095
	maxSymlinks = 40
)

// Limits bound the work of all layers together, so what a later layer deletes
// still counts.
type Limits struct {
	Size    int64 // bytes of layer streams, and bytes of file contents
	Entries int   // tar entries and implied directories
	Depth   int   // components of a path
}

// Inode is a file, which hard links may give several names.
type Inode struct {
	Type         byte // a tar type flag, never tar.TypeLink
	Mode         uint16
	UID, GID     uint32
	Major, Minor uint32
	ModTime      time.Time
	Size         int64       // of a regular file
	Holes        *sparse.Map // nil unless it has some
	Target       string      // of a symbolic link
	Xattrs       map[string]string
	Implied      bool // a directory that no entry has described

	offset   int64 // of the contents in the scratch file
	children map[string]dirent
	pruned   int // the last layer that hid this directory's lower contents
}

type dirent struct {
	*Inode
	layer int // the last layer that wrote this name or something below it
}

// Names returns the sorted names in a directory.
func (n *Inode) Names() []string { return slices.Sorted(maps.Keys(n.children)) }

// Child returns the named entry of a directory, or nil.
func (n *Inode) Child(name string) *Inode { return n.children[name].Inode }

// Tree is the result of the layers applied so far. After an error it is good
// only for Close.
type Tree struct {
	root    *Inode
	limits  Limits
	layer   int
	scratch *os.File
	spool   *bufio.Writer // onto scratch

	streamed, spooled, metadata, holes int64
	entries                            int
	filled                             bool
}

// New returns an empty tree whose scratch file lives in dir.
func New(dir string, limits Limits) (*Tree, error) {
	f, err := sparse.Scratch(dir)
	if err != nil {
		return nil, err
	}
	// Hiding ReadFrom keeps bufio from bypassing its buffer.
	spool := bufio.NewWriterSize(struct{ io.Writer }{sparse.File{ReadWriteSeeker: f}}, 1<<20)
	return &Tree{root: impliedDir(), limits: limits, scratch: f, spool: spool}, nil
}

// Close frees the scratch file.
func (t *Tree) Close() error { return t.scratch.Close() }

// Root returns the top directory.
func (t *Tree) Root() *Inode { return t.root }

// Open returns the contents of a regular file.
func (t *Tree) Open(n *Inode) io.Reader {
	if n.Holes != nil {
		return n.Holes.Whole(io.NewSectionReader(t.scratch, n.offset, n.Holes.Stored()))
	}
	return io.NewSectionReader(t.scratch, n.offset, n.Size)
}

// Data leaves the holes out of contents, which Open has returned.
func (n *Inode) Data(contents io.Reader) io.Reader {
	if whole, ok := contents.(io.ReaderAt); ok && n.Holes != nil {
		return n.Holes.Gather(whole)
	}
	return contents
}

func impliedDir() *Inode {
	return &Inode{Type: tar.TypeDir, Mode: 0o755, Implied: true, ModTime: time.Unix(0, 0), children: map[string]dirent{}}
}

// resolve follows the symbolic links in a path as a process confined to the
// tree would. It returns the real path and the file there, nil if none.
func (t *Tree) resolve(path []string) ([]string, *Inode, error) {
	resolved := make([]string, 0, len(path))
	nodes := append(make([]*Inode, 0, len(path)+1), t.root)
	for links := 0; len(path) > 0; {
		name := path[0]
		path = path[1:]
		if name == "" || name == "." {
			continue
		}
		if name == ".." {
			up := max(len(resolved)-1, 0)
			resolved, nodes = resolved[:up], nodes[:up+1]
			continue
		}
		var n *Inode
		if dir := nodes[len(resolved)]; dir != nil {
			n = dir.Child(name)
		}
		if n == nil || n.Type != tar.TypeSymlink {
			resolved, nodes = append(resolved, name), append(nodes, n)
			continue
		}
		if links++; links > maxSymlinks {
			return nil, nil, fault.Invalid("its path has a loop of symbolic links")
		}
		if strings.HasPrefix(n.Target, "/") {
			resolved, nodes = resolved[:0], nodes[:1]
		}
		path = append(strings.Split(n.Target, "/"), path...)
	}
	return resolved, nodes[len(resolved)], nil
}

// parent returns the directory that is to hold path, making what is missing.
func (t *Tree) parent(path []string) (*Inode, error) {
	dirs, _, err := t.resolve(path[:len(path)-1])
	if err != nil {
		return nil, err
	}
	if err := t.checkPath(append(dirs, path[len(path)-1])); err != nil {
		return nil, err
	}
	dir := t.root
	for i, name := range dirs {
		e := dir.children[name]
		if e.Inode == nil {
			if err := t.count(len(name)); err != nil {
				return nil, err
			}
			e.Inode = impliedDir()
		} else if e.Type != tar.TypeDir {
			return nil, fault.Invalid("%.200q is not a directory", strings.Join(dirs[:i+1], "/"))
		}
		if e.layer != t.layer {
			t.link(dir, name, e.Inode)
		}
		dir = e.Inode
	}
	return dir, nil
}

func (t *Tree) link(dir *Inode, name string, n *Inode) {
	// The copy lets go of the tar header that name points into.
	dir.children[strings.Clone(name)] = dirent{n, t.layer}
}

func (t *Tree) checkPath(path []string) error {
	if len(path) > t.limits.Depth {
		return fault.TooLarge("its path is deeper than the limit of %d levels", t.limits.Depth)
	}
	length := 0
	for _, name := range path {
		if len(name) > maxName {
			return fault.Invalid("a name in its path is longer than %d bytes", maxName)
		}
		if strings.HasPrefix(name, whiteoutPrefix) {
			return fault.Invalid("it lies below a whiteout")
		}
		length += 1 + len(name)
	}
	if length > maxPath {
		return fault.Invalid("its path is longer than %d bytes", maxPath)
	}
	return nil
}

// count charges one entry, and the bytes that it keeps in memory.
func (t *Tree) count(metadata int) error {
	if t.entries++; t.entries > t.limits.Entries {
		return fault.TooLarge("the layers hold more than the limit of %d entries", t.limits.Entries)
	}
	limit := 1<<20 + 128*min(int64(t.limits.Entries), 1<<40)
	if t.metadata += int64(metadata); t.metadata > limit {
		return fault.TooLarge("names, link targets and extended attributes take more than the limit of %d bytes", limit)
	}
	return nil
}

// hide removes what lower layers put at name. What the current layer put there
// stays, so a whiteout means the same wherever in its layer it stands.
func (t *Tree) hide(dir *Inode, name string) {
	if e, ok := dir.children[name]; ok && e.layer == t.layer {
		t.hideChildren(e.Inode)
	} else {
		delete(dir.children, name)
	}
}

func (t *Tree) hideChildren(dir *Inode) {
	if dir.pruned == t.layer {
		return
	}
	dir.pruned = t.layer
	for name := range dir.children {
		t.hide(dir, name)
	}
}
