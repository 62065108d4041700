package blocksum

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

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
	defer sums.Close()
	if err != nil {
		return err
	}
	covered, err := sums.Covered(f, info.Size())
	if err != nil {
		return err
	}
	buffer, err := unix.Mmap(-1, 0, piece, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON) // aligned
	if err != nil {
		return err
	}
	defer unix.Munmap(buffer) //nolint:errcheck // it is mapped
	return each(ctx, f, covered, buffer, func(offset int64, data []byte) error {
		good, err := sums.Matching(offset, data, true)
		if err == nil && sparse.Total(good) < int64(len(data)) {
			return ErrMismatch
		}
		return errors.Join(err, pace(len(data)))
	})
}
