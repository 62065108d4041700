package debian

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path"
	"strconv"
	"strings"
	"sync"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"

	"github.com/kilnvm/kiln/internal/debian/download"
)

// Walk downloads and verifies p, then calls visit for each regular file in it,
// with an absolute name such as /boot/vmlinuz.
func (a *Archive) Walk(ctx context.Context, p Package, visit func(name string, content io.Reader) error) error {
	a.progress(fmt.Sprintf("downloading %s %s (%.1f MB)", p.Name, p.Version, float64(p.Size)/1e6))
	deb, err := download.File(ctx, a.scratch, download.Request{
		URL: a.mirror + "/" + p.Filename, SHA256: p.SHA256, MaxSize: p.Size, Progress: a.progress,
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
	data, err := Decompress(ctx, member)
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

// Decompress unpacks the xz, zstd or gzip stream in r. Anything else passes
// through as it is.
func Decompress(ctx context.Context, r io.Reader) (io.ReadCloser, error) {
	in := bufio.NewReaderSize(r, 64<<10)
	magic, _ := in.Peek(6) // a read error comes back on the first Read
	switch {
	case bytes.HasPrefix(magic, []byte("\xfd7zXZ\x00")):
		// The program is several times faster than the library.
		if program, err := exec.LookPath("xz"); err == nil {
			return startXZ(ctx, program, in)
		}
		out, err := xz.NewReader(in)
		return io.NopCloser(out), err
	case bytes.HasPrefix(magic, []byte("\x28\xb5\x2f\xfd")):
		out, err := zstd.NewReader(in)
		if err != nil {
			return nil, err
		}
		return out.IOReadCloser(), nil
	case bytes.HasPrefix(magic, []byte("\x1f\x8b")):
		return gzip.NewReader(in)
	}
	return io.NopCloser(in), nil
}

// xzProcess reads the output of xz, and turns its failure into a read error.
type xzProcess struct {
	out  io.Reader
	kill context.CancelFunc
	wait func() error
}

func startXZ(ctx context.Context, program string, in io.Reader) (io.ReadCloser, error) {
	ctx, kill := context.WithCancel(ctx)
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, program, "--decompress", "--stdout", "--threads=0")
	cmd.Stdin, cmd.Stderr = in, &stderr
	out, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		kill()
		return nil, err
	}
	return &xzProcess{out: out, kill: kill, wait: sync.OnceValue(func() error {
		if err := cmd.Wait(); err != nil {
			return fmt.Errorf("xz: %w: %s", err, bytes.TrimSpace(stderr.Bytes()))
		}
		return io.EOF
	})}, nil
}

func (x *xzProcess) Read(p []byte) (int, error) {
	n, err := x.out.Read(p)
	if err != nil {
		err = x.wait()
	}
	return n, err
}

func (x *xzProcess) Close() error {
	x.kill()
	_ = x.wait()
	return nil
}
