package source

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"

	"github.com/kilnvm/kiln/internal/decompress"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/rootfs/internal/fault"
)

const (
	maxMembers    = 50_000
	maxMemberName = 512
)

// archive reads the members of a tar file in place. Nothing is extracted, so
// names and links in it can lead only to other members.
type archive struct {
	f       *os.File
	members map[string]member
}

type member struct {
	offset, size int64
	link         string // the member that this one stands for
}

func (a *archive) Close() error { return a.f.Close() }

func (l Local) openArchive(ctx context.Context, file string) (*archive, error) {
	f, err := os.Open(file)
	if err != nil {
		return nil, err
	}
	a := &archive{f: f, members: map[string]member{}}
	if err = l.expand(ctx, a); err == nil {
		err = a.scan(ctx)
	}
	if err == nil {
		return a, nil
	}
	_ = a.Close()
	var host *fs.PathError
	if ctx.Err() != nil || fault.Known(err) || errors.As(err, &host) {
		return nil, err
	}
	return nil, fault.Invalid("the file is truncated or not a tar archive: %w", err)
}

// expand swaps a compressed archive, as from `docker save | gzip`, for a plain one.
func (l Local) expand(ctx context.Context, a *archive) error {
	br := bufio.NewReader(a.f)
	if decompress.Sniff(br) == decompress.None {
		return nil
	}
	r, err := decompress.NewReader(br)
	if err != nil {
		return err
	}
	defer r.Close()
	plain, err := sparse.Scratch(l.ScratchDir)
	if err != nil {
		return err
	}
	defer a.f.Close()
	a.f = plain
	for size := int64(0); ctx.Err() == nil; {
		n, err := io.CopyN(plain, r, 1<<20)
		if size += n; size > l.MaxSize {
			return tooLarge("the unpacked archive is", l.MaxSize)
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
	return ctx.Err()
}

func memberName(name string) string { return path.Clean("/" + name) }

func (a *archive) scan(ctx context.Context) error {
	if _, err := a.f.Seek(0, io.SeekStart); err != nil {
		return err
	}
	tr := tar.NewReader(a.f)
	for range maxMembers {
		h, err := tr.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if len(h.Name) > maxMemberName || len(h.Linkname) > maxMemberName {
			continue
		}
		switch name := memberName(h.Name); h.Typeflag {
		case tar.TypeReg:
			offset, err := a.f.Seek(0, io.SeekCurrent)
			if err != nil {
				return err
			}
			a.members[name] = member{offset: offset, size: h.Size}
		case tar.TypeLink:
			a.members[name] = member{link: memberName(h.Linkname)}
		case tar.TypeSymlink: // how `docker save` stores a repeated layer
			a.members[name] = member{link: path.Join(path.Dir(name), h.Linkname)}
		}
	}
	return fault.TooLarge("the archive has %d members or more", maxMembers)
}

func (a *archive) section(name string) (*io.SectionReader, error) {
	name = memberName(name)
	for range 8 {
		m, ok := a.members[name]
		if !ok {
			break
		}
		if m.link == "" {
			return io.NewSectionReader(a.f, m.offset, m.size), nil
		}
		name = m.link
	}
	return nil, fs.ErrNotExist
}

func (a *archive) open(name string) (io.ReadCloser, error) {
	r, err := a.section(name)
	if err != nil {
		return nil, err
	}
	return io.NopCloser(r), nil
}
