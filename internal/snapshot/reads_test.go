package snapshot

import (
	"bytes"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/test/testenv"
)

func TestOnlyTheRehearsalsReadsCount(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	src := testenv.XFS(t, 512<<20)
	dir := filepath.Join(src, "rehearsal")
	check(os.Mkdir(dir, 0o700))
	for _, name := range append([]string{vmm.DiskFile}, vmm.SharedFiles...) {
		check(os.WriteFile(filepath.Join(src, name), bytes.Repeat([]byte{1}, 100*blockSize), 0o600))
	}
	check(CopyDisks(dir, src))
	touched, err := WatchDisks(dir)
	check(err)
	if left := cachedData(filepath.Join(src, vmm.BaseFile)); !reflect.DeepEqual(left, []sparse.Range{blocks(0, 100)}) {
		t.Errorf("other guests are left with %v of the base disk in the cache", left)
	}
	for name, offsets := range map[string][]int64{vmm.BaseFile: {5 * blockSize, 7*blockSize - 1, 90 * blockSize}, vmm.DiskFile: {40*blockSize + 9000}} {
		f, err := os.Open(filepath.Join(dir, name))
		check(err)
		check(unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_RANDOM))
		for _, offset := range offsets {
			_, err := f.ReadAt([]byte{0}, offset)
			check(err)
		}
		check(f.Close())
	}
	if got, want := touched(), (map[string]WorkingSet{vmm.BaseFile: {{5, 2}, {90, 1}}, vmm.DiskFile: {{40, 1}}}); !reflect.DeepEqual(got, want) {
		t.Errorf("%v, want %v", got, want)
	}
}
