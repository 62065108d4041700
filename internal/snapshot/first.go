package snapshot

import (
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
)

// The bounds on what is fetched ahead of a start, which a manifest from a registry may not keep to.
const (
	maxFirstOfMemory = 64 << 20
	maxFirstOfDisk   = 16 << 20
)

// FirstRanges returns the parts of a file that a restore and its first command are likely to touch.
// They are in order, apart and within the file.
func (m *Manifest) FirstRanges(name string) (ranges []sparse.Range) {
	set, left := m.First[name], int64(maxFirstOfDisk)
	if name == vmm.MemoryFile {
		if left = maxFirstOfMemory; len(set) == 0 {
			set = m.WorkingSet
		}
	}
	var end int64
	for _, r := range set.Ranges() {
		r.Start = max(r.Start, end)
		if r.End = min(r.End, m.Sizes[name], r.Start+left); r.Start < r.End {
			ranges, end, left = sparse.Extend(ranges, r), r.End, left-(r.End-r.Start)
		}
	}
	return ranges
}
