package clone

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/sparse"
)

// From linux/fiemap.h.
const (
	fsIocFiemap  = 0xc020660b
	fiemapSync   = 0x1
	extentLast   = 0x1
	extentMerged = 0x1000
	extentShared = 0x2000
)

// fiemap is struct fiemap, which its extents follow.
type fiemap struct {
	start, length           uint64
	flags, mapped, count, _ uint32
}

// extent is struct fiemap_extent.
type extent struct {
	start, physical, length int64
	_                       [2]uint64
	flags                   uint32
	_                       [3]uint32
}

func (e extent) end() int64 { return e.start + e.length }

func (m *fiemap) ask(f *os.File) bool {
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), fsIocFiemap, uintptr(unsafe.Pointer(m)))
	return errno == 0
}

// Extents counts the pieces that f is stored in, which is what a reflink of it
// costs. It is zero where the file system does not say.
func Extents(f *os.File) int {
	// With room for no extent, the kernel only counts them.
	request := fiemap{length: ^uint64(0)}
	if !request.ask(f) {
		return 0
	}
	return int(request.mapped)
}

// Shared returns, in order, the ranges at which two files have the same blocks of the disk, and so
// the same content. They are aligned to 4 KiB and lie within both files. It first flushes the files,
// which must not be written meanwhile. It finds nothing where the file system has no reflink.
func Shared(a, b *os.File) (shared []sparse.Range) {
	var statA, statB unix.Stat_t
	if unix.Fstat(int(a.Fd()), &statA) != nil || unix.Fstat(int(b.Fd()), &statB) != nil || statA.Dev != statB.Dev {
		return nil
	}
	left := reflinked(a)
	if len(left) == 0 {
		return nil
	}
	var exact []sparse.Range
	for right := reflinked(b); len(left) > 0 && len(right) > 0; {
		l, r := left[0], right[0]
		both := sparse.Range{Start: max(l.start, r.start), End: min(l.end(), r.end(), statA.Size, statB.Size)}
		if both.Start < both.End && l.physical-l.start == r.physical-r.start {
			exact = sparse.Extend(exact, both)
		}
		if l.end() < r.end() {
			left = left[1:]
		} else {
			right = right[1:]
		}
	}
	for _, r := range exact {
		if r.Start, r.End = (r.Start+sparse.Block-1)&-sparse.Block, r.End&-sparse.Block; r.Start < r.End {
			shared = append(shared, r)
		}
	}
	return shared
}

// reflinked lists the extents of f that have another user, and whose place says what is in them.
// That of one which is delayed, unwritten, compressed or inline does not, and each has a flag.
func reflinked(f *os.File) (extents []extent) {
	var request struct {
		fiemap
		extents [512]extent
	}
	for next := int64(0); ; {
		request.fiemap = fiemap{start: uint64(next), length: ^uint64(0), flags: fiemapSync, count: uint32(len(request.extents))}
		if !request.ask(f) || request.mapped == 0 {
			return extents
		}
		for _, e := range request.extents[:request.mapped] {
			if e.flags&^(extentLast|extentMerged) == extentShared {
				extents = append(extents, e)
			}
			if next = e.end(); e.flags&extentLast != 0 {
				return extents
			}
		}
	}
}
