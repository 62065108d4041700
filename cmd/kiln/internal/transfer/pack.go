package transfer

import (
	"archive/tar"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"syscall"
	"time"
)

// pack writes the file or tree at source as a tar stream in which it is called
// name. With the name "." the stream holds a folder's contents but not the folder,
// so that the one that they land in keeps its owner and mode.
func pack(w io.Writer, source, name string, warn func(string)) error {
	p := packer{archive: tar.NewWriter(w), linked: map[inode]string{}}
	if err := p.addTree(source, name, warn); err != nil {
		return err
	}
	return p.archive.Close()
}

func (p packer) addTree(source, name string, warn func(string)) error {
	return filepath.WalkDir(source, func(file string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		below, err := filepath.Rel(source, file)
		if err != nil {
			return err
		}
		switch member := path.Join(name, below); {
		case member == ".":
			return nil
		case entry.Type()&^(fs.ModeDir|fs.ModeSymlink) == 0:
			return p.add(file, member)
		case file == source:
			return fmt.Errorf("%s is not a file, a folder or a link; to send a stream, use: kiln exec -i", file)
		}
		warn(fmt.Sprintf("left out %q: not a file, a folder or a link", file))
		return nil
	})
}

type inode struct{ device, number uint64 }

type packer struct {
	archive *tar.Writer
	linked  map[inode]string // the first member of each file with several names
	xattrs  bool             // send those that belong in an image
}

func (p packer) add(file, member string) error {
	info, err := os.Lstat(file)
	if err != nil {
		return err
	}
	var target string
	if info.Mode()&fs.ModeSymlink != 0 {
		if target, err = os.Readlink(file); err != nil {
			return err
		}
	}
	h, err := tar.FileInfoHeader(ownerlessInfo{info}, target)
	if err != nil {
		return err
	}
	h.Name, h.Uid, h.Gid = member, 0, 0
	h.ModTime = h.ModTime.Truncate(time.Second) // tar would round it, perhaps into the future
	if info.IsDir() {
		h.Name += "/"
	}
	if stat, ok := info.Sys().(*syscall.Stat_t); ok && h.Typeflag == tar.TypeReg && stat.Nlink > 1 {
		id := inode{stat.Dev, stat.Ino}
		if first, seen := p.linked[id]; seen {
			h.Typeflag, h.Linkname, h.Size = tar.TypeLink, first, 0
		} else {
			p.linked[id] = member
		}
	}
	if p.xattrs {
		h.PAXRecords = imageXattrs(file)
	}
	if h.Typeflag != tar.TypeReg {
		return p.archive.WriteHeader(h)
	}
	content, err := os.Open(file)
	if err != nil {
		return err
	}
	defer content.Close()
	if err := p.archive.WriteHeader(h); err != nil {
		return err
	}
	if _, err := io.CopyN(p.archive, content, h.Size); err != nil {
		return fmt.Errorf("send %s: %w", file, err)
	}
	return nil
}

// ownerlessInfo keeps this machine's account names out of a header.
type ownerlessInfo struct{ fs.FileInfo }

func (ownerlessInfo) Uname() (string, error) { return "", nil }
func (ownerlessInfo) Gname() (string, error) { return "", nil }
