package snapshot

import (
	"errors"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
)

// WatchDisks takes the disks that CopyDisks has put in dir out of the page cache. touched then says,
// by file name, what has been brought into it again.
func WatchDisks(dir string) (touched func() map[string]WorkingSet, err error) {
	// A reflink has a cache of its own, so other guests neither lose theirs nor count.
	if base := filepath.Join(dir, vmm.BaseFile); clone.Probe(dir) == nil {
		if err := errors.Join(clone.Path(base+".new", base), os.Rename(base+".new", base)); err != nil {
			return nil, err
		}
	}
	stuck := map[string][]sparse.Range{}
	for _, name := range []string{vmm.BaseFile, vmm.DiskFile} {
		f, err := os.Open(filepath.Join(dir, name))
		if err != nil {
			return nil, err
		}
		if err := errors.Join(f.Sync(), unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED), f.Close()); err != nil {
			return nil, err
		}
		stuck[name] = cachedData(f.Name())
	}
	return func() map[string]WorkingSet {
		sets := map[string]WorkingSet{}
		for name, before := range stuck {
			if _, since := sparse.Split(cachedData(filepath.Join(dir, name)), before); len(since) > 0 {
				sets[name] = blocksOf(since, maxFirstOfDisk/blockSize)
			}
		}
		return sets
	}, nil
}

// cachedData lists what the page cache has of a file, other than its holes, as far as it can tell.
func cachedData(path string) (ranges []sparse.Range) {
	f, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer f.Close()
	data, _ := sparse.Data(f)
	page := int64(os.Getpagesize())
	for _, batch := range sparse.Batches(data, 1<<30) {
		for _, r := range batch {
			r.Start &^= page - 1
			for i, flags := range slices.Concat(residency(f, r.End, []sparse.Range{r})...) {
				if start := r.Start + int64(i)*page; flags&1 != 0 {
					ranges = sparse.Extend(ranges, sparse.Range{Start: start, End: start + page})
				}
			}
		}
	}
	return ranges
}

// blocksOf returns the first so many blocks that ranges reach into.
func blocksOf(ranges []sparse.Range, most int) (set WorkingSet) {
	var next int64
	for _, r := range ranges {
		for block := max(next, r.Start/blockSize); block*blockSize < r.End && most > 0; block++ {
			if len(set) == 0 || block != next {
				set = append(set, [2]uint32{uint32(block), 0})
			}
			set[len(set)-1][1]++
			next, most = block+1, most-1
		}
	}
	return set
}
