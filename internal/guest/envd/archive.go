package envd

import (
	"archive/tar"
	"bufio"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// specialFiles pairs tar's types with the kernel's.
var specialFiles = map[byte]uint32{tar.TypeFifo: unix.S_IFIFO, tar.TypeChar: unix.S_IFCHR, tar.TypeBlock: unix.S_IFBLK}

// pack sends a tree. It follows no link, and opens only regular files.
func (c callers) pack(w http.ResponseWriter, r *http.Request) error {
	_, top, err := c.target(r)
	if err != nil {
		return err
	}
	if _, err := os.Lstat(top); err != nil {
		return absent(top, err)
	}
	w.Header().Set("Content-Type", "application/x-tar")
	buffer := bufio.NewWriterSize(w, 64<<10)
	p := packer{tar.NewWriter(buffer), filepath.Dir(top), map[inode]string{}}
	err = filepath.WalkDir(top, func(path string, _ fs.DirEntry, err error) error {
		if err == nil {
			err = p.add(path)
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil // it has gone since its folder was read
		}
		return err
	})
	if err != nil || p.Close() != nil || buffer.Flush() != nil {
		// The status has left. Only a broken connection shows that more was due.
		if r.Context().Err() == nil {
			log.Printf("archive %s: %v", top, err)
		}
		panic(http.ErrAbortHandler)
	}
	return nil
}

type inode struct{ device, number uint64 }

type packer struct {
	*tar.Writer
	base  string
	links map[inode]string // the first name of each file that has several
}

func (p packer) add(path string) error {
	info, err := os.Lstat(path)
	if err != nil {
		return err
	}
	name, err := filepath.Rel(p.base, path)
	if err != nil {
		return err
	}
	// tar.FileInfoHeader would open the image's passwd file unguarded.
	st := info.Sys().(*syscall.Stat_t)
	header := &tar.Header{Name: name, Mode: int64(st.Mode & 0o7777), Uid: int(st.Uid), Gid: int(st.Gid), ModTime: info.ModTime().Truncate(time.Second)}
	switch kind := st.Mode & unix.S_IFMT; kind {
	case unix.S_IFREG:
		return p.addFile(path, header, st)
	case unix.S_IFDIR:
		header.Typeflag, header.Name = tar.TypeDir, name+"/"
	case unix.S_IFLNK:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = os.Readlink(path); err != nil {
			return err
		}
	case unix.S_IFSOCK:
		return nil // tar has no form for one
	default:
		for flag, special := range specialFiles {
			if special == kind {
				header.Typeflag = flag
			}
		}
		header.Devmajor, header.Devminor = int64(unix.Major(st.Rdev)), int64(unix.Minor(st.Rdev))
	}
	return p.WriteHeader(header)
}

func (p packer) addFile(path string, header *tar.Header, st *syscall.Stat_t) error {
	id := inode{st.Dev, st.Ino}
	if first, ok := p.links[id]; ok {
		header.Typeflag, header.Linkname = tar.TypeLink, first
		return p.WriteHeader(header)
	}
	header.Typeflag = tar.TypeReg
	if generated(path) {
		return p.WriteHeader(header) // its size is unknown, and it may have no end
	}
	f, info, err := openRegular(path, os.O_RDONLY|unix.O_NOFOLLOW)
	if err != nil {
		return err
	}
	defer f.Close()
	if st.Nlink > 1 {
		p.links[id] = header.Name
	}
	header.Size = info.Size()
	if err := p.WriteHeader(header); err != nil {
		return err
	}
	if _, err := io.CopyN(p, f, header.Size); err != nil {
		return fmt.Errorf("copy %s: %w", path, err)
	}
	return nil
}

// unpack merges an archive into a folder, which it creates if need be. Folders
// that exist keep their owner and mode, and links to folders are followed.
func (c uploader) unpack(w http.ResponseWriter, r *http.Request) error {
	defer drain(r)
	who, top, err := c.target(r)
	if err != nil {
		return err
	}
	body, err := decodeBody(r)
	if err != nil {
		return err
	}
	if err := who.MkdirAll(top); err != nil {
		return err
	}
	u := unpacker{caller: who, spool: c.spool, top: top, archive: tar.NewReader(body), links: map[string]string{}}
	for {
		header, err := u.archive.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return refuse("read the archive: %v", err)
		}
		if err := u.add(header); err != nil {
			return err
		}
	}
	if err := u.finish(); err != nil {
		return err
	}
	drain(r)
	w.WriteHeader(http.StatusNoContent)
	return nil
}

type unpacker struct {
	caller
	spool   *Spool
	top     string
	archive *tar.Reader
	// Links are made last, so that no entry is written through one of the
	// archive's own. Folders get their times last, when nothing moves them again.
	links   map[string]string
	folders []folder
}

