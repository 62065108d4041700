package clone

import (
	"context"
	"os"

	"golang.org/x/sys/unix"
)

// dedupeAtOnce bounds how long one call keeps the readers of both files waiting.
const dedupeAtOnce = 4 << 20

// A Run is bytes that two files are thought to have in common, in whole blocks.
type Run struct{ Dst, Src, Length int64 }

// Dedupe has dst share the blocks of src in each run, and returns how many bytes it does. The kernel
// compares them first, so the content of neither changes, even if a run is wrong.
func Dedupe(ctx context.Context, dst, src *os.File, runs []Run) (shared int64, err error) {
	for _, r := range runs {
		for done := int64(0); done < r.Length; done += dedupeAtOnce {
			if err := ctx.Err(); err != nil {
				return shared, err
			}
			request := unix.FileDedupeRange{
				Src_offset: uint64(r.Src + done), Src_length: uint64(min(r.Length-done, dedupeAtOnce)),
				Info: []unix.FileDedupeRangeInfo{{Dest_fd: int64(dst.Fd()), Dest_offset: uint64(r.Dst + done)}},
			}
			err := unix.IoctlFileDedupeRange(int(src.Fd()), &request)
			if status := request.Info[0].Status; err == nil && status < 0 {
				err = unix.Errno(-status)
			}
			if err != nil {
				return shared, &os.PathError{Op: "share the blocks of", Path: dst.Name(), Err: err}
			}
			shared += int64(request.Info[0].Bytes_deduped)
		}
	}
	return shared, nil
}
