// Package source reads image manifests, configurations and layers, and checks
// each against its digest. It opens local images itself, and resolves remote
// ones through a Store.
//
// go-containerregistry's own readers bound no document, and refuse some sound
// archives and layouts; rootfs/library_test.go shows each case.
package source

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/rootfs/internal/fault"
)

const (
	// MaxDocument bounds a manifest, an index or a configuration, in bytes.
	MaxDocument = 8 << 20

	maxLayers    = 500
	maxManifests = 64 // read in search of one platform
)

// A Store returns blobs by digest, unchecked. It must ignore a descriptor's
// URLs, through which an image could make us fetch anything.
type Store interface {
	Open(ctx context.Context, d v1.Descriptor) (io.ReadCloser, error)
}

// Config is the part of an image's configuration that Kiln uses.
type Config struct {
	v1.Platform
	Config api.ImageConfig
	RootFS struct {
		DiffIDs []v1.Hash `json:"diff_ids"`
	}
}

// Image is the image for one platform.
type Image struct {
	Store    Store
	Manifest v1.Descriptor
	Config   Config
	Layers   []v1.Descriptor

	rawManifest []byte
	config      v1.Descriptor
}

// Close releases the files behind the image.
func (im *Image) Close() error {
	if c, ok := im.Store.(io.Closer); ok {
		return c.Close()
	}
	return nil
}

// document is a manifest or an index. Media types are too often missing or
// wrong to tell them apart by.
type document struct {
	SchemaVersion int
	MediaType     types.MediaType
	Manifests     []v1.Descriptor
	Config        *v1.Descriptor
	Layers        []v1.Descriptor
}

func decode(what string, raw []byte, v any) error {
	if err := json.Unmarshal([]byte(strings.TrimPrefix(string(raw), "\ufeff")), v); err != nil {
		return fault.Invalid("malformed %s: %.300s", what, err.Error())
	}
	return nil
}

// Resolve returns the image for a platform, given a manifest or an index.
func Resolve(ctx context.Context, store Store, raw []byte, want v1.Platform) (*Image, error) {
	s := &search{store: store, want: want}
	return s.result(s.document(ctx, raw))
}

// search walks indexes until it finds an image for the wanted platform.
type search struct {
	store  Store
	want   v1.Platform
	read   int
	others []string // the platforms passed over
}

func (s *search) result(im *Image, err error) (*Image, error) {
	switch {
	case im != nil || err != nil:
		return im, err
	case len(s.others) == 0:
		return nil, fault.Invalid("the index lists no image")
	}
	slices.Sort(s.others)
	return nil, fault.Invalid("the image is for %.300q, not %s; build it with --platform %[2]s", strings.Join(slices.Compact(s.others), ", "), s.want.String())
}

// baseline is the variant that every processor of an architecture has.
var baseline = map[string]string{"amd64": "v1", "arm64": "v8"}

func (s *search) fits(p v1.Platform) bool {
	variant := p.Variant == "" || p.Variant == s.want.Variant || p.Variant == baseline[p.Architecture]
	if p.OS == s.want.OS && p.Architecture == s.want.Architecture && variant {
		return true
	}
	if p.OS != "unknown" { // an attestation
		s.others = append(s.others, p.String())
	}
	return false
}

func (s *search) index(ctx context.Context, manifests []v1.Descriptor) (*Image, error) {
	var exact, rest []v1.Descriptor
	for _, d := range manifests {
		switch {
		case d.Platform == nil:
			rest = append(rest, d)
		case !s.fits(*d.Platform):
		case d.Platform.Variant == s.want.Variant:
			exact = append(exact, d)
		default:
			rest = append(rest, d)
		}
	}
	for _, d := range append(exact, rest...) {
		if s.read++; s.read > maxManifests {
			return nil, fault.TooLarge("no image for %s among the first %d manifests", s.want.String(), maxManifests)
		}
		if !d.MediaType.IsIndex() {
			d.MediaType = types.OCIManifestSchema1 // tells a registry where to look
		}
		raw, err := readDocument(ctx, s.store, d)
		if err != nil {
			return nil, err
		}
		if im, err := s.document(ctx, raw); im != nil || err != nil {
			return im, err
		}
	}
	return nil, nil
}

func (s *search) document(ctx context.Context, raw []byte) (*Image, error) {
	var doc document
	if err := decode("manifest", raw, &doc); err != nil {
		return nil, err
	}
	switch {
	case doc.SchemaVersion == 1:
		return nil, fault.Invalid("the manifest has Docker's retired schema 1; push the image again with a current tool")
	case doc.Config == nil:
		return s.index(ctx, doc.Manifests)
	case doc.Config.MediaType != "" && !doc.Config.MediaType.IsConfig():
		return nil, fault.Invalid("this is an artifact of type %.100q, not a container image", doc.Config.MediaType)
	case len(doc.Layers) > maxLayers:
		return nil, fault.TooLarge("the image has %d layers; the limit is %d", len(doc.Layers), maxLayers)
	}
	if doc.MediaType != types.DockerManifestSchema2 {
		doc.MediaType = types.OCIManifestSchema1
	}
	im := &Image{Store: s.store, Manifest: describe(doc.MediaType, raw), Layers: doc.Layers, rawManifest: raw, config: *doc.Config}
	config, err := readDocument(ctx, s.store, im.config)
	if err != nil {
		return nil, err
	}
	if err := decode("image configuration", config, &im.Config); err != nil {
		return nil, err
	}
	// Images put together by hand may name no platform.
	if im.Config.OS == "" {
		im.Config.OS = s.want.OS
	}
	if im.Config.Architecture != "" && !s.fits(im.Config.Platform) {
		return nil, nil
	}
	if n := len(im.Config.RootFS.DiffIDs); n != len(im.Layers) {
		return nil, fault.Invalid("the manifest lists %d layers but the configuration lists %d", len(im.Layers), n)
	}
	for i, d := range im.Layers {
		if err := checkDescriptor(d); err != nil {
			return nil, fmt.Errorf("layer %d: %w", i+1, err)
		}
		if strings.HasSuffix(string(d.MediaType), "+encrypted") {
			return nil, fault.Invalid("layer %d is encrypted; decrypt the image first", i+1)
		}
	}
	return im, nil
}

func readDocument(ctx context.Context, store Store, d v1.Descriptor) ([]byte, error) {
	if d.Size > MaxDocument {
		return nil, fault.TooLarge("%s has %d bytes; the limit for a manifest or configuration is %d", d.Digest, d.Size, MaxDocument)
	}
	r, err := openBlob(ctx, store, d)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return io.ReadAll(r)
}

// CheckSize refuses an image whose layers exceed limit even as they are stored.
func (im *Image) CheckSize(limit int64) error {
	left := limit
	for _, d := range im.Layers {
		if left -= d.Size; left < 0 {
			return tooLarge("the layers are", limit)
		}
	}
	return nil
}
