package flatten

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"path"
	"strings"

	"github.com/docker/go-units"

	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/rootfs/internal/fault"
)

const (
	whiteoutPrefix = ".wh."
	aufsPrefix     = ".wh..wh."
	opaqueMarker   = ".wh..wh..opq"
	xattrPrefix    = "SCHILY.xattr."
)

// Apply stacks an uncompressed layer on the tree. It reads the stream to its
// very end, so a reader that checks a digest there is always heard.
func (t *Tree) Apply(ctx context.Context, layer io.Reader) error { return t.apply(ctx, layer, true) }

// Unpack is Apply for an archive in which a whiteout's name would mean a file.
func (t *Tree) Unpack(ctx context.Context, archive io.Reader) error {
	return t.apply(ctx, archive, false)
}

func (t *Tree) apply(ctx context.Context, layer io.Reader, whiteouts bool) error {
	t.layer++
	stream := &meter{ctx, t, layer}
	tr := tar.NewReader(stream)
	for {
		h, err := tr.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return malformed(err)
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if !whiteouts && strings.Contains("/"+h.Name, "/"+whiteoutPrefix) {
			return fault.Invalid("entry %.200q: no name in an image can start with %q; leave it out", h.Name, whiteoutPrefix)
		}
		if err := t.add(h, tr); err != nil {
			return fmt.Errorf("entry %.200q: %w", h.Name, err)
		}
	}
	if _, err := io.Copy(io.Discard, stream); err != nil {
		return malformed(err)
	}
	return t.spool.Flush()
}

// malformed blames the layer for an error, unless the cause lies elsewhere.
func malformed(err error) error {
	var host *fs.PathError
	switch {
	case fault.Known(err), errors.As(err, &host), errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		return err
	case errors.Is(err, io.ErrUnexpectedEOF):
		return fault.Invalid("the layer is truncated; build or save the image again")
	}
	return fault.Invalid("the layer is not a sound tar archive (plain, gzip or zstd): %w", err)
}

// meter ends a stream at the size limit, or when the context does.
type meter struct {
	ctx context.Context
	t   *Tree
	r   io.Reader
}

func (m *meter) Read(p []byte) (int, error) {
	if err := m.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := m.r.Read(p)
	if m.t.streamed += int64(n); m.t.streamed > m.t.limits.Size {
		return 0, m.t.tooBig()
	}
	return n, err
}

func (t *Tree) tooBig() error {
	return fault.TooLarge("the layers unpack to more than the limit of %s", units.BytesSize(float64(t.limits.Size)))
}

// split returns the components of an entry's name; none for the root.
func split(name string) ([]string, error) {
	name = path.Clean(strings.TrimLeft(name, "/"))
	if name == ".." || strings.HasPrefix(name, "../") {
		return nil, fault.Invalid("it escapes the image's root")
	}
	if name == "." {
		return nil, nil
	}
	if len(name) > maxPath {
		return nil, fault.Invalid("its path is longer than %d bytes", maxPath)
	}
	return strings.Split(name, "/"), nil
}

func (t *Tree) add(h *tar.Header, contents io.Reader) error {
	if err := t.count(footprint(h)); err != nil || h.Typeflag == tar.TypeXGlobalHeader {
		return err
	}
	p, err := split(h.Name)
	if err != nil {
		return err
	}
	if len(p) == 0 && h.Typeflag != tar.TypeDir {
		return fault.Invalid("the root must be a directory")
	}
	if len(p) == 0 {
		return describe(t.root, h)
	}
	name := p[len(p)-1]
	if strings.HasPrefix(p[0], aufsPrefix) && p[0] != opaqueMarker {
		return nil // AUFS's bookkeeping, found in old images
	}
	if strings.HasPrefix(name, whiteoutPrefix) {
		return t.whiteout(p[:len(p)-1], name)
	}
	dir, err := t.parent(p)
	if err != nil {
		return err
	}

	n := dir.Child(name)
	switch h.Typeflag {
	case tar.TypeLink:
		n, err = t.linkTarget(h.Linkname)
	case tar.TypeDir:
		if n == nil || n.Type != tar.TypeDir {
			n = impliedDir()
		}
		err = describe(n, h)
	default:
		n, err = t.newFile(h, contents)
	}
	if err != nil {
		return err
	}
	t.link(dir, name, n)
	return nil
}

