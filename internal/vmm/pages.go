package vmm

import (
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/kilnvm/kiln/internal/sparse"
)

// Pages tells how a VMM uses the memory file that it has mapped, in ranges of the file.
type Pages struct {
	// Touched are in its page tables, whether it has only read them or made copies of its own.
	Touched []sparse.Range
	// Freed read as zeros: the VMM has mapped fresh memory over them, and has not touched that.
	Freed []sparse.Range
}

// A mapping is a part of a file at an address.
type mapping struct {
	sparse.Range
	origin int64 // the address that the file's first byte would have
	closed bool  // nothing may touch it, as with memory that is yet to be added
}

// Pages fails for a VMM that has not mapped the file. Freed is right only while the VMM stands still.
func (p *Process) Pages(path string) (pages Pages, err error) {
	mappings, err := mappingsOf(p.PID(), path)
	if err != nil {
		return pages, err
	}
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", p.PID()))
	if err != nil {
		return pages, err
	}
	defer pagemap.Close()
	for i, m := range mappings {
		// Only what lies between two parts of one mapping is known to be the guest's.
		if i > 0 && mappings[i-1].origin == m.origin {
			err = readPagemap(pagemap, mapping{Range: sparse.Range{Start: mappings[i-1].End, End: m.Start}, origin: m.origin}, &pages.Touched, &pages.Freed)
		}
		if err == nil && !m.closed {
			err = readPagemap(pagemap, m, &pages.Touched, new([]sparse.Range))
		}
		if err != nil {
			return Pages{}, err
		}
	}
	return pages, nil
}

// mappingsOf lists them by address.
func mappingsOf(pid int, path string) (mappings []mapping, err error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(string(maps)) {
		if !strings.HasSuffix(line, "/"+info.Name()+"\n") {
			continue
		}
		var start, end, offset int64
		var permissions, device string
		var inode uint64
		_, _ = fmt.Sscanf(line, "%x-%x %s %x %s %d", &start, &end, &permissions, &offset, &device, &inode)
		if inode == info.Sys().(*syscall.Stat_t).Ino {
			mappings = append(mappings, mapping{sparse.Range{Start: offset, End: offset + end - start}, start - offset, strings.HasPrefix(permissions, "--")})
		}
	}
	// x86 has memory on both sides of two holes, and then what is added. With more, a subverted VMM could make the work endless.
	const maxRegions = 4
	regions := slices.CompactFunc(slices.Clone(mappings), func(a, b mapping) bool { return a.origin == b.origin })
	beyond := func(m mapping) bool { return m.Start < 0 || m.End < m.Start || m.End > info.Size() }
	if len(regions) == 0 || len(regions) > maxRegions || slices.ContainsFunc(mappings, beyond) {
		return nil, fmt.Errorf("the VMM has not mapped %s as a guest's memory", path)
	}
	return mappings, nil
}

// readPagemap adds each of m's pages to one of two lists.
func readPagemap(pagemap *os.File, m mapping, present, absent *[]sparse.Range) error {
	const entrySize, inMemory, swapped = 8, 1 << 63, 1 << 62
	page := int64(os.Getpagesize())
	entries := make([]byte, min((m.End-m.Start)/page*entrySize, 256<<10))
	for offset := m.Start; offset < m.End; {
		batch := entries[:min(int64(len(entries)), (m.End-offset)/page*entrySize)]
		if _, err := pagemap.ReadAt(batch, (m.origin+offset)/page*entrySize); err != nil {
			return err
		}
		for ; len(batch) > 0; batch, offset = batch[entrySize:], offset+page {
			list := absent
			if binary.NativeEndian.Uint64(batch)&(inMemory|swapped) != 0 {
				list = present
			}
			*list = sparse.Extend(*list, sparse.Range{Start: offset, End: offset + page})
		}
	}
	return nil
}
