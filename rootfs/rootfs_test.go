package rootfs_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kilnvm/kiln/rootfs"
	ti "github.com/kilnvm/kiln/test/testimage"
)

func read(t *testing.T, path string) []byte {
	t.Helper()
	b, err := os.ReadFile(path)
	must(t, err)
	return b
}

// refuse checks that Build fails in the given way, and changes nothing.
func refuse(t *testing.T, image string, opts rootfs.Options, kind error, text string) {
	t.Helper()
	out := filepath.Join(t.TempDir(), "disk")
	must(t, os.WriteFile(out, []byte("old"), 0o644))
	_, err := rootfs.Build(t.Context(), image, out, opts)
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %v saying %q", err, kind, text)
	}
	if left, _ := os.ReadDir(filepath.Dir(out)); len(left) != 1 || string(read(t, out)) != "old" {
		t.Errorf("%q: the output folder changed: %v", text, left)
	}
}

func TestEverySourceGivesTheSameDisk(t *testing.T) {
	im := ti.New(ti.Layer{ti.File("d/a", "1").Xattr("user.a", "1").Xattr("user.b", "2"), ti.File("d/b", "2")}, ti.Layer{ti.Whiteout("d/b")})
	im.Env, im.User, im.WorkingDir = []string{"A=1"}, "app", "/d"
	zstd := im
	zstd.Zstd = true
	other := ti.Image{Architecture: "s390x"}
	index := mutate.AppendManifests(empty.Index,
		mutate.IndexAddendum{Add: other.V1(t), Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: "s390x"}}},
		mutate.IndexAddendum{Add: im.V1(t)})
	registry := ti.MemoryRegistry(t, nil)
	multi := registry.Push(t, "multi:v1", index)
	opts := rootfs.Options{CacheDir: t.TempDir(), Anonymous: true}
	want, _ := build(t, im.Layout(t), opts)

	for _, image := range []string{im.Layout(t) + ":latest", zstd.Layout(t), im.Archive(t), im.DockerSave(t) + ":test:latest", im.Push(t, registry, "app:v1"), multi} {
		disk, got := build(t, image, opts)
		if !bytes.Equal(read(t, disk), read(t, want)) || got.Entries != 2 || got.User != "app" || got.WorkingDir != "/d" || !slices.Equal(got.Env, im.Env) {
			t.Errorf("%s gave another disk or configuration: %+v", image, got)
		}
		if rootfs.IsLocal(image) {
			var archive bytes.Buffer
			must(t, rootfs.Export(t.Context(), image, &archive, opts))
			file := filepath.Join(t.TempDir(), "a:b.tar")
			must(t, os.WriteFile(file, archive.Bytes(), 0o644))
			if disk, again := build(t, "oci-archive:"+file, opts); again.Digest != got.Digest || !bytes.Equal(read(t, disk), read(t, want)) {
				t.Errorf("exporting changed %s", image)
			}
		}
	}
	opts.Platform = "linux/s390x"
	if _, got := build(t, multi, opts); got.Entries != 0 {
		t.Error("the platform was not honoured")
	}
}

func TestBadImages(t *testing.T) {
	of := func(entries ...ti.Entry) string { return ti.New(entries).Layout(t) }
	big := ti.File("a/b/c", strings.Repeat("x", 100_000))
	cut, err := mutate.AppendLayers(ti.New().V1(t), static.NewLayer(ti.Layer{big}.Tar(t)[:5000], types.OCIUncompressedLayer))
	must(t, err)
	// A layout outside an archive, for the archive to point at.
	outside := strings.TrimPrefix(of(big), "oci:")
	pointing := ti.Layer{ti.HostFile("index.json", outside+"/index.json"), ti.Symlink("blobs", outside+"/blobs")}
	blobs, _ := filepath.Glob(outside + "/blobs/sha256/*")
	for _, blob := range blobs {
		pointing = append(pointing, ti.Symlink(blob[len(outside)+1:], blob))
	}

	for text, image := range map[string]string{
		"escapes":                of(ti.File("a/../../x", "")),
		"hard link to \"../x\"":  of(ti.Hardlink("a", "../x")),
		"missing or a directory": of(ti.Hardlink("a", "b")),
		"loop":                   of(ti.Symlink("a", "a"), ti.File("a/b", "")),
		"not a directory":        of(ti.File("a", ""), ti.File("a/b", "")),
		"longer than 255":        of(ti.File(strings.Repeat("n", 256), "")),
		"names no file":          of(ti.File("a/.wh...", "")),
		"truncated":              ti.Layout(t, cut),
		"linux/s390x":            ti.Image{Architecture: "s390x"}.Layout(t),
		"is missing;":            "oci-archive:" + pointing.Save(t),
		"missing from":           "docker-archive:" + ti.Layer{ti.File("manifest.json", fmt.Sprintf(`[{"Config":%q}]`, blobs[0]))}.Save(t),
		"not a tar archive":      "oci-archive:" + outside + "/index.json",
		"not an image reference": "127.0.0.1:1/a/../b",
	} {
		refuse(t, image, rootfs.Options{}, rootfs.ErrInvalid, text)
	}
	refuse(t, "oci:"+outside+"/none", rootfs.Options{}, rootfs.ErrNotFound, "no file")
	refuse(t, "oci:"+outside+":v2", rootfs.Options{}, rootfs.ErrNotFound, "latest")
	refuse(t, of(ti.File("a", "").Xattr("user.a", strings.Repeat("x", 5000))), rootfs.Options{}, rootfs.ErrTooLarge, "attributes")
	for text, limits := range map[string]rootfs.Limits{"unpack to more": {Size: 50_000}, "2 entries": {Entries: 2}, "2 levels": {Depth: 2}} {
		refuse(t, "oci:"+outside, rootfs.Options{Limits: limits}, rootfs.ErrTooLarge, text)
	}
	for _, blob := range blobs {
		good := read(t, blob)
		must(t, os.WriteFile(blob, good[:len(good)-9], 0o644))
		refuse(t, "oci:"+outside, rootfs.Options{}, rootfs.ErrInvalid, "truncated")
		must(t, os.WriteFile(blob, append([]byte{^good[0]}, good[1:]...), 0o644))
		refuse(t, "oci:"+outside, rootfs.Options{}, rootfs.ErrInvalid, "wrong digest")
		must(t, os.WriteFile(blob, good, 0o644))
	}
}

func TestCancelLeavesNothing(t *testing.T) {
	for _, step := range []string{"unpacking", "writing"} {
		ctx, cancel := context.WithCancel(t.Context())
		dir := t.TempDir()
		_, err := rootfs.Build(ctx, ti.New(ti.Layer{ti.File("a", "1")}).Layout(t), dir+"/disk", rootfs.Options{Progress: func(line string) {
			if strings.HasPrefix(line, step) {
				cancel()
			}
		}})
		cancel()
		if left, _ := os.ReadDir(dir); !errors.Is(err, context.Canceled) || len(left) > 0 {
			t.Errorf("cancelled while %s: got %v, and %v is left", step, err, left)
		}
	}
}
