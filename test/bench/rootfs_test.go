package bench

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kilnvm/kiln/imagebuild/template"
	"github.com/kilnvm/kiln/rootfs"
	"github.com/kilnvm/kiln/test/testenv"
	"github.com/kilnvm/kiln/test/testimage"
)

func timeConversion(b *testing.B, image string) (time.Duration, *rootfs.Image) {
	out := filepath.Join(b.TempDir(), "disk")
	defer os.Remove(out)
	start := time.Now()
	im, err := rootfs.Build(b.Context(), image, out, rootfs.Options{})
	if err != nil {
		b.Fatal(err)
	}
	return time.Since(start), im
}

func timeUmociAndMke2fs(b *testing.B, image string, size int64) time.Duration {
	dir := b.TempDir()
	defer os.RemoveAll(dir)
	unpack := []string{testenv.Program(b, "umoci"), "unpack", "--image", strings.TrimPrefix(image, "oci:"), dir + "/bundle"}
	if os.Geteuid() != 0 {
		unpack = append(unpack, "--rootless")
	}
	format := []string{testenv.Program(b, "mke2fs"), "-q", "-t", "ext4", "-O", "^has_journal", "-d", dir + "/bundle/rootfs", dir + "/disk", fmt.Sprintf("%dk", 2*size>>10)}
	start := time.Now()
	for _, argv := range [][]string{unpack, format} {
		if out, err := exec.Command(argv[0], argv[1:]...).CombinedOutput(); err != nil {
			b.Fatalf("%s: %v\n%s", argv[0], err, out)
		}
	}
	return time.Since(start)
}

// withGzip copies an image's layers into gzip, since Debian's umoci reads no zstd.
func withGzip(b *testing.B, image string) string {
	check := func(err error) {
		if err != nil {
			b.Fatal(err)
		}
	}
	dir, _, _ := strings.Cut(strings.TrimPrefix(image, "oci:"), ":")
	index, err := layout.ImageIndexFromPath(dir)
	check(err)
	manifest, err := index.IndexManifest()
	check(err)
	original, err := index.Image(manifest.Manifests[0].Digest)
	check(err)
	layers, err := original.Layers()
	check(err)
	out := testimage.New().V1(b)
	for _, l := range layers {
		l, err = tarball.LayerFromOpener(l.Uncompressed, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
		check(err)
		out, err = mutate.AppendLayers(out, l)
		check(err)
	}
	return testimage.Layout(b, out)
}

// BenchmarkRootfsBase converts the default image both ways, in turn.
func BenchmarkRootfsBase(b *testing.B) {
	image, err := template.BaseImage(b.Context(), template.BaseOptions{})
	if err != nil {
		b.Fatal(err)
	}
	image = withGzip(b, image)
	var ours, theirs time.Duration
	var im *rootfs.Image
	for b.Loop() {
		var took time.Duration
		took, im = timeConversion(b, image)
		ours += took
		theirs += timeUmociAndMke2fs(b, image, im.Size)
	}
	b.Logf("%d entries, %d MiB", im.Entries, im.Size>>20)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(ours.Seconds()/float64(b.N), "kiln-s")
	b.ReportMetric(theirs.Seconds()/float64(b.N), "umoci+mke2fs-s")
	b.ReportMetric(theirs.Seconds()/ours.Seconds(), "x-faster")
}

// BenchmarkRootfsScaling reports the cost of ten times the files: 10 is linear.
// Half of them share one directory, where quadratic work would show.
func BenchmarkRootfsScaling(b *testing.B) {
	imageOf := func(files int) string {
		random, body := rand.NewChaCha8([32]byte{}), make([]byte, 512)
		layer := make(testimage.Layer, files)
		for i := range layer {
			_, _ = random.Read(body)
			layer[i] = testimage.File(fmt.Sprintf("d%d/f%d", i%2*(i/200), i), fmt.Sprintf("%x", body))
		}
		return testimage.New(layer).Layout(b)
	}
	small, large := imageOf(10_000), imageOf(100_000)
	var one, ten time.Duration
	for b.Loop() {
		took, _ := timeConversion(b, small)
		one += took
		took, _ = timeConversion(b, large)
		ten += took
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(one.Seconds()/float64(b.N), "10k-files-s")
	b.ReportMetric(ten.Seconds()/float64(b.N), "100k-files-s")
	b.ReportMetric(ten.Seconds()/one.Seconds(), "x-time")
}
