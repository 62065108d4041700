package artifact

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"os"

	"github.com/klauspost/compress/zstd"
)

// window bounds the memory that a stream can make its reader use.
const window = 8 << 20

// compress gives the same bytes for the same input, so a registry stores a disk once.
func compress(w io.Writer, write func(io.Writer) error) error {
	z, err := zstd.NewWriter(w, zstd.WithWindowSize(window))
	if err != nil {
		return err
	}
	return cmp.Or(write(z), z.Close())
}

// decompress fails unless read takes all that there is, and r then ends cleanly, which is
// where a digest is checked.
func decompress(r io.Reader, read func(io.Reader) error) error {
	z, err := zstd.NewReader(r, zstd.WithDecoderMaxWindow(window), zstd.WithDecoderConcurrency(1))
	if err != nil {
		return err
	}
	defer z.Close()
	if err := read(z); err != nil {
		return err
	}
	n, err := io.CopyN(io.Discard, z, 1)
	if n > 0 {
		return invalid("a layer is longer than it says")
	}
	if errors.Is(err, io.EOF) {
		_, err = io.Copy(io.Discard, r)
	}
	return err
}

// WriteDisk writes the layer of the base disk at path, and returns the disk's size.
func WriteDisk(w io.Writer, path string) (size int64, err error) {
	f, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	err = compress(w, func(w io.Writer) (err error) {
		size, err = io.Copy(w, f)
		return err
	})
	return size, err
}

// ReadDisk makes the file at path from a disk's layer, which must unpack to size bytes.
// room is asked now and then whether to go on.
func ReadDisk(r io.Reader, path string, size int64, room func() error) error {
	return decompress(r, func(r io.Reader) error {
		return create(path, size, func(f *os.File) error { return fill(f, r, 0, size, room) })
	})
}

// create makes a file that is all hole, and that a jailed VMM can read.
func create(path string, size int64, write func(*os.File) error) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	if err = errors.Join(f.Chmod(0o644), f.Truncate(size)); err == nil {
		err = write(f)
	}
	return errors.Join(err, f.Close())
}

const (
	piece     = 64 << 10
	roomEvery = 32 << 20
)

var zeros [piece]byte

// fill copies r to f from offset up to end, and leaves holes where it has only zeros.
func fill(f *os.File, r io.Reader, offset, end int64, room func() error) error {
	buffer := make([]byte, min(piece, end-offset))
	for done := int64(0); offset < end; done += piece {
		if done%roomEvery == 0 {
			if err := room(); err != nil {
				return err
			}
		}
		data := buffer[:min(piece, end-offset)]
		if _, err := io.ReadFull(r, data); errors.Is(err, io.EOF) {
			return io.ErrUnexpectedEOF
		} else if err != nil {
			return err
		}
		if !bytes.Equal(data, zeros[:len(data)]) {
			if _, err := f.WriteAt(data, offset); err != nil {
				return err
			}
		}
		offset += int64(len(data))
	}
	return nil
}
