package snapshot

import (
	"math"
	"slices"
	"testing"

	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
)

func TestFirstRanges(t *testing.T) {
	type list = []sparse.Range
	const all = math.MaxUint32
	for name, c := range map[string]struct {
		file           string
		size           int64
		first, working WorkingSet
		want           list
	}{
		"as recorded":               {vmm.MemoryFile, 1 << 30, WorkingSet{{1, 2}, {9, 1}}, WorkingSet{{0, 50}}, list{blocks(1, 2), blocks(9, 1)}},
		"an old manifest's memory":  {vmm.MemoryFile, 1 << 30, nil, WorkingSet{{0, 1000}, {2000, 1000}}, list{blocks(0, 1000), blocks(2000, 24)}},
		"an old manifest's disk":    {vmm.DiskFile, 1 << 30, nil, WorkingSet{{0, 50}}, nil},
		"a disk's is bounded":       {vmm.BaseFile, 1 << 30, WorkingSet{{0, all}}, nil, list{{End: maxFirstOfDisk}}},
		"it ends with the file":     {vmm.BaseFile, 5000, WorkingSet{{0, 2}, {all, all}}, nil, list{{End: 5000}}},
		"a file of a negative size": {vmm.BaseFile, -1, WorkingSet{{0, 2}}, nil, nil},
		"nothing comes twice":       {vmm.BaseFile, 1 << 30, WorkingSet{{4, 4}, {6, 4}, {0, 1}}, nil, list{blocks(4, 6)}},
	} {
		m := Manifest{Sizes: map[string]int64{c.file: c.size}, WorkingSet: c.working, First: map[string]WorkingSet{c.file: c.first}}
		if got := m.FirstRanges(c.file); !slices.Equal(got, c.want) {
			t.Errorf("%s: %v, want %v", name, got, c.want)
		}
	}
}
