package rootfs

import (
	"context"
	"fmt"
	"io"
	"os"

	"github.com/kilnvm/kiln/rootfs/internal/ext4"
	"github.com/kilnvm/kiln/rootfs/internal/flatten"
	"github.com/kilnvm/kiln/rootfs/internal/source"
)

// A Tree is a file tree that layers are stacked on, for those who make layers of their
// own. No name in it ever reaches the operating system. After an error it is good only
// for Close.
type Tree struct{ flat *flatten.Tree }

// A File is an entry of a Tree, which hard links may give several names. It must not
// be changed.
type File = flatten.Inode

// NewTree returns an empty tree that keeps its files' contents in dir, under no name.
func NewTree(dir string, limits Limits) (*Tree, error) {
	limits = limits.withDefaults()
	flat, err := flatten.New(dir, flatten.Limits{Size: limits.Size, Entries: limits.Entries, Depth: limits.Depth})
	if err != nil {
		return nil, err
	}
	return &Tree{flat}, nil
}

// Close frees the tree's space.
func (t *Tree) Close() error { return t.flat.Close() }

// Root returns the top directory.
func (t *Tree) Root() *File { return t.flat.Root() }

// Open returns the contents of a regular file.
func (t *Tree) Open(f *File) io.Reader { return t.flat.Open(f) }

// Apply stacks a layer, an uncompressed tar stream, and reads it to its very end.
func (t *Tree) Apply(ctx context.Context, layer io.Reader) error { return t.flat.Apply(ctx, layer) }

// Unpack is Apply for an archive that is no layer: it refuses a whiteout's name.
func (t *Tree) Unpack(ctx context.Context, archive io.Reader) error {
	return t.flat.Unpack(ctx, archive)
}

// ApplyImage stacks all the layers of an image.
func (t *Tree) ApplyImage(ctx context.Context, image string, opts Options) error {
	p := &progress{print: opts.Progress}
	im, err := opts.open(ctx, image, os.TempDir(), p)
	if err == nil {
		defer im.Close()
		err = t.applyImage(ctx, im, p)
	}
	if err != nil {
		return fmt.Errorf("image %s: %w", image, err)
	}
	return nil
}

func (t *Tree) applyImage(ctx context.Context, im *source.Image, p *progress) error {
	unpacked := p.meter("unpacking", storedSize(im))
	for i := range im.Layers {
		err := im.ReadLayer(ctx, i, unpacked, func(layer io.Reader) error { return t.Apply(ctx, layer) })
		if err != nil {
			return fmt.Errorf("layer %d of %d: %w", i+1, len(im.Layers), err)
		}
	}
	return nil
}

// ApplyDisk stacks the files of a disk that Build or WriteDisk wrote.
func (t *Tree) ApplyDisk(ctx context.Context, disk *os.File) error {
	r, w := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		_ = w.CloseWithError(ext4.Read(w, disk))
	}()
	err := t.Apply(ctx, r)
	_ = r.Close()
	<-done
	return err
}

// FillHoles has WriteDisk write sparse files whole, as release 1 of ApplyDisk needs them.
func (t *Tree) FillHoles() error { return t.flat.FillHoles() }

// WriteDisk writes the tree as Build writes an image. tell, if not nil, is like
// Options.Progress.
func (t *Tree) WriteDisk(ctx context.Context, out string, tell func(line string)) error {
	return publish(out, func(f *os.File) error {
		_, err := t.write(ctx, f, &progress{print: tell})
		return err
	})
}

// write returns the number of entries.
func (t *Tree) write(ctx context.Context, f *os.File, p *progress) (int, error) {
	report, err := ext4.Write(ctx, t.flat, f, p.meter("writing ext4", 0))
	if err == nil && report.Omitted > 0 {
		p.note(fmt.Sprintf("left out %d entries or attributes that cannot be on a root disk; the first is %s", report.Omitted, report.FirstOmitted))
	}
	return report.Entries, err
}
