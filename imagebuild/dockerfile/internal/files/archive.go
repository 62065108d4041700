package files

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/kilnvm/kiln/internal/decompress"
	"github.com/kilnvm/kiln/rootfs"
)

// Unpack adds a tar archive, compressed or not, to a tree.
func Unpack(ctx context.Context, tree *rootfs.Tree, archive io.Reader) error {
	r, err := decompress.NewReader(archive)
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
	r, err := decompress.NewReader(it.Open(it.File))
	if err != nil {
		return decompress.OverLimit(err) // for Unpack to report
	}
	defer r.Close()
	_, err = tar.NewReader(r).Next()
	return err == nil || errors.Is(err, tar.ErrInsecurePath) || decompress.OverLimit(err)
}

// Extract puts an archive's contents into dest, with the modes that it gives them.
// scratch is an empty tree.
func (l *Layer) Extract(it Item, dest string, scratch *rootfs.Tree) error {
	if err := Unpack(l.ctx, scratch, it.Open(it.File)); err != nil {
		return fmt.Errorf("unpack %s: %w", it.Name, err)
	}
	return l.copy(Item{File: scratch.Root(), Open: scratch.Open}, dest, nil)
}
