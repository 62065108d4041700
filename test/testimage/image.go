package testimage

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"testing"

	"github.com/google/go-containerregistry/pkg/compression"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// Image describes an image for Linux.
type Image struct {
	Layers           []Layer // bottom first
	Env              []string
	User, WorkingDir string
	Entrypoint, Cmd  []string
	Architecture     string // empty means this machine's
	Zstd             bool   // in place of gzip
}

// New returns an image of the given layers, bottom first.
func New(layers ...Layer) Image { return Image{Layers: layers} }

// V1 returns the image in go-containerregistry's form.
func (im Image) V1(t testing.TB) v1.Image {
	t.Helper()
	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	out, err := mutate.ConfigFile(base, &v1.ConfigFile{
		OS: "linux", Architecture: cmp.Or(im.Architecture, runtime.GOARCH), RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{Env: im.Env, User: im.User, WorkingDir: im.WorkingDir, Entrypoint: im.Entrypoint, Cmd: im.Cmd},
	})
	check(t, err)
	opts := []tarball.LayerOption{tarball.WithMediaType(types.OCILayer)}
	if im.Zstd {
		opts = []tarball.LayerOption{tarball.WithMediaType(types.OCILayerZStd), tarball.WithCompression(compression.ZStd)}
	}
	for _, l := range im.Layers {
		raw := l.Tar(t)
		layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(raw)), nil }, opts...)
		check(t, err)
		out, err = mutate.AppendLayers(out, layer)
		check(t, err)
	}
	return out
}

// Layout saves the image in an OCI layout, tagged "latest", and returns "oci:DIR".
func (im Image) Layout(t testing.TB) string {
	t.Helper()
	return Layout(t, im.V1(t))
}

// Layout is Image.Layout for an image made by other means.
func Layout(t testing.TB, im v1.Image) string {
	t.Helper()
	dir, err := layout.Write(t.TempDir(), empty.Index)
	check(t, err)
	check(t, dir.AppendImage(im, layout.WithAnnotations(map[string]string{"org.opencontainers.image.ref.name": "latest"})))
	return "oci:" + string(dir)
}

// Archive saves the image as an OCI archive and returns "oci-archive:FILE".
func (im Image) Archive(t testing.TB) string {
	t.Helper()
	dir := im.Layout(t)[len("oci:"):]
	var members Layer
	check(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, d fs.DirEntry, err error) error {
		if err == nil && !d.IsDir() {
			members = append(members, HostFile(name, filepath.Join(dir, name)))
		}
		return err
	}))
	return "oci-archive:" + members.Save(t)
}

// DockerSave saves the image as `docker save` would, tagged "test:latest", and
// returns "docker-archive:FILE".
func (im Image) DockerSave(t testing.TB) string {
	t.Helper()
	config, err := im.V1(t).RawConfigFile()
	check(t, err)
	members := Layer{File("config.json", string(config))}
	var names string
	for i, l := range im.Layers {
		name := fmt.Sprintf("%d/layer.tar", i)
		members = append(members, File(name, string(l.Tar(t))))
		if i > 0 {
			names += ","
		}
		names += strconv.Quote(name)
	}
	members = append(members, File("manifest.json", `[{"Config":"config.json","RepoTags":["test:latest"],"Layers":[`+names+`]}]`))
	return "docker-archive:" + members.Save(t)
}

// Save writes the entries as a tar file and returns its path.
func (l Layer) Save(t testing.TB) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "image.tar")
	check(t, os.WriteFile(path, l.Tar(t), 0o644))
	return path
}

// Push uploads the image under a name such as "team/app:v1", and returns its
// full reference.
func (im Image) Push(t testing.TB, to *Registry, name string) string {
	t.Helper()
	return to.Push(t, name, im.V1(t))
}
