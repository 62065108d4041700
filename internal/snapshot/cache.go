package snapshot

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/vmm"
)

// A WorkingSet is the memory that a guest touches between its restore and the end of
// a first command, as pairs of a first block and a count. Most of it is the kernel's
// and the agent's, which never move, so it holds for a template's descendants too.
type WorkingSet [][2]uint32

const (
	// blockSize is what the kernel maps around a fault, so finer would say no more.
	blockSize = 64 << 10
	// maxBlocks bounds what a start command that sweeps its memory makes each restore read.
	maxBlocks = 256 << 20 / blockSize
)

// SetWorkingSet records the offsets of touched pages, in a snapshot that nobody uses yet.
func (s *Snapshot) SetWorkingSet(offsets []int64) error {
	blocks := make([]uint32, len(offsets))
	for i, offset := range offsets {
		blocks[i] = uint32(offset / blockSize)
	}
	slices.Sort(blocks)
	blocks = slices.Compact(blocks)
	s.WorkingSet = nil
	for i, block := range blocks[:min(len(blocks), maxBlocks)] {
		if i > 0 && blocks[i-1] == block-1 {
			s.WorkingSet[len(s.WorkingSet)-1][1]++
		} else {
			s.WorkingSet = append(s.WorkingSet, [2]uint32{block, 1})
		}
	}
	return durable.WriteFile(filepath.Join(s.Dir, ManifestFile), s.encode(), 0o600)
}

// Prefetch has the host read the working set, all at once, unless it is cached. Left
// to itself, a guest would wait for the disk at one fault after another.
func (s *Snapshot) Prefetch() {
	if len(s.WorkingSet) == 0 {
		return
	}
	memory, err := os.Open(filepath.Join(s.Dir, vmm.MemoryFile))
	if err != nil {
		return // the restore will say so
	}
	defer memory.Close()
	fd, last := int(memory.Fd()), s.WorkingSet[len(s.WorkingSet)-1]
	if cached(fd, s.WorkingSet[len(s.WorkingSet)/2][0]) && cached(fd, last[0]) {
		return
	}
	// The kernel cuts one request short at the device's read-ahead size, at least this.
	const most = 128 << 10
	budget := int64(maxBlocks * blockSize) // a manifest may have come from a registry
	for _, run := range s.WorkingSet {
		for start, left := int64(run[0])*blockSize, int64(run[1])*blockSize; left > 0 && budget > 0; start, left, budget = start+most, left-most, budget-min(left, most) {
			_ = unix.Fadvise(fd, start, min(left, most), unix.FADV_WILLNEED)
		}
	}
	_, _ = memory.ReadAt([]byte{0}, (int64(last[0])+int64(last[1]))*blockSize-1) // waits for the last
}

// cached asks about a block's first page. A read that may not wait would not do: it
// brings the page in, and a quick disk answers before it has returned.
func cached(fd int, block uint32) bool {
	page, err := unix.Mmap(fd, int64(block)*blockSize, 1, unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return false
	}
	defer unix.Munmap(page) //nolint:errcheck // it is mapped
	var resident byte
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&page[0])), 1, uintptr(unsafe.Pointer(&resident)))
	return errno == 0 && resident&1 != 0
}

// DropCache takes the snapshot's own files out of the host's page cache, as a week of
// other work would. What a running VM has mapped stays.
func (s *Snapshot) DropCache() (err error) {
	for name := range s.Sizes {
		if slices.Contains(vmm.SharedFiles, name) {
			continue
		}
		f, openErr := os.Open(filepath.Join(s.Dir, name))
		if openErr != nil {
			return openErr
		}
		err = errors.Join(err, unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED), f.Close())
	}
	return err
}
