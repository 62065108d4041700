package snapshot

import (
	"bytes"
	"os"
	"path/filepath"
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
	check(s.SetFirst(map[string]WorkingSet{vmm.MemoryFile: {{0, 3}, {200, 1}, {500, 1}, {9000, 1}}}))
	s, err = Open(dir)
	check(err)

	memory, err := os.OpenFile(path, os.O_RDWR, 0)
	check(err)
	defer memory.Close()
	has := func(block int64) bool { return cached(memory, 512*blockSize, blocks(block, 1)) }
	if check(s.DropCache()); has(100) {
		t.Skip("the temporary folder is in memory, so nothing leaves the cache")
	}
	if _ = has(500); has(500) {
		t.Error("asking about a page brought it in")
	}
	// A capture leaves what it has written in the cache, which must not pass for all.
	for _, block := range []int64{0, 1, 2, 200, 500} {
		_, err = memory.WriteAt(make([]byte, os.Getpagesize()), block*blockSize)
		check(err)
	}
	s.Prefetch()
	if !has(1) || !has(500) || has(100) {
		t.Errorf("the set's blocks are cached: %v and %v; one outside it: %v", has(1), has(500), has(100))
	}
}
