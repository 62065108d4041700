// Package sparse reads and writes files that spend no disk on long runs of zeros.
package sparse

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

var zeros [64 << 10]byte

// A Range is the bytes of a file from Start up to End.
type Range struct{ Start, End int64 }

// Extend adds r to a list, as part of the last range if it follows that.
func Extend(list []Range, r Range) []Range {
	if n := len(list); n > 0 && list[n-1].End == r.Start {
		list[n-1].End = r.End
		return list
	}
	return append(list, r)
}

// NextData finds the first range at or after offset that is not a hole. The
// range is empty when there is none.
func NextData(f *os.File, offset int64) (start, end int64, err error) {
	start, err = f.Seek(offset, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		return offset, offset, nil
	}
	if err != nil {
		return 0, 0, err
	}
	end, err = f.Seek(start, unix.SEEK_HOLE)
	return start, end, err
}

// Punch frees the blocks of a range, which then reads as zeros. It leaves a hole alone, since
// even there a punch costs the file system a transaction.
func Punch(f *os.File, offset, length int64) error {
	start, err := f.Seek(offset, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) || err == nil && start >= offset+length {
		return nil
	}
	if err := unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length); err != nil {
		return &os.PathError{Op: "punch a hole in", Path: f.Name(), Err: err}
	}
	return nil
}

// walk visits all that is not a hole, in pieces of at most the given size.
func walk(f *os.File, pieceSize int64, visit func(piece Range) error) error {
	for offset := int64(0); ; {
		start, end, err := NextData(f, offset)
		if err != nil || start == end {
			return err
		}
		for offset = end; start < end; start += pieceSize {
			if err := visit(Range{start, min(start+pieceSize, end)}); err != nil {
				return err
			}
		}
	}
}

// Survey sorts what is not a hole, in pieces of 64 KiB, into zeros and other data.
func Survey(f *os.File) (zero, other []Range, err error) {
	buffer := make([]byte, len(zeros))
	err = walk(f, int64(len(buffer)), func(r Range) error {
		piece := buffer[:r.End-r.Start]
		// Most data shows in its first bytes.
		for _, part := range [][]byte{piece[:min(len(piece), 512)], piece} {
			if _, err := f.ReadAt(part, r.Start); err != nil || !allZero(part) {
				other = Extend(other, r)
				return err
			}
		}
		zero = Extend(zero, r)
		return nil
	})
	return zero, other, err
}

// Copy fills the empty file dst with the content of src, in pieces of the given size. It
// leaves a hole for each hole of src, and for each piece that is all zeros.
func Copy(dst, src *os.File, pieceSize int64) error {
	info, err := src.Stat()
	if err != nil {
		return err
	}
	if err := dst.Truncate(info.Size()); err != nil {
		return err
	}
	buffer := make([]byte, pieceSize)
	return walk(src, pieceSize, func(r Range) (err error) {
		piece := buffer[:r.End-r.Start]
		if _, err := src.ReadAt(piece, r.Start); err != nil {
			return fmt.Errorf("read %s: %w", src.Name(), err)
		}
		if !allZero(piece) {
			_, err = dst.WriteAt(piece, r.Start)
		}
		return err
	})
}

// File turns large writes of zeros into holes. It suits only files in which
// no byte is written twice.
type File struct {
	io.ReadWriteSeeker
}

func (f File) Write(p []byte) (int, error) {
	if len(p) < len(zeros) || !allZero(p) {
		return f.ReadWriteSeeker.Write(p)
	}
	// The last byte is written so that the file gets its full length.
	if _, err := f.Seek(int64(len(p)-1), io.SeekCurrent); err != nil {
		return 0, err
	}
	if _, err := f.ReadWriteSeeker.Write(zeros[:1]); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Allocated is the room that files take, less their holes. One that is missing takes none.
// What they share with other files is counted in full.
func Allocated(paths ...string) (bytes int64) {
	for _, path := range paths {
		var stat unix.Stat_t
		_ = unix.Stat(path, &stat)
		bytes += min(stat.Blocks*512, stat.Size)
	}
	return bytes
}

func allZero(p []byte) bool {
	for len(p) > 0 {
		n := min(len(p), len(zeros))
		if !bytes.Equal(p[:n], zeros[:n]) {
			return false
		}
		p = p[n:]
	}
	return true
}

// Scratch returns a nameless file in dir, whose space comes back when it is
// closed or the process dies.
func Scratch(dir string) (*os.File, error) {
	f, err := os.CreateTemp(dir, ".kiln-scratch-*")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(f.Name()); err != nil {
		_ = f.Close()
		return nil, err
	}
	return f, nil
}

// Data lists what is not a hole in a file.
func Data(f *os.File) (data []Range, err error) {
	err = walk(f, 1<<62, func(r Range) error {
		data = append(data, r)
		return nil
	})
	return data, err
}
