package snapshot

import (
	"path/filepath"
	"slices"

	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
)

// A WorkingSet is the memory that a restored guest is likely to touch, as pairs of a first block
// and a count, in order.
type WorkingSet [][2]uint32

const (
	// blockSize is what the kernel maps around a fault, so finer would say no more.
	blockSize = 64 << 10
	// maxBlocks bounds what a workload that sweeps its memory makes each restore read.
	maxBlocks = 256 << 20 / blockSize
)

// After returns the set of a guest with so much memory, that started with w and has since used its
// pages so. If that is too large, it prefers what has been touched in both lives, which the kernel's
// and the agent's memory always is, and then what has been in this one.
func (w WorkingSet) After(pages vmm.Pages, memory int64) (next WorkingSet) {
	const earlier, now, chosen = 1, 2, 4
	// Most of a file that has room for added memory is never used.
	var end int64
	for _, r := range slices.Concat(w.Ranges(), pages.Touched) {
		end = max(end, r.End)
	}
	marks := make([]uint8, (min(end, memory)+blockSize-1)/blockSize)
	each := func(r sparse.Range, change func(mark *uint8)) {
		for block := r.Start / blockSize; block*blockSize < r.End && block < int64(len(marks)); block++ {
			change(&marks[block])
		}
	}
	for _, r := range w.Ranges() {
		each(r, func(mark *uint8) { *mark = earlier })
	}
	for _, r := range pages.Freed {
		each(r, func(mark *uint8) { *mark = 0 })
	}
	for _, r := range pages.Touched {
		each(r, func(mark *uint8) { *mark |= now })
	}
	left := maxBlocks
	for _, rank := range []uint8{earlier | now, now, earlier} {
		for block := 0; block < len(marks) && left > 0; block++ {
			if marks[block] == rank {
				marks[block], left = chosen, left-1
			}
		}
	}
	for block, mark := range marks {
		if mark == chosen && block > 0 && marks[block-1] == chosen {
			next[len(next)-1][1]++
		} else if mark == chosen {
			next = append(next, [2]uint32{uint32(block), 1})
		}
	}
	return next
}

// Ranges keeps to maxBlocks, since a manifest may have come from a registry.
func (w WorkingSet) Ranges() (ranges []sparse.Range) {
	left := int64(maxBlocks)
	for _, run := range w {
		if first, count := int64(run[0]), min(int64(run[1]), left); count > 0 {
			ranges, left = append(ranges, sparse.Range{Start: first * blockSize, End: (first + count) * blockSize}), left-count
		}
	}
	return ranges
}

// SetFirst notes what a rehearsal has touched, by file name. It is for a snapshot that nobody uses yet.
func (s *Snapshot) SetFirst(first map[string]WorkingSet) error {
	if s.First = first; first[vmm.MemoryFile] != nil {
		s.WorkingSet = first[vmm.MemoryFile]
	}
	return durable.WriteFile(filepath.Join(s.Dir, ManifestFile), s.encode(), 0o600)
}
