package files

import (
	"archive/tar"
	"bufio"
	"bytes"
	"compress/bzip2"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/mikelolasagasti/xz" // which, unlike other readers of the format, bounds its dictionary

	"github.com/kilnvm/kiln/rootfs"
)

// maxWindow bounds the memory that an archive can make its decoder take.
const maxWindow = 128 << 20

func decompress(r io.Reader) (io.ReadCloser, error) {
	buffered := bufio.NewReaderSize(r, 256<<10)
	magic, _ := buffered.Peek(10)
	switch {
	case bytes.HasPrefix(magic, []byte("\x1f\x8b\x08")):
		return gzip.NewReader(buffered)
	case bytes.HasPrefix(magic, []byte("BZh")) && bytes.HasSuffix(magic, []byte("1AY&SY")):
		return io.NopCloser(bzip2.NewReader(buffered)), nil
	case bytes.HasPrefix(magic, []byte("\xfd7zXZ\x00")):
		z, err := xz.NewReader(buffered, maxWindow)
		return io.NopCloser(z), err
	case bytes.HasPrefix(magic, []byte("\x28\xb5\x2f\xfd")):
		z, err := zstd.NewReader(buffered, zstd.WithDecoderMaxWindow(maxWindow), zstd.WithDecoderConcurrency(1))
		if err != nil {
			return nil, err
		}
		return z.IOReadCloser(), nil
	}
	return io.NopCloser(buffered), nil
}

// Unpack adds a tar archive, compressed or not, to a tree.
func Unpack(ctx context.Context, tree *rootfs.Tree, archive io.Reader) error {
	r, err := decompress(archive)
	if err != nil {
		return err
	}
	defer r.Close()
	return tree.Unpack(ctx, r)
}

// IsArchive reports whether ADD would unpack the item. As in Docker, its name has no say.
func (it Item) IsArchive() bool {
	if it.File.Type != tar.TypeReg {
		return false
	}
	r, err := decompress(it.Open(it.File))
	if err != nil {
		return errors.Is(err, xz.ErrMemlimit) // for Unpack to report
	}
	defer r.Close()
	_, err = tar.NewReader(r).Next()
	return err == nil || errors.Is(err, tar.ErrInsecurePath) || errors.Is(err, xz.ErrMemlimit) || errors.Is(err, zstd.ErrWindowSizeExceeded)
}

// Extract puts an archive's contents into dest, with the modes that it gives them.
// scratch is an empty tree.
func (l *Layer) Extract(it Item, dest string, scratch *rootfs.Tree) error {
	if err := Unpack(l.ctx, scratch, it.Open(it.File)); err != nil {
		return fmt.Errorf("unpack %s: %w", it.Name, err)
	}
	return l.copy(Item{File: scratch.Root(), Open: scratch.Open}, dest, nil)
}
