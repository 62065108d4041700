// Package layer moves a guest's folders as tar streams, with all that an image can say of a
// file, and with no bytes for holes.
package layer

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/sparse"
)

// The marks of a deletion or a move, in an overlay and in an image.
const (
	OverlayXattr   = "trusted.overlay."
	WhiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
)

const xattrRecord = "SCHILY.xattr."

// Copy gives the empty folder to all that from has.
func Copy(to, from string) error {
	r, w := io.Pipe()
	defer r.Close()
	go func() { w.CloseWithError(Pack(w, from)) }()
	return Unpack(r, to)
}

// special has, by tar type, the kinds of file that mknod makes.
var special = [256]uint32{tar.TypeChar: unix.S_IFCHR, tar.TypeBlock: unix.S_IFBLK, tar.TypeFifo: unix.S_IFIFO}

// Pack writes the tree at dir as a layer.
func Pack(w io.Writer, dir string) error {
	p := &packer{Writer: tar.NewWriter(w), linked: map[uint64]string{}, buffer: make([]byte, 256<<10)}
	err := filepath.WalkDir(dir, func(file string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return p.add(file, "."+strings.TrimPrefix(strings.TrimSuffix(file, "/"), strings.TrimSuffix(dir, "/")))
	})
	if err != nil {
		return err
	}
	return p.Close()
}

type packer struct {
	*tar.Writer
	linked map[uint64]string // the first name of each inode that has several
	buffer []byte
}

func (p *packer) add(file, name string) (err error) {
	var st unix.Stat_t
	if err := unix.Lstat(file, &st); err != nil {
		return &fs.PathError{Op: "lstat", Path: file, Err: err}
	}
	kind := st.Mode & unix.S_IFMT
	switch first, seen := p.linked[st.Ino]; {
	case kind == unix.S_IFSOCK:
		return nil
	case kind == unix.S_IFCHR && st.Rdev == 0:
		return p.WriteHeader(&tar.Header{Name: path.Join(path.Dir(name), WhiteoutPrefix+path.Base(name))})
	case seen:
		return p.WriteHeader(&tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: first})
	case kind != unix.S_IFDIR && st.Nlink > 1:
		p.linked[st.Ino] = name
	}
	h := &tar.Header{Name: name, Mode: int64(st.Mode & 0o7777), Uid: int(st.Uid), Gid: int(st.Gid), ModTime: time.Unix(st.Mtim.Sec, 0)}
	switch kind {
	case unix.S_IFREG:
		h.Typeflag, h.Size = tar.TypeReg, st.Size
	case unix.S_IFDIR:
		h.Typeflag = tar.TypeDir
	case unix.S_IFLNK:
		h.Typeflag = tar.TypeSymlink
		if h.Linkname, err = os.Readlink(file); err != nil {
			return err
		}
	default:
		for flag, bits := range special {
			if bits == kind {
				h.Typeflag, h.Devmajor, h.Devminor = byte(flag), int64(unix.Major(st.Rdev)), int64(unix.Minor(st.Rdev))
			}
		}
	}
	opaque, err := p.addXattrs(h, file)
	switch {
	case err != nil:
		return err
	case h.Size > 0:
		return p.addContent(h, file, st.Blocks*512 < st.Size)
	case opaque:
		return errors.Join(p.WriteHeader(h), p.WriteHeader(&tar.Header{Name: name + "/" + opaqueMarker}))
	}
	return p.WriteHeader(h)
}

func (p *packer) addContent(h *tar.Header, file string, hasHoles bool) error {
	f, err := os.Open(file)
	if err != nil {
		return err
	}
	defer f.Close()
	content := io.LimitReader(f, h.Size)
	if hasHoles {
		holes, err := sparse.MapOf(f, h.Size)
		if err != nil {
			return err
		}
		holes.Mark(h)
		content = holes.Gather(f)
	}
	if err := p.WriteHeader(h); err != nil {
		return err
	}
	_, err = io.CopyBuffer(p.Writer, content, p.buffer)
	return err
}

