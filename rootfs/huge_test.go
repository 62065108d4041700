package rootfs_test

import (
	"archive/tar"
	"encoding/binary"
	"hash/crc32"
	"io"
	"os"
	"os/exec"
	"runtime"
	"testing"

	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/stream"

	"github.com/kilnvm/kiln/rootfs"
	"github.com/kilnvm/kiln/test/testenv"
	"github.com/kilnvm/kiln/test/testimage"
)

// TestHugeImage converts one 20 GiB file, numbered every 64 KiB so that no part
// is a hole or equals another. It needs 41 GiB of free disk.
func TestHugeImage(t *testing.T) {
	if os.Getenv("KILN_TEST_HUGE") == "" {
		t.Skip("writes 40 GiB: set KILN_TEST_HUGE=1")
	}
	const size = 20 << 30
	want, got := crc32.NewIEEE(), crc32.NewIEEE()
	pr, pw := io.Pipe()
	go func() {
		tw := tar.NewWriter(pw)
		err := tw.WriteHeader(&tar.Header{Name: "huge", Mode: 0o644, Size: size})
		chunk := make([]byte, 64<<10)
		for i := uint64(1); i <= size>>16 && err == nil; i++ {
			binary.BigEndian.PutUint64(chunk, i)
			_, err = io.MultiWriter(tw, want).Write(chunk)
		}
		if err == nil {
			err = tw.Close()
		}
		_ = pw.CloseWithError(err)
	}()
	im, err := mutate.AppendLayers(testimage.New().V1(t), stream.NewLayer(pr))
	must(t, err)
	disk, _ := build(t, testimage.Layout(t, im), rootfs.Options{})

	var mem runtime.MemStats
	runtime.ReadMemStats(&mem)
	t.Logf("the heap never exceeded %d MiB", mem.HeapSys>>20)
	if mem.HeapSys > 1<<30 {
		t.Error("memory grew with the file's contents")
	}
	run(t, "e2fsck", "-fn", disk)
	cat := exec.Command(testenv.Program(t, "debugfs"), "-R", "cat /huge", disk)
	cat.Stdout = got
	must(t, cat.Run())
	if got.Sum32() != want.Sum32() {
		t.Error("the file's contents changed")
	}
}
