package blocksum

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/sparse"
)

// ErrMismatch means that a file is not as it was when its sums were made.
var ErrMismatch = errors.New("it fails its checksum")

// Scrub checks what the disk has of a file. It reads past the page cache, whose copy may be good,
// and is better spent on guests. pace hears of each piece, and may wait.
func Scrub(ctx context.Context, file string, pace func(bytes int) error) error {
	f, err := os.Open(file)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	_, _ = unix.FcntlInt(f.Fd(), unix.F_SETFL, unix.O_DIRECT) // which a file system in memory refuses
	sums, err := Open(file, info.Size())
	if err != nil {
		return err
	}
	defer sums.Close()
	covered, err := sums.Covered(f, info.Size())
	if err != nil {
		return err
	}
	buffer, err := unix.Mmap(-1, 0, piece, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON) // aligned
	if err != nil {
		return err
	}
	defer unix.Munmap(buffer) //nolint:errcheck // it is mapped
	err = each(ctx, f, covered, buffer, func(offset int64, data []byte) error {
		if !sums.match(offset, data) {
			if err := sums.writeBack(file, offset, data); err != nil {
				return err
			}
		}
		return pace(len(data))
	})
	if errors.Is(err, unix.EIO) {
		return errors.Join(ErrMismatch, err)
	}
	return err
}

func (s Sums) match(offset int64, data []byte) bool {
	good, _ := s.Matching(offset, data, true)
	return sparse.Total(good) == int64(len(data))
}

// writeBack mends a piece from the page cache, whose good copy would hide the damage from a check.
func (s Sums) writeBack(file string, offset int64, data []byte) error {
	sealed := StateOf(file) == Sealed
	f, err := os.OpenFile(file, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	if _, err := f.ReadAt(data, offset); err != nil || !s.match(offset, data) {
		return ErrMismatch
	}
	_, err = f.WriteAt(data, offset)
	if err := errors.Join(err, durable.Flush(f)); err != nil || !sealed {
		return err
	}
	return Seal(file)
}
