package e2b

import (
	"archive/tar"
	"bufio"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
)

// writeContext joins uploads into a Dockerfile's context, each in a folder named by its
// hash. The builder checks the entries, as it does those of any context.
func (s *Server) writeContext(w io.Writer, tenant string, hashes []string) error {
	out := tar.NewWriter(w)
	for _, hash := range slices.Compact(slices.Sorted(slices.Values(hashes))) {
		archive, err := s.Uploads.Read(tenant, hash)
		if err == nil {
			err = errors.Join(appendUnder(out, hash, archive), archive.Close())
		}
		if err != nil {
			return fmt.Errorf("read the files of a COPY: %w", err)
		}
	}
	return out.Close()
}

func appendUnder(out *tar.Writer, folder string, archive io.Reader) (err error) {
	buffered := bufio.NewReader(archive)
	archive = buffered
	if magic, _ := buffered.Peek(2); string(magic) == "\x1f\x8b" {
		if archive, err = gzip.NewReader(buffered); err != nil {
			return err
		}
	}
	if err := out.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: folder, Mode: 0o755}); err != nil {
		return err
	}
	for in := tar.NewReader(archive); ; {
		h, err := in.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if h.Name, h.Format = folder+path.Clean("/"+h.Name), tar.FormatPAX; h.Typeflag == tar.TypeLink {
			h.Linkname = folder + path.Clean("/"+h.Linkname)
		}
		if err := out.WriteHeader(h); err != nil {
			return err
		}
		if _, err := io.Copy(out, in); err != nil {
			return err
		}
	}
}