func footprint(h *tar.Header) int {
	size := len(path.Base(h.Name))
	if h.Typeflag == tar.TypeSymlink {
		size += len(h.Linkname)
	}
	for key, value := range h.PAXRecords {
		if strings.HasPrefix(key, xattrPrefix) {
			size += len(key) + len(value) + 32 // and a map slot
		}
	}
	return size
}

func (t *Tree) whiteout(parent []string, marker string) error {
	name := strings.TrimPrefix(marker, whiteoutPrefix)
	if name == "" || name == "." || name == ".." {
		return fault.Invalid("the whiteout names no file")
	}
	_, dir, err := t.resolve(parent)
	switch {
	case err != nil || dir == nil:
		return err
	case marker == opaqueMarker:
		t.hideChildren(dir)
	default:
		t.hide(dir, name)
	}
	return nil
}

func (t *Tree) linkTarget(name string) (*Inode, error) {
	p, err := split(name)
	if err != nil {
		return nil, fmt.Errorf("hard link to %.200q: %w", name, err)
	}
	if len(p) > 0 {
		_, dir, err := t.resolve(p[:len(p)-1])
		if err != nil {
			return nil, err
		}
		if dir != nil {
			if n := dir.Child(p[len(p)-1]); n != nil && n.Type != tar.TypeDir {
				return n, nil
			}
		}
	}
	return nil, fault.Invalid("hard link to %.200q, which is missing or a directory", name)
}

func (t *Tree) newFile(h *tar.Header, contents io.Reader) (*Inode, error) {
	n := &Inode{Type: h.Typeflag}
	if err := describe(n, h); err != nil {
		return nil, err
	}
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse:
		if h.Size > t.limits.Size-t.spooled {
			return nil, t.tooBig()
		}
		n.Type, n.Size, n.offset = tar.TypeReg, h.Size, t.spooled
		t.spooled += h.Size
		if err := t.findHoles(n, h); err != nil {
			return nil, err
		}
		if _, err := t.spool.ReadFrom(contents); err != nil {
			return nil, malformed(err)
		}
	case tar.TypeSymlink:
		if h.Linkname == "" || len(h.Linkname) > maxPath {
			return nil, fault.Invalid("a symbolic link's target must have 1 to %d bytes", maxPath)
		}
		n.Mode, n.Target = 0o777, strings.Clone(h.Linkname)
	case tar.TypeChar, tar.TypeBlock:
		if uint64(h.Devmajor) >= 1<<12 || uint64(h.Devminor) >= 1<<20 {
			return nil, fault.Invalid("Linux has no device number %d:%d", h.Devmajor, h.Devminor)
		}
		n.Major, n.Minor = uint32(h.Devmajor), uint32(h.Devminor)
	case tar.TypeFifo:
	default:
		return nil, fault.Invalid("unknown entry type %q", h.Typeflag)
	}
	return n, nil
}

func (t *Tree) findHoles(n *Inode, h *tar.Header) (err error) {
	if n.Holes, err = sparse.Marked(h); err != nil {
		return fault.Invalid("%w", err)
	} else if n.Holes == nil {
		return nil
	}
	n.Size, t.holes = n.Holes.Size, min(t.holes+n.Holes.Size-h.Size, t.limits.Size)
	t.metadata += int64(16 * len(n.Holes.Data))
	return nil
}

// FillHoles has them count as data, on the disk and towards the limit.
func (t *Tree) FillHoles() error {
	if t.filled = true; t.streamed+t.holes > t.limits.Size {
		return t.tooBig()
	}
	return nil
}

// Filled reports that FillHoles has been called.
func (t *Tree) Filled() bool { return t.filled }

// describe replaces n's metadata with the header's.
func describe(n *Inode, h *tar.Header) error {
	if uint64(h.Uid) >= math.MaxUint32 || uint64(h.Gid) >= math.MaxUint32 {
		return fault.Invalid("Linux has no owner %d:%d", h.Uid, h.Gid)
	}
	n.Mode, n.UID, n.GID, n.ModTime, n.Xattrs = uint16(h.Mode&0o7777), uint32(h.Uid), uint32(h.Gid), h.ModTime, nil
	n.Implied = false
	for key, value := range h.PAXRecords {
		if name, ok := strings.CutPrefix(key, xattrPrefix); ok {
			if n.Xattrs == nil {
				n.Xattrs = map[string]string{}
			}
			n.Xattrs[strings.Clone(name)] = strings.Clone(value)
		}
	}
	return nil
}
