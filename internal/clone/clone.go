// Package clone copies disk and memory files at the least cost that the file
// system allows: by reflink where it can, else by a copy that keeps holes.
package clone

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/sparse"
)

// Path makes dst, which must not exist, a copy of src that all can read,
// whatever the umask. It leaves no dst behind on failure.
func Path(dst, src string) error {
	in, err := os.Open(src)
	if err != nil {
		return err
	}
	defer in.Close()
	return To(dst, in)
}

// To is Path for a source that is already open.
func To(dst string, src *os.File) error {
	out, err := os.OpenFile(dst, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	if err := errors.Join(File(out, src), out.Chmod(0o644), out.Close()); err != nil {
		_ = os.Remove(dst)
		return err
	}
	return nil
}

// File fills the empty file dst with the content of src.
func File(dst, src *os.File) error {
	if unix.IoctlFileClone(int(dst.Fd()), int(src.Fd())) == nil {
		return nil
	}
	return Rewrite(dst, src)
}

// Probe returns why files in dir cannot be copied by reflink, or nil if they can.
func Probe(dir string) error {
	src, err := sparse.Scratch(dir)
	if err != nil {
		return err
	}
	defer src.Close()
	dst, err := sparse.Scratch(dir)
	if err != nil {
		return err
	}
	defer dst.Close()
	return unix.IoctlFileClone(int(dst.Fd()), int(src.Fd()))
}

// Rewrite is File without the reflink, so dst gets blocks of its own, in order.
func Rewrite(dst, src *os.File) error { return sparse.Copy(dst, src, 256<<10) }
