package snapshot

import (
	"bytes"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/kilnvm/kiln/internal/vmm"
)

func TestPrefetchReadsAWorkingSetThatIsNotCached(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	dir := t.TempDir()
	path := filepath.Join(dir, vmm.MemoryFile)
	check(os.WriteFile(path, bytes.Repeat([]byte{1}, 512*blockSize), 0o600))
	check(os.WriteFile(filepath.Join(dir, vmm.StateFile), nil, 0o600))
	s, err := Seal(dir, Manifest{})
	check(err)
	check(s.SetWorkingSet([]int64{200 * blockSize, 0, 4096, blockSize, 2 * blockSize, 500 * blockSize}))
	s, err = Open(dir)
	check(err)
	if want := (WorkingSet{{0, 3}, {200, 1}, {500, 1}}); !reflect.DeepEqual(s.WorkingSet, want) {
		t.Fatalf("the working set is %v, want %v", s.WorkingSet, want)
	}

	memory, err := os.Open(path)
	check(err)
	defer memory.Close()
	fd := int(memory.Fd())
	if check(s.DropCache()); cached(fd, 100) {
		t.Skip("the temporary folder is in memory, so nothing leaves the cache")
	}
	if _ = cached(fd, 500); cached(fd, 500) {
		t.Error("asking about a page brought it in")
	}
	s.Prefetch()
	if !cached(fd, 500) || cached(fd, 100) {
		t.Errorf("the set's last block is cached: %v; one outside it: %v", cached(fd, 500), cached(fd, 100))
	}
}
