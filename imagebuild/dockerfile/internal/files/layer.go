package files

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"
	"time"

	"github.com/kilnvm/kiln/rootfs"
)

// A Layer writes the tar stream that changes a tree. In it, every folder comes before
// its contents and no name leads through a link, so the stream means the same to an
// overlay as to the tree.
type Layer struct {
	// Owner and Mode, unless nil, replace those of what is copied.
	Owner *Owner
	Mode  Mode

	view
	ctx    context.Context
	w      *tar.Writer
	buffer []byte
}

// NewLayer starts a layer over the tree with that root, which it does not change.
func NewLayer(ctx context.Context, w io.Writer, root *rootfs.File) *Layer {
	return &Layer{view: view{root, map[string]*rootfs.File{}}, ctx: ctx, w: tar.NewWriter(w), buffer: make([]byte, 256<<10)}
}

// Close ends the stream.
func (l *Layer) Close() error { return errors.Join(l.reach("/"), l.w.Close()) }

func (it Item) header(name string, f *rootfs.File) *tar.Header {
	h := &tar.Header{
		Typeflag: f.Type, Name: "." + name, Linkname: f.Target, Size: f.Size, Mode: int64(f.Mode),
		Devmajor: int64(f.Major), Devminor: int64(f.Minor), ModTime: f.ModTime.Truncate(time.Second),
	}
	if !it.Unowned {
		h.Uid, h.Gid = int(f.UID), int(f.GID)
	}
	if f.Holes != nil {
		f.Holes.Mark(h)
	}
	for name, value := range f.Xattrs {
		if h.PAXRecords == nil {
			h.PAXRecords = map[string]string{}
		}
		h.PAXRecords["SCHILY.xattr."+name] = value
	}
	return h
}

// reach has the layer hold dir, a path through no link, and the folders above it: as
// they are if they exist, and else new.
func (l *Layer) reach(dir string) error {
	f := l.at(dir)
	switch {
	case f != nil && !isDir(f):
		return fmt.Errorf("%.200q is not a folder", dir)
	case l.written[dir] != nil:
		return nil
	case f == nil:
		return l.put(Item{}, dir, &rootfs.File{Type: tar.TypeDir, Mode: 0o755, ModTime: time.Now()}, l.Owner, nil)
	}
	return l.put(Item{}, dir, f, nil, nil)
}

func (l *Layer) put(it Item, name string, f *rootfs.File, owner *Owner, mode Mode) error {
	if err := l.makeRoom(name, f); err != nil {
		return err
	}
	h := it.header(name, f)
	if owner != nil {
		h.Uid, h.Gid = int(owner.UID), int(owner.GID)
	}
	if mode != nil && f.Type != tar.TypeSymlink {
		h.Mode = int64(mode(f.Mode, isDir(f)))
	}
	if err := l.w.WriteHeader(h); err != nil || f.Size == 0 {
		return err
	}
	_, err := io.CopyBuffer(l.w, f.Data(it.Open(f)), l.buffer)
	return err
}

// makeRoom comes before f's entry.
func (l *Layer) makeRoom(name string, f *rootfs.File) error {
	switch {
	case strings.HasPrefix(path.Base(name), ".wh."):
		return fmt.Errorf("%.200q: no name in an image can start with \".wh.\"", name)
	case isDir(l.at(name)) && !isDir(f):
		return fmt.Errorf("a file cannot replace the folder %.200q", name)
	case name != "/":
		if err := l.reach(path.Dir(name)); err != nil {
			return err
		}
	}
	l.written[name] = f
	return l.ctx.Err()
}

// MakeFolder does what WORKDIR does.
func (l *Layer) MakeFolder(name string) error {
	name, _, err := l.resolve(name)
	if err != nil {
		return err
	}
	return l.reach(name)
}

// IsFolder reports whether name leads to one.
func (l *Layer) IsFolder(name string) bool {
	_, f, _ := l.resolve(name)
	return isDir(f)
}

// Copy puts a folder's contents into dest. It puts a file there if dest is a folder or
// ends with a slash, and else in its place.
func (l *Layer) Copy(it Item, dest string) error { return l.copy(it, dest, l.Mode) }

func (l *Layer) copy(it Item, dest string, mode Mode) error {
	target, existing, err := l.resolve(dest)
	switch {
	case err != nil:
		return err
	case !isDir(it.File) && (isDir(existing) || strings.HasSuffix(dest, "/")):
		return l.put(it, path.Join(target, it.Name), it.File, l.Owner, mode)
	case !isDir(it.File):
		return l.put(it, target, it.File, l.Owner, mode)
	case existing == nil:
		err = l.put(Item{}, target, &rootfs.File{Type: tar.TypeDir, Mode: 0o755, ModTime: it.File.ModTime}, l.Owner, mode)
	default:
		err = l.reach(target)
	}
	if err != nil {
		return err
	}
	return l.contents(it, target, mode)
}

func (l *Layer) contents(it Item, target string, mode Mode) error {
	folders, linked := map[string]string{".": target}, map[*rootfs.File]string{}
	return it.walk(func(name string, f *rootfs.File) error {
		at := path.Join(folders[path.Dir(name)], path.Base(name))
		if first, ok := linked[f]; ok && l.written[first] == f && first != at {
			if err := l.makeRoom(at, f); err != nil {
				return err
			}
			return l.w.WriteHeader(&tar.Header{Typeflag: tar.TypeLink, Name: "." + at, Linkname: "." + first})
		}
		if !isDir(f) {
			linked[f] = at
			return l.put(it, at, f, l.Owner, mode)
		}
		// A folder merges with the one that a link leads to, as lib/ must with /lib.
		resolved, existing, err := l.resolve(at)
		switch folders[name] = resolved; {
		case err != nil:
			return err
		case existing != nil && (!isDir(existing) || resolved != at || f.Implied):
			return l.reach(resolved)
		}
		return l.put(it, resolved, f, l.Owner, mode)
	})
}

// Write writes the item as a tar stream in which it is called name.
func (it Item) Write(ctx context.Context, w io.Writer, name string) error {
	l := NewLayer(ctx, w, &rootfs.File{Type: tar.TypeDir, Mode: 0o755})
	err := l.put(it, "/"+name, it.File, nil, nil)
	if err == nil && isDir(it.File) {
		err = l.contents(it, "/"+name, nil)
	}
	return errors.Join(err, l.Close())
}
