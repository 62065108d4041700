package snapshot

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
)

// Prefetch has the host read the working set, all at once, unless it is cached. Left to itself, a
// guest would wait for the disk at one fault after another, and KVM would give it a copy of each
// such page where its forks could have shared one.
func (s *Snapshot) Prefetch() {
	s.prefetch(filepath.Join(s.Dir, vmm.MemoryFile), s.WorkingSet.Ranges())
}

// PrefetchFirst is Prefetch for a file that stands in for the memory, and is sure to have only what
// FirstRanges names.
func (s *Snapshot) PrefetchFirst(path string) { s.prefetch(path, s.FirstRanges(vmm.MemoryFile)) }

func (s *Snapshot) prefetch(path string, ranges []sparse.Range) {
	// The kernel cuts one request short at the device's read-ahead size, at least this.
	const most = 128 << 10
	var pieces []sparse.Range
	for _, r := range ranges {
		for start := r.Start; start < r.End; start += most {
			pieces = append(pieces, sparse.Range{Start: start, End: min(start+most, r.End)})
		}
	}
	if len(pieces) == 0 {
		return
	}
	memory, err := os.Open(path)
	if err != nil {
		return // the restore will say so
	}
	defer memory.Close()
	// What a capture has just written is cached and the rest is not, so a few pieces are sampled.
	var sample []sparse.Range
	for i := 0; i < len(pieces); i += len(pieces)/8 + 1 {
		sample = append(sample, pieces[i])
	}
	if cached(memory, s.Sizes[vmm.MemoryFile], append(sample, pieces[len(pieces)-1])...) {
		return
	}
	for _, piece := range pieces {
		_ = unix.Fadvise(int(memory.Fd()), piece.Start, piece.End-piece.Start, unix.FADV_WILLNEED)
	}
	// The waits must not read ahead.
	_ = unix.Fadvise(int(memory.Fd()), 0, 0, unix.FADV_RANDOM)
	for _, piece := range pieces {
		_, _ = memory.ReadAt([]byte{0}, piece.End-1)
	}
}

// IsCached reports that a file's data is in the page cache, by a sample of it.
func IsCached(path string) bool {
	const samples = 32
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	size, err := f.Seek(0, io.SeekEnd)
	var sample []sparse.Range
	for at, page := int64(0), int64(os.Getpagesize()); err == nil && at < size; at += max(size/samples, page) {
		if at, err = f.Seek(at, unix.SEEK_DATA); err == nil {
			sample = append(sample, sparse.Range{Start: at / page * page, End: at/page*page + page})
		}
	}
	return len(sample) == 0 || cached(f, size, sample...)
}

// cached reports that all of some pieces of a file are in memory. A read that may not wait would not
// do: it brings a page in, and a quick disk answers before it has returned.
func cached(f *os.File, size int64, pieces ...sparse.Range) bool {
	pieces = slices.DeleteFunc(slices.Clone(pieces), func(r sparse.Range) bool { return r.End > size })
	return slices.EqualFunc(pieces, residency(f, size, pieces), func(_ sparse.Range, pages []byte) bool { return !slices.Contains(pages, 0) })
}

// residency returns mincore's answer for each page of some ranges, which start with a page, or nil.
// It maps the file only once, since each mapping locks the whole node's address space.
func residency(f *os.File, size int64, ranges []sparse.Range) (answers [][]byte) {
	mapped, err := unix.Mmap(int(f.Fd()), 0, int(size), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return nil
	}
	defer unix.Munmap(mapped) //nolint:errcheck // it is mapped
	for _, r := range ranges {
		pages := make([]byte, (int(r.Len())+os.Getpagesize()-1)/os.Getpagesize())
		if _, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mapped[r.Start])), uintptr(r.Len()), uintptr(unsafe.Pointer(&pages[0]))); errno != 0 {
			return nil
		}
		answers = append(answers, pages)
	}
	return answers
}

// DropCache takes the snapshot's own files out of the host's page cache, as a week of
// other work would. What a running VM has mapped stays.
func (s *Snapshot) DropCache() (err error) {
	for _, name := range s.OwnFiles() {
		f, openErr := os.Open(filepath.Join(s.Dir, name))
		if openErr != nil {
			return openErr
		}
		err = errors.Join(err, unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED), f.Close())
	}
	return err
}