// addXattrs also reports whether the file is a folder that hides the one below it.
// One that was renamed does, and completeUpper has given it all its contents.
func (p *packer) addXattrs(h *tar.Header, file string) (opaque bool, err error) {
	n, err := unix.Llistxattr(file, p.buffer[:64<<10])
	if err != nil {
		return false, &fs.PathError{Op: "listxattr", Path: file, Err: err}
	}
	for name := range strings.FieldsFuncSeq(string(p.buffer[:n]), func(r rune) bool { return r == 0 }) {
		if mark, ok := strings.CutPrefix(name, OverlayXattr); ok {
			opaque = opaque || h.Typeflag == tar.TypeDir && (mark == "opaque" || mark == "redirect")
			continue
		}
		if n, err = unix.Lgetxattr(file, name, p.buffer[:64<<10]); err != nil {
			return false, &fs.PathError{Op: "getxattr", Path: file, Err: err}
		}
		if h.PAXRecords == nil {
			h.PAXRecords = map[string]string{}
		}
		h.PAXRecords[xattrRecord+name] = string(p.buffer[:n])
	}
	return opaque, nil
}

// Unpack makes dir of an archive that has every folder before its contents, and no
// name that leads through a link.
func Unpack(r io.Reader, dir string) error {
	archive, buffer := tar.NewReader(r), make([]byte, 256<<10)
	folders := map[string]*tar.Header{}
	for {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		file := filepath.Join(dir, path.Clean("/"+h.Name))
		if h.Typeflag == tar.TypeDir {
			folders[file], err = h, os.MkdirAll(file, 0o700)
		} else if h.Typeflag != tar.TypeChar || h.Devmajor|h.Devminor != 0 { // which an overlay would take for a whiteout
			_ = unix.Unlink(file) // the later of two entries wins
			err = create(dir, file, h, archive, buffer)
		}
		if err != nil {
			return &fs.PathError{Op: "unpack", Path: h.Name, Err: err}
		}
	}
	// These come last, or their contents would change their times and inherit their ACLs.
	for file, h := range folders {
		if err := describe(file, h); err != nil {
			return &fs.PathError{Op: "unpack", Path: h.Name, Err: err}
		}
	}
	return nil
}

func create(dir, file string, h *tar.Header, content io.Reader, buffer []byte) (err error) {
	switch h.Typeflag {
	case tar.TypeLink:
		return unix.Link(filepath.Join(dir, path.Clean("/"+h.Linkname)), file)
	case tar.TypeSymlink:
		err = unix.Symlink(h.Linkname, file)
	case tar.TypeReg:
		err = createRegular(file, h, content, buffer)
	default:
		err = unix.Mknod(file, special[h.Typeflag], int(unix.Mkdev(uint32(h.Devmajor), uint32(h.Devminor))))
	}
	if err != nil {
		return err
	}
	return describe(file, h)
}

func createRegular(file string, h *tar.Header, content io.Reader, buffer []byte) error {
	holes, err := sparse.Marked(h)
	if err != nil {
		return err
	}
	f, err := os.OpenFile(file, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if holes != nil {
		err = holes.Scatter(f, content)
	} else {
		_, err = io.CopyBuffer(struct{ io.Writer }{f}, content, buffer)
	}
	return errors.Join(err, f.Close())
}

// describe sets the owner first, since that clears capabilities and the setuid bit.
func describe(file string, h *tar.Header) error {
	err := unix.Lchown(file, h.Uid, h.Gid)
	if err == nil && h.Typeflag != tar.TypeSymlink {
		err = unix.Chmod(file, uint32(h.Mode&0o7777))
	}
	if err != nil {
		return err
	}
	for record, value := range h.PAXRecords {
		if name, ok := strings.CutPrefix(record, xattrRecord); ok && !strings.HasPrefix(name, OverlayXattr) {
			// What Linux cannot hold is left off the template's disk as well.
			if err := unix.Lsetxattr(file, name, []byte(value), 0); errors.Is(err, unix.ENOSPC) {
				return err
			}
		}
	}
	return Touch(file, unix.Timespec{Sec: h.ModTime.Unix(), Nsec: int64(h.ModTime.Nanosecond())})
}

// Touch sets the times of a file, or of a link itself.
func Touch(file string, t unix.Timespec) error {
	return unix.UtimesNanoAt(unix.AT_FDCWD, file, []unix.Timespec{t, t}, unix.AT_SYMLINK_NOFOLLOW)
}
