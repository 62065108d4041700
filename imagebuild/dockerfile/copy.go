package dockerfile

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/kilnvm/kiln/imagebuild/dockerfile/internal/files"
	"github.com/kilnvm/kiln/imagebuild/dockerfile/internal/plan"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/rootfs"
)

func (b *build) prepareCopy(ctx context.Context, s *stage, c *plan.Copy, temporary *undo.Stack) (a action, err error) {
	a.inputs = []any{c}
	fetched := make([][]files.Item, len(c.Sources))
	for i, source := range c.Sources {
		var digest string
		switch {
		case source.Content != nil, source.Checksum != "": // the instruction tells all
		case source.URL != "":
			fetched[i] = make([]files.Item, 1)
			fetched[i][0], digest, err = b.download(ctx, source, temporary)
		default:
			digest, err = b.digest(ctx, c.From, source.Selection)
		}
		if err != nil {
			return a, err
		}
		a.inputs = append(a.inputs, digest)
	}
	a.do = func(w io.Writer) error {
		tree, err := b.tree(ctx, s)
		if err != nil {
			return err
		}
		for i, source := range c.Sources {
			if fetched[i] == nil {
				if fetched[i], err = b.items(ctx, c.From, source, temporary); err != nil {
					return err
				}
			}
		}
		layer := files.NewLayer(ctx, w, tree.Root())
		if layer.Mode, err = files.ParseMode(c.Chmod); err != nil {
			return err
		}
		// WORKDIR may follow a USER that does not exist yet, if it has nothing to make.
		if len(c.Sources) > 0 || !layer.IsFolder(c.Dest) {
			if layer.Owner, err = files.LookupOwner(tree, c.Chown); err != nil {
				return err
			}
		}
		if err := b.copy(layer, c, fetched); err != nil {
			return err
		}
		return layer.Close()
	}
	return a, nil
}

func (b *build) items(ctx context.Context, from *plan.Stage, source plan.Source, temporary *undo.Stack) ([]files.Item, error) {
	switch {
	case source.Content != nil:
		f := &rootfs.File{Mode: 0o644, Size: int64(len(*source.Content)), ModTime: time.Now()}
		return []files.Item{single(source.Name, strings.NewReader(*source.Content), f)}, nil
	case source.URL != "":
		item, _, err := b.download(ctx, source, temporary)
		return []files.Item{item}, err
	}
	return b.pick(ctx, from, source.Selection)
}

// copy is given the items of each source.
func (b *build) copy(layer *files.Layer, c *plan.Copy, items [][]files.Item) error {
	if strings.HasSuffix(c.Dest, "/") {
		if err := layer.MakeFolder(c.Dest); err != nil {
			return err
		}
	}
	several := len(slices.Concat(items...)) > 1
	for i, source := range c.Sources {
		for _, item := range items[i] {
			var err error
			switch {
			case source.Unpack && item.IsArchive():
				err = b.extract(layer, item, c.Dest)
			case several && item.File.Type != tar.TypeDir && !layer.IsFolder(c.Dest):
				err = fmt.Errorf("several sources need a folder to go to; write %s/", c.Dest)
			default:
				err = layer.Copy(item, c.Dest)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

func (b *build) extract(layer *files.Layer, archive files.Item, dest string) error {
	scratch, err := rootfs.NewTree(b.Dir, b.Limits)
	if err != nil {
		return err
	}
	return errors.Join(layer.Extract(archive, dest, scratch), scratch.Close())
}
