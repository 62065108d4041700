package transfer

import (
	"archive/tar"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"time"
)

// walk visits the members of a guest's archive, which must be one file or one tree.
// It makes their names and hard links relative to the first member, which is ".".
func walk(archive io.Reader, visit func(h *tar.Header, content io.Reader) error) error {
	members := tar.NewReader(truncationCheck{archive})
	var top string
	for isTree := false; ; {
		h, err := members.Next()
		switch {
		case errors.Is(err, io.EOF) && top != "":
			return nil
		case errors.Is(err, io.EOF):
			return errors.New("the sandbox sent an empty archive")
		case err != nil:
			return fmt.Errorf("read the sandbox's archive: %w", err)
		}
		first := top == ""
		if first {
			top, isTree = path.Clean(h.Name), h.Typeflag == tar.TypeDir
		}
		name, ok := beneath(top, h.Name)
		if !ok || (!first && (!isTree || name == ".")) {
			return fmt.Errorf("the sandbox sent %q, which is outside what was asked for", h.Name)
		}
		if h.Typeflag == tar.TypeLink {
			if h.Linkname, ok = beneath(top, h.Linkname); !ok || first {
				return fmt.Errorf("the sandbox sent %q as a hard link to something outside what was asked for", h.Name)
			}
		}
		h.Name = name
		if err := visit(h, members); err != nil {
			return err
		}
	}
}

func beneath(top, name string) (string, bool) {
	if path.IsAbs(name) || slices.Contains(strings.Split(name, "/"), "..") {
		return "", false
	}
	switch name = path.Clean(name); top {
	case name:
		return ".", true
	case ".":
		return name, true
	}
	return strings.CutPrefix(name, top+"/")
}

// truncationCheck makes an archive that lacks its end marker an error; package tar would
// take one that stops between two members as whole.
type truncationCheck struct{ io.Reader }

func (e truncationCheck) Read(p []byte) (int, error) {
	n, err := e.Reader.Read(p)
	if errors.Is(err, io.EOF) {
		if err = nil; n == 0 {
			err = io.ErrUnexpectedEOF
		}
	}
	return n, err
}

// repack copies a guest's archive, calling its first member name.
func repack(w io.Writer, archive io.Reader, name string) error {
	out := tar.NewWriter(w)
	err := walk(archive, func(h *tar.Header, content io.Reader) error {
		h.Name, h.Format = path.Join(name, h.Name), tar.FormatPAX
		switch h.Typeflag {
		case tar.TypeDir:
			h.Name += "/"
		case tar.TypeLink:
			h.Linkname = path.Join(name, h.Linkname)
		}
		if err := out.WriteHeader(h); err != nil {
			return err
		}
		_, err := io.Copy(out, content)
		return err
	})
	if err != nil {
		return err
	}
	return out.Close()
}

// unpack writes a guest's archive as name in dir, and touches nothing else in dir.
// It makes only files, folders and links, owned by this user, with no setuid,
// setgid or sticky bits. Folders that exist keep their modes.
func unpack(archive io.Reader, dir, name string, warn func(string)) error {
	parent, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer parent.Close()
	u := unpacker{root: parent, warn: warn}
	defer func() { u.root.Close() }()
	err = walk(archive, func(h *tar.Header, content io.Reader) error {
		switch {
		case h.Name != ".":
			return u.write(h, content)
		case h.Typeflag == tar.TypeDir:
			return u.enter(name, h)
		case h.Typeflag != tar.TypeReg && h.Typeflag != tar.TypeSymlink:
			return errors.New("it is not a file, a folder or a link")
		}
		h.Name = name
		return u.write(h, content)
	})
	return errors.Join(err, u.finish())
}

type unpacker struct {
	root *os.Root
	warn func(string)
	made []madeFolder // parents first
}

// madeFolder gets its mode and time last, as writing in it needs one and changes the other.
type madeFolder struct {
	name     string
	mode     fs.FileMode
	modified time.Time
}

// enter makes the top of the tree the root, so that no link leads to its neighbours.
func (u *unpacker) enter(name string, h *tar.Header) error {
	if err := u.mkdir(name, h); err != nil {
		return err
	}
	tree, err := u.root.OpenRoot(name)
	if err != nil {
		return err
	}
	if u.root = tree; len(u.made) == 1 {
		u.made[0].name = "."
	}
	return nil
}

func (u *unpacker) write(h *tar.Header, content io.Reader) error {
	switch h.Typeflag {
	case tar.TypeDir:
		return u.mkdir(h.Name, h)
	case tar.TypeReg:
		return u.replace(h.Name, func(draft string) error { return u.writeFile(draft, h, content) })
	case tar.TypeSymlink:
		return u.replace(h.Name, func(draft string) error { return u.root.Symlink(h.Linkname, draft) })
	case tar.TypeLink:
		return u.replace(h.Name, func(draft string) error { return u.root.Link(h.Linkname, draft) })
	}
	u.warn(fmt.Sprintf("left out %q: not a file, a folder or a link", h.Name))
	return nil
}

func (u *unpacker) mkdir(name string, h *tar.Header) error {
	if info, err := u.root.Lstat(name); err == nil {
		if !info.IsDir() {
			return fmt.Errorf("cannot replace %q, which is not a folder, by a folder", name)
		}
		return nil
	}
	if err := u.root.Mkdir(name, 0o700); err != nil {
		return err
	}
	u.made = append(u.made, madeFolder{name, fs.FileMode(h.Mode).Perm(), h.ModTime})
	return nil
}

// replace moves what create makes over name. So nothing is written through a link
// that is there, and a transfer that breaks leaves the old file.
func (u *unpacker) replace(name string, create func(draft string) error) error {
	if info, err := u.root.Lstat(name); err == nil && info.Mode()&(fs.ModeDir|fs.ModeDevice) != 0 {
		return fmt.Errorf("cannot replace the folder or device %q by a file", name)
	}
	draft := path.Join(path.Dir(name), ".kiln-"+rand.Text())
	defer u.root.Remove(draft) //nolint:errcheck // it has usually gone
	if err := create(draft); err != nil {
		if failed, ok := errors.AsType[*fs.PathError](err); ok {
			err = failed.Err // the draft's name would only confuse
		}
		return fmt.Errorf("write %q: %w", name, err)
	}
	return u.root.Rename(draft, name)
}

func (u *unpacker) writeFile(name string, h *tar.Header, content io.Reader) error {
	f, err := u.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
	if err := errors.Join(err, f.Chmod(fs.FileMode(h.Mode).Perm()), f.Close()); err != nil {
		return err
	}
	return u.root.Chtimes(name, time.Time{}, h.ModTime)
}

func (u *unpacker) finish() error {
	for _, f := range slices.Backward(u.made) {
		if err := errors.Join(u.root.Chtimes(f.name, time.Time{}, f.modified), u.root.Chmod(f.name, f.mode)); err != nil {
			return err
		}
	}
	return nil
}
