package sysinit

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These are from linux/fs.h and linux/fsmap.h.
const (
	fiFreeze      = 0xc0045877
	fiThaw        = 0xc0045878
	fsIocGetFSMap = 0xc0c0583b

	fmrSpecialOwner = 0x10
	fmrOwnerFree    = 1
)

type fsmap struct {
	device, flags                   uint32
	physical, owner, offset, length uint64
	_                               [3]uint64
}

type fsmapHead struct {
	_              [2]uint32
	count, entries uint32
	_              [6]uint64
	low, high      fsmap
	records        [2048]fsmap
}

// Freeze writes out all of the file system that a descriptor is in, and makes its writers wait for Thaw.
func Freeze(fd int) error { return unix.IoctlSetInt(fd, fiFreeze, 0) }

// Thaw undoes Freeze, unless root in the workload has.
func Thaw(fd int) error {
	if err := unix.IoctlSetInt(fd, fiThaw, 0); err != nil && !errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("thaw a file system: %w", err)
	}
	return nil
}

// FreezeDisk is Freeze for the private disk.
func (s *System) FreezeDisk() error {
	if err := Freeze(s.disk); err != nil {
		return fmt.Errorf("freeze the private disk: %w", err)
	}
	return nil
}

// ThawDisk undoes it.
func (s *System) ThawDisk() error { return Thaw(s.disk) }

// An Extent is a range of a disk, in bytes.
type Extent struct{ Offset, Length int64 }

// FreeExtents returns the largest free extents of the private disk, which must be frozen.
func (s *System) FreeExtents(limit int) (free []Extent, err error) {
	head := &fsmapHead{high: fsmap{device: math.MaxUint32, flags: math.MaxUint32, physical: math.MaxUint64, owner: math.MaxUint64, offset: math.MaxUint64}}
	for head.count = uint32(len(head.records)); ; head.low = head.records[head.entries-1] {
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(s.disk), fsIocGetFSMap, uintptr(unsafe.Pointer(head))); errno != 0 {
			return nil, fmt.Errorf("map the private disk: %w", errno)
		}
		for _, r := range head.records[:head.entries] {
			if r.flags&fmrSpecialOwner != 0 && r.owner == fmrOwnerFree {
				free = append(free, Extent{int64(r.physical), int64(r.length)})
			}
		}
		if head.entries < head.count {
			return largest(free, limit), nil
		}
		if len(free) > 2*limit {
			free = largest(free, limit)
		}
	}
}

func largest(extents []Extent, limit int) []Extent {
	slices.SortFunc(extents, func(a, b Extent) int { return cmp.Compare(b.Length, a.Length) })
	return extents[:min(len(extents), limit)]
}
