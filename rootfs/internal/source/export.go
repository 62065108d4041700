package source

import (
	"archive/tar"
	"context"
	"encoding/json"
	"io"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// Export writes the image as an OCI archive, with its digests unchanged.
// Progress hears of the bytes of blobs.
func (im *Image) Export(ctx context.Context, w io.Writer, progress func(bytes int)) error {
	index, err := json.Marshal(v1.IndexManifest{SchemaVersion: 2, MediaType: types.OCIImageIndex, Manifests: []v1.Descriptor{im.Manifest}})
	if err != nil {
		return err
	}
	tw := tar.NewWriter(w)
	header := func(name string, size int64) error {
		return tw.WriteHeader(&tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644, Size: size})
	}
	written := map[v1.Hash]bool{}
	for _, d := range append([]v1.Descriptor{im.config}, im.Layers...) {
		if written[d.Digest] {
			continue
		}
		written[d.Digest] = true
		r, err := openBlob(ctx, im.Store, d)
		if err != nil {
			return err
		}
		if err = header(blobPath(d.Digest), d.Size); err == nil {
			_, err = io.Copy(tw, io.TeeReader(r, Counter(progress)))
		}
		_ = r.Close()
		if err != nil {
			return err
		}
	}
	// The index goes last, so that a stream cut short is no image at all.
	for _, file := range []struct {
		name string
		data []byte
	}{
		{blobPath(im.Manifest.Digest), im.rawManifest},
		{"oci-layout", []byte(`{"imageLayoutVersion":"1.0.0"}`)},
		{"index.json", index},
	} {
		if err := header(file.name, int64(len(file.data))); err != nil {
			return err
		}
		if _, err := tw.Write(file.data); err != nil {
			return err
		}
	}
	return tw.Close()
}
