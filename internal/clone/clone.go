// Package clone copies disk and memory files at the least cost that the file
// system allows: by reflink where it can, else by a copy that keeps holes.
package clone

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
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

// Rewrite is File without the reflink, so dst gets blocks of its own, in order.
func Rewrite(dst, src *os.File) error {
	info, err := src.Stat()
	if err != nil {
		return err
	}
	if err := dst.Truncate(info.Size()); err != nil {
		return err
	}
	buffer := make([]byte, 256<<10)
	for offset := int64(0); ; {
		start, end, err := NextData(src, offset)
		if err != nil || start == end {
			return err
		}
		for offset = start; offset < end; {
			piece := buffer[:min(int64(len(buffer)), end-offset)]
			if _, err := src.ReadAt(piece, offset); err != nil {
				return fmt.Errorf("read %s: %w", src.Name(), err)
			}
			if !bytes.Equal(piece, zeros[:len(piece)]) {
				if _, err := dst.WriteAt(piece, offset); err != nil {
					return err
				}
			}
			offset += int64(len(piece))
		}
	}
}

var zeros [256 << 10]byte

// NextData finds the first range at or after offset that is not a hole. The
// range is empty when there is none.
func NextData(f *os.File, offset int64) (start, end int64, err error) {
	start, err = f.Seek(offset, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) || errors.Is(err, io.EOF) {
		return offset, offset, nil
	}
	if err != nil {
		return 0, 0, err
	}
	end, err = f.Seek(start, unix.SEEK_HOLE)
	return start, end, err
}

// Extents counts the pieces that f is stored in, which is what a reflink of it
// costs. It is zero where the file system does not say.
func Extents(f *os.File) int {
	// struct fiemap, with room for no extent: the kernel then only counts them.
	request := struct {
		start, length                  uint64
		flags, mapped, count, reserved uint32
	}{length: ^uint64(0)}
	const fsIocFiemap = 0xc020660b
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), fsIocFiemap, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return 0
	}
	return int(request.mapped)
}
