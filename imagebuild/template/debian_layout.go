package template

import (
	"archive/tar"
	"bufio"
	"errors"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/klauspost/compress/zstd"

	"github.com/kilnvm/kiln/internal/durable"
)

// writeLayout turns the tar of a bootstrapped tree into an OCI layout in dir.
func (d debianImage) writeLayout(dir string, tree io.Reader) error {
	out, err := layout.Write(dir, empty.Index)
	if err != nil {
		return err
	}
	// The layout gets a copy of this file, under its digest.
	file := filepath.Join(dir, "layer")
	defer os.Remove(file)
	if err := d.writeLayer(file, tree); err != nil {
		return err
	}
	layer, err := tarball.LayerFromFile(file, tarball.WithMediaType(types.OCILayerZStd))
	if err != nil {
		return err
	}
	image := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	image, err = mutate.ConfigFile(image, &v1.ConfigFile{
		OS: "linux", Architecture: "amd64", Config: d.config, RootFS: v1.RootFS{Type: "layers"},
	})
	if err != nil {
		return err
	}
	if image, err = mutate.AppendLayers(image, layer); err != nil {
		return err
	}
	err = out.AppendImage(image,
		layout.WithPlatform(v1.Platform{OS: "linux", Architecture: "amd64"}),
		layout.WithAnnotations(map[string]string{"org.opencontainers.image.ref.name": "latest"}))
	return errors.Join(err, durable.SyncDir(filepath.Join(dir, "blobs", "sha256")))
}

func (d debianImage) writeLayer(file string, tree io.Reader) error {
	f, err := os.Create(file)
	if err != nil {
		return err
	}
	defer f.Close()
	packed, err := zstd.NewWriter(f, zstd.WithEncoderLevel(zstd.SpeedFastest))
	if err != nil {
		return err
	}
	err = d.finishTree(tar.NewWriter(packed), tar.NewReader(bufio.NewReaderSize(tree, 1<<20)))
	return errors.Join(err, packed.Close())
}

// finishTree copies the tree, less what the image must not have, plus the recipe's files.
func (d debianImage) finishTree(out *tar.Writer, in *tar.Reader) error {
	buf := make([]byte, 256<<10)
	for {
		h, err := in.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return err
		}
		if d.drops(h) {
			continue
		}
		// A build host that labels its files labels these too.
		for key := range h.PAXRecords {
			if key != "SCHILY.xattr.security.capability" {
				delete(h.PAXRecords, key)
			}
		}
		h.Xattrs = nil //nolint:staticcheck // the reader fills it, and the writer would put the labels back
		if err := out.WriteHeader(h); err != nil {
			return err
		}
		if _, err := io.CopyBuffer(out, in, buf); err != nil {
			return err
		}
	}
	for _, f := range d.files {
		h := &tar.Header{Name: "./" + f.name, Mode: f.mode, Size: int64(len(f.content)), ModTime: time.Now().Truncate(time.Second)}
		if err := out.WriteHeader(h); err != nil {
			return err
		}
		if _, err := io.WriteString(out, f.content); err != nil {
			return err
		}
	}
	return out.Close()
}

func (d debianImage) drops(h *tar.Header) bool {
	name := path.Clean(h.Name)
	under := func(dir string) bool { return strings.HasPrefix(name, dir+"/") }
	for _, f := range d.files {
		if f.name == name {
			return true
		}
	}
	switch {
	case under("dev"): // differs with the builder's privileges, and a guest mounts its own
		return true
	case name == "etc/apt/sources.list", path.Base(name) == "99mmdebstrap": // the builder's mirror and options
		return true
	case h.Typeflag == tar.TypeDir:
		return false
	// The essential packages are first unpacked without dpkg and its filters.
	case under("usr/share/doc"):
		return path.Base(name) != "copyright" && path.Dir(name) != "usr/share/doc"
	case under("usr/share/locale"):
		return path.Dir(name) != "usr/share/locale"
	}
	return under("usr/share/info") || under("usr/share/man")
}

// baseIsWhole reports whether dir holds an image with all its blobs.
func baseIsWhole(dir string) bool {
	index, err := layout.ImageIndexFromPath(dir)
	if err != nil {
		return false
	}
	list, err := index.IndexManifest()
	if err != nil || len(list.Manifests) != 1 {
		return false
	}
	image, err := index.Image(list.Manifests[0].Digest)
	if err != nil {
		return false
	}
	manifest, err := image.Manifest()
	if err != nil {
		return false
	}
	for _, blob := range append([]v1.Descriptor{manifest.Config}, manifest.Layers...) {
		info, err := os.Stat(filepath.Join(dir, "blobs", blob.Digest.Algorithm, blob.Digest.Hex))
		if err != nil || info.Size() != blob.Size {
			return false
		}
	}
	return true
}
