package microvm_test

import (
	"path/filepath"
	"slices"
	"testing"

	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
)

func (c conformance) first(t *testing.T) {
	vm := c.host.Restore(t, c.template)
	vmmtest.Shell(t, vm, "head -c8000000 /dev/urandom >/unread; sync; echo 3 >/proc/sys/vm/drop_caches")
	dir := c.host.Capture(t, vm).Dir
	s, err := snapshot.Open(dir)
	check(t, err)
	check(t, c.host.RecordWorkingSet(t.Context(), s, microvm.Identity{}, c.host.NewDir(t)))
	s, err = snapshot.Open(dir)
	check(t, err)
	bytes := map[string]int64{}
	for name := range s.First {
		for _, r := range s.FirstRanges(name) {
			bytes[name] += r.End - r.Start
		}
		t.Logf("%s: %d KiB of %d", name, bytes[name]>>10, sparse.Allocated(filepath.Join(dir, name))>>10)
	}
	// The stand-in reads the head of its private disk, and nothing of the other.
	if bytes[vmm.DiskFile] > 4<<20 || c.linux && bytes[vmm.BaseFile] == 0 || !c.linux && bytes[vmm.DiskFile] == 0 {
		t.Errorf("a shell that is not in the guest's cache touched %v", bytes)
	}
	if s.First[vmm.MemoryFile] == nil { // this VMM does not map the file
		check(t, s.SetFirst(map[string]snapshot.WorkingSet{vmm.MemoryFile: {{3, 4}}}))
	}
	if next := c.host.Capture(t, c.host.Restore(t, s)); !slices.Equal(next.First[vmm.MemoryFile], s.First[vmm.MemoryFile]) {
		t.Errorf("a capture has %v, and its origin %v", next.First, s.First)
	}
}
