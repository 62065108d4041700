package e2e

import (
	"archive/tar"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"math/rand/v2"
	"runtime"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testimage"
)

// randomText neither compresses nor repeats, and is the same for the same seed.
func randomText(seed uint64, size int) string {
	source, text := rand.NewPCG(seed, 0x9e3779b97f4a7c15), make([]byte, 0, size+8)
	for len(text) < size {
		text = binary.LittleEndian.AppendUint64(text, source.Uint64())
	}
	return string(text[:size])
}

const bulkFile = 4 * mib

func bulkEntry(seed uint64, i, size int) testimage.Entry {
	return testimage.File(fmt.Sprintf("bulk/%04d", i), randomText(seed<<32|uint64(i), size))
}

// bulkyImage is busybox, then size bytes in files of 4 MiB under /bulk, and then any more layers.
// Images of different seeds share only busybox.
func bulkyImage(t testing.TB, seed uint64, size int, more ...testimage.Layer) iter.Seq[[]byte] {
	const filesInLayer = 16
	return func(yield func([]byte) bool) {
		if !yield(vmmtest.BusyboxLayer(t).Tar(t)) {
			return
		}
		var layer testimage.Layer
		for i, left := 0, size; left > 0; i, left = i+1, left-bulkFile {
			layer = append(layer, bulkEntry(seed, i, min(left, bulkFile)))
			if len(layer) == filesInLayer || left <= bulkFile {
				if !yield(layer.Tar(t)) {
					return
				}
				layer = nil
			}
		}
		for _, layer := range more {
			if !yield(layer.Tar(t)) {
				return
			}
		}
	}
}

// bakeLayers builds a template from an OCI archive that is made as it is sent, and not compressed.
// In the lab, gigabytes would take too long by way of a layout.
func (n *testNode) bakeLayers(t testing.TB, request api.BuildRequest, layers iter.Seq[[]byte]) *api.Template {
	t.Helper()
	r, w := io.Pipe()
	defer r.Close()
	go func() { w.CloseWithError(writeArchive(w, layers)) }()
	return must(n.BuildTemplate(t.Context(), request, r, func(string) {}))(t)
}

func writeArchive(w io.Writer, layers iter.Seq[[]byte]) (err error) {
	archive := tar.NewWriter(w)
	put := func(name string, content []byte) {
		if err == nil {
			err = archive.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(content))})
		}
		if err == nil {
			_, err = archive.Write(content)
		}
	}
	blob := func(kind types.MediaType, content []byte) v1.Descriptor {
		digest := v1.Hash{Algorithm: "sha256", Hex: fmt.Sprintf("%x", sha256.Sum256(content))}
		put("blobs/sha256/"+digest.Hex, content)
		return v1.Descriptor{MediaType: kind, Digest: digest, Size: int64(len(content))}
	}
	encode := func(value any) []byte {
		content, _ := json.Marshal(value) // nothing in it can fail
		return content
	}

	put("oci-layout", []byte(`{"imageLayoutVersion":"1.0.0"}`))
	config := v1.ConfigFile{OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"}}
	manifest := v1.Manifest{SchemaVersion: 2, MediaType: types.OCIManifestSchema1}
	for content := range layers {
		layer := blob(types.OCIUncompressedLayer, content)
		if err != nil {
			return err
		}
		manifest.Layers, config.RootFS.DiffIDs = append(manifest.Layers, layer), append(config.RootFS.DiffIDs, layer.Digest)
	}
	manifest.Config = blob(types.OCIConfigJSON, encode(config))
	put("index.json", encode(v1.IndexManifest{SchemaVersion: 2, Manifests: []v1.Descriptor{blob(types.OCIManifestSchema1, encode(manifest))}}))
	return errors.Join(err, archive.Close())
}
