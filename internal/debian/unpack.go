package debian

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"strconv"
	"strings"

	"github.com/kilnvm/kiln/internal/debian/download"
	"github.com/kilnvm/kiln/internal/decompress"
)

// Walk downloads and verifies p, then calls visit for each regular file in it,
// with an absolute name such as /boot/vmlinuz.
func (m *Mirror) Walk(ctx context.Context, p Package, visit func(name string, content io.Reader) error) error {
	m.progress(fmt.Sprintf("downloading %s %s (%.1f MB)", p.Name, p.Version, float64(p.Size)/1e6))
	deb, err := download.File(ctx, m.scratch, download.Request{
		URL: m.url + "/" + p.Filename, SHA256: p.SHA256, MaxSize: p.Size, Progress: m.progress,
	})
	if err != nil {
		return err
	}
	defer deb.Close()
	if err := walkDeb(ctx, deb, visit); err != nil {
		return fmt.Errorf("unpack %s: %w", p.Name, err)
	}
	return nil
}

func walkDeb(ctx context.Context, deb io.Reader, visit func(string, io.Reader) error) error {
	member, err := dataMember(deb)
	if err != nil {
		return err
	}
	data, err := decompress.NewReader(member)
	if err != nil {
		return err
	}
	defer data.Close()
	for files := tar.NewReader(data); ; {
		h, err := files.Next()
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case h.Typeflag == tar.TypeReg:
			if err := visit(path.Join("/", h.Name), files); err != nil {
				return err
			}
		}
	}
}

// dataMember finds data.tar in the ar archive that a .deb is.
func dataMember(deb io.Reader) (io.Reader, error) {
	var header [60]byte
	if _, err := io.ReadFull(deb, header[:8]); err != nil || string(header[:8]) != "!<arch>\n" {
		return nil, errors.New("not a Debian package")
	}
	for {
		if _, err := io.ReadFull(deb, header[:]); err != nil {
			return nil, errors.New("the package has no data.tar")
		}
		size, err := strconv.ParseInt(strings.TrimSpace(string(header[48:58])), 10, 64)
		if err != nil || size < 0 {
			return nil, errors.New("the package has a damaged header")
		}
		if bytes.HasPrefix(header[:], []byte("data.tar")) {
			return io.LimitReader(deb, size), nil
		}
		if _, err := io.CopyN(io.Discard, deb, size+size%2); err != nil {
			return nil, errors.New("the package is cut short")
		}
	}
}
