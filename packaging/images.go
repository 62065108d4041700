package main

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	layers "github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kilnvm/kiln/imagebuild/template"
)

const rootsFile = "etc/ssl/certs/ca-certificates.crt"

// makeImages writes the node's image and the controller's as OCI archives.
func makeImages(ctx context.Context, work string, programs map[string]string) error {
	debian, err := debianLayer(ctx)
	if err != nil {
		return err
	}
	// These roots are Debian's, where this machine's may include private ones.
	roots, err := extract(debian, rootsFile)
	if err != nil {
		return err
	}
	config, err := files.ReadFile("node.toml")
	if err != nil {
		return err
	}
	path := "PATH=/usr/sbin:/usr/bin"
	return errors.Join(
		image{"kiln-node", []v1.Layer{debian}, programs, map[string][]byte{"etc/kiln/node.toml": config},
			v1.Config{Entrypoint: []string{"/usr/bin/kiln"}, Cmd: []string{"node"}, Env: []string{path, "KILN_CACHE_DIR=/var/cache/kiln"}}}.write(ctx, work),
		image{"kiln-controller", nil, map[string]string{"kiln-controller": filepath.Join(*bin, "kiln-controller")}, map[string][]byte{rootsFile: roots},
			v1.Config{Entrypoint: []string{"/kiln-controller"}, User: "65532:65532"}}.write(ctx, work),
	)
}

// debianLayer is packed anew with gzip, which every runtime reads.
func debianLayer(ctx context.Context) (v1.Layer, error) {
	ref, err := template.NodeImage(ctx, template.BaseOptions{Progress: say})
	if err != nil {
		return nil, err
	}
	index, err := layout.ImageIndexFromPath(strings.TrimPrefix(ref, "oci:"))
	if err != nil {
		return nil, err
	}
	manifest, err := index.IndexManifest()
	if err != nil {
		return nil, err
	}
	debian, err := index.Image(manifest.Manifests[0].Digest)
	if err != nil {
		return nil, err
	}
	only, err := debian.Layers()
	if err != nil {
		return nil, err
	}
	return layerOf(only[0].Uncompressed)
}

func layerOf(open layers.Opener) (v1.Layer, error) {
	return layers.LayerFromOpener(open, layers.WithMediaType(types.OCILayer), layers.WithCompressedCaching)
}

func extract(from v1.Layer, file string) ([]byte, error) {
	tree, err := from.Uncompressed()
	if err != nil {
		return nil, err
	}
	defer tree.Close()
	for entries := tar.NewReader(tree); ; {
		header, err := entries.Next()
		if err != nil {
			return nil, fmt.Errorf("find %s in the image: %w", file, err)
		} else if filepath.Clean(header.Name) == file {
			return io.ReadAll(entries)
		}
	}
}

// An image is a base with one more layer. Both maps go by the place in the image.
type image struct {
	name     string
	base     []v1.Layer
	programs map[string]string
	data     map[string][]byte
	config   v1.Config
}

func (im image) layer() (v1.Layer, error) {
	contents := maps.Clone(im.data)
	for place, source := range im.programs {
		var err error
		if contents[place], err = os.ReadFile(source); err != nil {
			return nil, err
		}
	}
	var packed bytes.Buffer
	archive := tar.NewWriter(&packed)
	for _, place := range slices.Sorted(maps.Keys(contents)) {
		header := &tar.Header{Name: place, Mode: 0o644, Size: int64(len(contents[place]))}
		if im.programs[place] != "" {
			header.Mode = 0o755
		}
		_ = archive.WriteHeader(header) // Close reports it
		_, _ = archive.Write(contents[place])
	}
	if err := archive.Close(); err != nil {
		return nil, err
	}
	return layerOf(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(packed.Bytes())), nil })
}

func (im image) build() (v1.Image, error) {
	layer, err := im.layer()
	if err != nil {
		return nil, err
	}
	scratch := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	built, err := mutate.AppendLayers(scratch, append(im.base, layer)...)
	if err != nil {
		return nil, err
	}
	config, err := built.ConfigFile()
	if err != nil {
		return nil, err
	}
	config.OS, config.Architecture, config.Config, config.History = "linux", "amd64", im.config, nil
	return mutate.ConfigFile(built, config)
}

func (im image) write(ctx context.Context, work string) error {
	built, err := im.build()
	if err != nil {
		return err
	}
	tag, dir := strings.NewReplacer("~", "-", "+", "-").Replace(*version), filepath.Join(work, im.name)
	folder, err := layout.Write(dir, empty.Index)
	if err == nil {
		err = folder.AppendImage(built, layout.WithAnnotations(map[string]string{"org.opencontainers.image.ref.name": tag}))
	}
	if err == nil {
		err = pack(ctx, filepath.Join(*out, im.name+"-"+tag+".oci.tar"), func(file string) []string {
			return []string{"tar", "--sort=name", "--owner=0", "--group=0", "--numeric-owner", "-cf", file, "-C", dir, "."}
		})
	}
	if err != nil || *push == "" {
		return err
	}
	ref, err := name.NewTag(*push+"/"+im.name+":"+tag, name.StrictValidation)
	if err != nil {
		return fmt.Errorf("give the registry as HOST or HOST/PATH: %w", err)
	}
	say("Pushing " + ref.String())
	return remote.Write(ref, built, remote.WithContext(ctx), remote.WithAuthFromKeychain(authn.DefaultKeychain))
}
