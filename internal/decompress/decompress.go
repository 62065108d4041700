// Package decompress unpacks a stream in whichever format its first bytes name, with a
// bound on the memory that the stream can make its decoder take.
package decompress

import (
	"bufio"
	"bytes"
	"compress/bzip2"
	"errors"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/mikelolasagasti/xz" // which, unlike other readers of the format, bounds its dictionary
)

// maxWindow is the bound of zstd's own tool, and what Linux's build packs a kernel with.
const maxWindow = 128 << 20

// A Format is a kind of compression.
type Format int

// The formats.
const (
	None Format = iota
	Gzip
	Zstd
	XZ
	Bzip2
)

// Sniff tells a stream's format, and consumes none of it.
func Sniff(r *bufio.Reader) Format {
	magic, _ := r.Peek(10) // a read error comes back on the first Read
	switch {
	case bytes.HasPrefix(magic, []byte("\x1f\x8b\x08")):
		return Gzip
	case bytes.HasPrefix(magic, []byte("\x28\xb5\x2f\xfd")),
		len(magic) >= 4 && magic[0]&0xf0 == 0x50 && string(magic[1:4]) == "\x2a\x4d\x18": // a skippable frame
		return Zstd
	case bytes.HasPrefix(magic, []byte("\xfd7zXZ\x00")):
		return XZ
	case bytes.HasPrefix(magic, []byte("BZh")) && bytes.HasSuffix(magic, []byte("1AY&SY")):
		return Bzip2
	}
	return None
}

// NewReader unpacks r. A stream in no known format passes through as it is.
func NewReader(r io.Reader) (io.ReadCloser, error) {
	buffered := bufio.NewReaderSize(r, 256<<10)
	switch Sniff(buffered) {
	case Gzip:
		return gzip.NewReader(buffered)
	case Zstd:
		z, err := zstd.NewReader(buffered, zstd.WithDecoderMaxWindow(maxWindow), zstd.WithDecoderConcurrency(1))
		if err != nil {
			return nil, err
		}
		return z.IOReadCloser(), nil
	case XZ:
		z, err := xz.NewReader(buffered, maxWindow)
		return io.NopCloser(z), err
	case Bzip2:
		return io.NopCloser(bzip2.NewReader(buffered)), nil
	}
	return io.NopCloser(buffered), nil
}

// OverLimit reports whether err refuses a stream for the memory that it asks for.
func OverLimit(err error) bool {
	return errors.Is(err, xz.ErrMemlimit) || errors.Is(err, zstd.ErrWindowSizeExceeded)
}