type folder struct {
	path     string
	modified int64
}

func (u *unpacker) locate(name string) (string, error) {
	if !filepath.IsLocal(name) {
		return "", refuse("the archive's entry %q leads outside the folder", name)
	}
	for above := filepath.Dir(filepath.Clean(name)); above != "."; above = filepath.Dir(above) {
		if _, isLink := u.links[filepath.Join(u.top, above)]; isLink {
			return "", refuse("the archive's entry %q leads through one of its links", name)
		}
	}
	return filepath.Join(u.top, name), nil
}

func (u *unpacker) add(header *tar.Header) error {
	if header.Typeflag == tar.TypeXGlobalHeader {
		return nil
	}
	path, err := u.locate(header.Name)
	if err != nil {
		return err
	}
	if header.Typeflag == tar.TypeDir && requireDir(path) == nil {
		return nil
	}
	if path == u.top {
		return refuse("the archive's entry %q is not a folder", header.Name)
	}
	if err := u.MkdirAll(filepath.Dir(path)); err != nil {
		return err
	}
	delete(u.links, path)
	// As with docker cp, a file never replaces a folder, nor a folder a file.
	old, err := os.Lstat(path)
	if err == nil && old.IsDir() {
		return &os.PathError{Op: "replace", Path: path, Err: unix.EISDIR}
	}

	switch header.Typeflag {
	case tar.TypeSymlink:
		u.links[path] = header.Linkname
		return nil
	case tar.TypeLink:
		return u.hardLink(path, header.Linkname)
	case tar.TypeDir:
		if err := os.Mkdir(path, 0o700); err != nil {
			return err
		}
		u.folders = append(u.folders, folder{path, header.ModTime.Unix()})
		return u.stamp(path, header)
	case tar.TypeReg, tar.TypeGNUSparse:
		if old == nil {
			return u.write(path, header, input{u.archive})
		}
		return u.spool.receive(input{u.archive}, func(whole io.Reader, _ int64) error {
			return replace(path, func(name string) error { return u.write(name, header, whole) })
		})
	case tar.TypeFifo, tar.TypeChar, tar.TypeBlock:
		return replace(path, func(name string) error {
			if err := unix.Mknod(name, specialFiles[header.Typeflag], int(unix.Mkdev(uint32(header.Devmajor), uint32(header.Devminor)))); err != nil {
				return err
			}
			return u.stamp(name, header)
		})
	}
	return refuse("the archive's entry %q has the unknown type %q", header.Name, header.Typeflag)
}

// replace has create make a file, a link or a device at path. If one is there, the new
// one is made beside it and then takes its place.
func replace(path string, create func(name string) error) error {
	if _, err := os.Lstat(path); err != nil {
		return create(path)
	}
	draft := filepath.Join(filepath.Dir(path), ".kiln-"+rand.Text())
	defer os.Remove(draft)
	err := create(draft)
	if err == nil {
		err = unix.Rename(draft, path)
	}
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return &os.PathError{Op: "replace", Path: path, Err: errno} // the draft's name would only confuse
	}
	return err
}

// stamp gives a new file its owner, mode and time. A change of owner clears setuid, so it comes first.
func (u *unpacker) stamp(path string, header *tar.Header) error {
	return errors.Join(os.Lchown(path, int(u.UID), int(u.GID)), unix.Chmod(path, uint32(header.Mode&0o7777)), touch(path, header.ModTime.Unix()))
}

func touch(path string, seconds int64) error {
	return unix.UtimesNano(path, []unix.Timespec{{Nsec: unix.UTIME_OMIT}, {Sec: seconds}})
}

func (u *unpacker) hardLink(path, name string) error {
	original, err := u.locate(name)
	if err != nil {
		return err
	}
	if target, ok := u.links[original]; ok {
		u.links[path] = target
		return nil
	}
	if err = replace(path, func(name string) error { return os.Link(original, name) }); errors.Is(err, fs.ErrNotExist) {
		return refuse("the archive links to %q, which it does not hold", name)
	}
	return err
}

func (u *unpacker) write(path string, header *tar.Header, content io.Reader) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	written, err := io.Copy(f, content)
	if err = errors.Join(err, f.Close()); err != nil {
		removeUnfinished(path, written)
		return err
	}
	return u.stamp(path, header)
}

func (u *unpacker) finish() error {
	for path, target := range u.links {
		err := replace(path, func(name string) error {
			if err := os.Symlink(target, name); err != nil {
				return err
			}
			return os.Lchown(name, int(u.UID), int(u.GID))
		})
		if err != nil {
			return err
		}
	}
	for _, f := range slices.Backward(u.folders) {
		if err := touch(f.path, f.modified); err != nil {
			return err
		}
	}
	return nil
}
