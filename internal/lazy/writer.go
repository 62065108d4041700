package lazy

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/blocksum"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/sparse"
)

// A Writer fills a partial file, and keeps its map and its sums. It is safe for concurrent use.
type Writer struct {
	data, present *os.File
	sums          blocksum.Sums
	size          int64
	// summed means that the sums were complete before any block was present, so that those of
	// zeros count too.
	summed bool

	mu        sync.Mutex
	set       sparse.Set
	remaining int64
}

// Create makes a file of which the given ranges are still to come, and the rest is zeros.
func Create(file string, size int64, absent []sparse.Range) (*Writer, error) {
	data, err := os.OpenFile(file, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return nil, err
	}
	sums, err := blocksum.Create(file, size)
	if err := errors.Join(err, sums.Close(), data.Chmod(0o644), data.Truncate(size), data.Close()); err != nil {
		return nil, err
	}
	return open(file, false, func(w *Writer) error { return w.begin(file, absent) })
}

// Doubt makes all of a file that has sums absent, until Check has found it good.
func Doubt(file string) (*Writer, error) {
	return open(file, true, func(w *Writer) error {
		absent, err := w.sums.Covered(w.data, w.size)
		if err != nil {
			return err
		}
		return w.begin(file, absent)
	})
}

// Reopen goes on where an earlier Writer has stopped. summed says that Doubt made that one.
func Reopen(file string, summed bool) (*Writer, error) {
	return open(file, summed, func(w *Writer) (err error) {
		if w.present, err = os.OpenFile(MapPath(file), os.O_RDWR, 0); err == nil {
			w.set, err = load(w.present, w.size)
		}
		return err
	})
}

func open(file string, summed bool, openMap func(*Writer) error) (_ *Writer, err error) {
	w := &Writer{summed: summed}
	defer func() {
		if err != nil {
			w.Close()
		}
	}()
	if w.data, err = os.OpenFile(file, os.O_RDWR, 0); err != nil {
		return nil, err
	}
	info, err := w.data.Stat()
	if err != nil {
		return nil, err
	}
	w.size = info.Size()
	if w.sums, err = blocksum.Open(file, w.size); err != nil {
		return nil, err
	}
	if err := openMap(w); err != nil {
		return nil, err
	}
	w.remaining = sparse.Total(w.Absent(w.All()))
	return w, nil
}

func (w *Writer) begin(file string, absent []sparse.Range) (err error) {
	w.set = sparse.NewSet(w.size)
	for _, r := range w.All().Without(absent) {
		w.set.Add(r)
	}
	if err := os.RemoveAll(MapPath(file)); err != nil {
		return err
	}
	if w.present, err = os.OpenFile(MapPath(file), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600); err != nil {
		return err
	}
	return save(w.present, w.set, w.All())
}

// LinkMap gives the map to file, which is another hard link to the Writer's.
func (w *Writer) LinkMap(file string) error {
	if err := os.RemoveAll(MapPath(file)); err != nil {
		return err
	}
	return os.NewSyscallError("linkat", unix.Linkat(unix.AT_FDCWD, fmt.Sprint("/proc/self/fd/", w.present.Fd()), unix.AT_FDCWD, MapPath(file), unix.AT_SYMLINK_FOLLOW))
}

// All is the whole file.
func (w *Writer) All() sparse.Range { return sparse.Range{End: w.size} }

// Remaining counts the bytes that are absent.
func (w *Writer) Remaining() int64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.remaining
}

// Absent returns the blocks that r touches and the file lacks.
func (w *Writer) Absent(r sparse.Range) []sparse.Range {
	w.mu.Lock()
	defer w.mu.Unlock()
	r = r.Blocks()
	return w.set.Missing(sparse.Range{Start: max(r.Start, 0), End: min(r.End, w.size)})
}

func (w *Writer) mark(r sparse.Range) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	absent := w.set.Missing(r)
	if len(absent) == 0 {
		return nil // and the map may have been emptied
	}
	// The set must not get ahead of the map, or a reader would wait for what is never written again.
	bits := r.InSet()
	before := append([]byte(nil), w.set[bits.Start:bits.End]...)
	w.set.Add(r)
	if err := save(w.present, w.set, r); err != nil {
		copy(w.set[bits.Start:], before)
		return err
	}
	w.remaining -= sparse.Total(absent)
	return nil
}

// minShared is the least that is worth an extent of its own.
const minShared = 256 << 10

// Put writes verified blocks, but for those that are present. If from is not nil, it has the same
// at fromOffset, and the two files share those blocks where the file system can.
func (w *Writer) Put(offset int64, data []byte, from *os.File, fromOffset int64) error {
	for _, r := range w.Absent(sparse.Range{Start: offset, End: offset + int64(len(data))}) {
		content := data[r.Start-offset : r.End-offset]
		if from == nil || r.Len() < minShared || unix.IoctlFileCloneRange(int(w.data.Fd()), &unix.FileCloneRange{
			Src_fd: int64(from.Fd()), Src_offset: uint64(fromOffset + r.Start - offset), Src_length: uint64(r.Len()), Dest_offset: uint64(r.Start),
		}) != nil {
			if _, err := w.data.WriteAt(content, r.Start); err != nil {
				return err
			}
		}
		if err := w.sums.Put(r.Start, content); err != nil {
			return err
		}
		if err := w.mark(r); err != nil {
			return err
		}
	}
	return nil
}

// Check makes present those blocks of r that the file turns out to have, by their sums. One that
// the disk cannot read stays absent.
func (w *Writer) Check(r sparse.Range) error {
	var buffer []byte
	for _, batch := range sparse.Batches(w.Absent(r), 1<<20) {
		for _, r := range batch {
			if !w.summed && !w.mayHave(r) {
				continue
			}
			if int64(cap(buffer)) < r.Len() {
				buffer = make([]byte, r.Len())
			}
			n, _ := w.data.ReadAt(buffer[:r.Len()], r.Start)
			good, err := w.sums.Matching(r.Start, buffer[:n], w.summed)
			for _, r := range good {
				err = errors.Join(err, w.mark(r))
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// mayHave is false for a hole.
func (w *Writer) mayHave(r sparse.Range) bool {
	start, err := unix.Seek(int(w.data.Fd()), r.Start, unix.SEEK_DATA)
	return err == nil && start < r.End
}

// Finish flushes a file that lacks nothing, and tells its readers that it is whole. file is any of
// its names. It may be repeated.
func (w *Writer) Finish(file string) error {
	if n := w.Remaining(); n > 0 {
		return fmt.Errorf("%s still lacks %d bytes", file, n)
	}
	if err := errors.Join(durable.Flush(w.data), blocksum.Seal(file), durable.Flush(w.sums.File)); err != nil {
		return err
	}
	return w.present.Truncate(0)
}

// Close closes the files.
func (w *Writer) Close() {
	_, _, _ = w.data.Close(), w.sums.Close(), w.present.Close()
}
