package source

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"slices"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kilnvm/kiln/internal/decompress"
	"github.com/kilnvm/kiln/rootfs/internal/fault"
)

func sameRef(a, b string) bool {
	x, errX := name.NewTag(a)
	y, errY := name.NewTag(b)
	return errX == nil && errY == nil && x.Name() == y.Name()
}

func pickSaved(all tarball.Manifest, ref string) (tarball.Descriptor, error) {
	var tags []string
	for _, im := range all {
		if ref == "" && len(all) == 1 || slices.ContainsFunc(im.RepoTags, func(tag string) bool { return sameRef(tag, ref) }) {
			return im, nil
		}
		tags = append(tags, im.RepoTags...)
	}
	if len(all) == 0 {
		return tarball.Descriptor{}, fault.Invalid("manifest.json lists no image")
	}
	return tarball.Descriptor{}, noSuchTag(ref, tags)
}

// saved is a Store that knows which member holds each blob.
type saved struct {
	*archive
	names map[v1.Hash]string
}

func (s saved) Open(_ context.Context, d v1.Descriptor) (io.ReadCloser, error) {
	return s.open(s.names[d.Digest])
}

var layerTypes = map[decompress.Format]types.MediaType{decompress.Gzip: types.OCILayer, decompress.Zstd: types.OCILayerZStd}

// openDockerSave makes up the OCI manifest that a saved image lacks.
func (l Local) openDockerSave(ctx context.Context, a *archive, ref string) (*Image, error) {
	raw, err := readFile(a, "manifest.json")
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fault.Invalid("not a `docker save` file: it has no manifest.json; name an OCI archive as oci-archive:FILE, and `docker import` the output of `docker export`")
	} else if err != nil {
		return nil, err
	}
	var all tarball.Manifest
	if err := decode("manifest.json", raw, &all); err != nil {
		return nil, err
	}
	im, err := pickSaved(all, ref)
	if err != nil {
		return nil, err
	}
	if raw, err = readFile(a, im.Config); errors.Is(err, fs.ErrNotExist) {
		return nil, fault.Invalid("the configuration %.200q is missing from the archive", im.Config)
	} else if err != nil {
		return nil, err
	}
	var config Config
	if err := decode("image configuration", raw, &config); err != nil {
		return nil, err
	}
	if n := len(config.RootFS.DiffIDs); n != len(im.Layers) {
		return nil, fault.Invalid("the manifest lists %d layers but the configuration lists %d", len(im.Layers), n)
	}

	manifest := v1.Manifest{SchemaVersion: 2, MediaType: types.OCIManifestSchema1, Config: describe(types.OCIConfigJSON, raw)}
	store := saved{a, map[v1.Hash]string{manifest.Config.Digest: im.Config}}
	left := l.MaxSize
	for i, member := range im.Layers {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		r, err := a.section(member)
		if err != nil {
			return nil, fault.Invalid("the layer %.200q is missing from the archive", member)
		}
		if left -= r.Size(); left < 0 {
			return nil, tooLarge("the layers are", l.MaxSize)
		}
		br := bufio.NewReader(r)
		d := v1.Descriptor{MediaType: cmp.Or(layerTypes[decompress.Sniff(br)], types.OCIUncompressedLayer), Size: r.Size(), Digest: config.RootFS.DiffIDs[i]}
		if d.MediaType != types.OCIUncompressedLayer {
			if d.Digest, _, err = v1.SHA256(br); err != nil {
				return nil, err
			}
		}
		store.names[d.Digest] = member
		manifest.Layers = append(manifest.Layers, d)
	}
	if raw, err = json.Marshal(manifest); err != nil {
		return nil, err
	}
	return Resolve(ctx, store, raw, l.Platform)
}
