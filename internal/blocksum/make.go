package blocksum

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"

	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/sparse"
)

// piece is how much is read at a time.
const piece = 1 << 20

// Make gives a file its sums, unless it has them. It does not read what the file shares with one of
// like, by a link or a reflink, but takes that one's sums. So damage that it has inherited shows.
func Make(ctx context.Context, file string, like ...string) error {
	return Notes(nil).Make(ctx, file, like...)
}

// Notes are the sums of some blocks of a file, which have been read for another purpose.
type Notes []note

type note struct {
	sparse.Range
	sums []byte
}

// Add returns the notes with those of some whole blocks.
func (n Notes) Add(offset int64, data []byte) Notes {
	if len(n) == 0 || n[len(n)-1].End != offset {
		n = append(n, note{Range: sparse.Range{Start: offset, End: offset}})
	}
	last := &n[len(n)-1]
	last.End, last.sums = last.End+int64(len(data)), append(last.sums, of(data)...)
	return n
}

// Make is the package's, but does not read what is noted. Inherited sums go before noted ones.
func (n Notes) Make(ctx context.Context, file string, like ...string) error {
	if StateOf(file) != None {
		return nil
	}
	f, err := os.Open(file)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	for _, other := range like {
		if otherInfo, err := os.Stat(other); err == nil && os.SameFile(info, otherInfo) && StateOf(other) != None {
			return Link(file, other)
		}
	}
	temporary, err := os.CreateTemp(filepath.Dir(file), filepath.Base(Path(file))+"-*")
	if err != nil {
		return err
	}
	defer os.Remove(temporary.Name())
	defer temporary.Close()
	unknown, err := sparse.Data(f)
	if err := errors.Join(err, temporary.Truncate(place(info.Size()))); err != nil {
		return err
	}
	sums := Sums{temporary}
	noted := sparse.NewSet(info.Size())
	for _, note := range n {
		if _, err := sums.WriteAt(note.sums, place(note.Start)); err != nil {
			return err
		}
		noted.Add(note.Range)
	}
	for _, other := range like {
		unknown = sums.inherit(f, other, unknown)
	}
	unknown = missingOf(noted, unknown)
	if err := each(ctx, f, unknown, make([]byte, min(piece, info.Size())), sums.Put); err != nil {
		return err
	}
	// The time is that from before the reading, lest a write meanwhile go unseen.
	if err := errors.Join(os.Chtimes(temporary.Name(), info.ModTime(), info.ModTime()), durable.Flush(temporary)); err != nil {
		return err
	}
	return os.Rename(temporary.Name(), Path(file))
}

// inherit copies the sums of the blocks that f shares with another file, and returns the rest of unknown.
func (s Sums) inherit(f *os.File, other string, unknown []sparse.Range) []sparse.Range {
	if len(unknown) == 0 || StateOf(other) != Sealed {
		return unknown
	}
	theirs, err := os.Open(other)
	if err != nil {
		return unknown
	}
	defer theirs.Close()
	theirSums, err := os.Open(Path(other))
	if err != nil {
		return unknown
	}
	defer theirSums.Close()
	known, buffer := sparse.NewSet(unknown[len(unknown)-1].End), make([]byte, 64<<10)
	for _, r := range clone.Shared(f, theirs) {
		if r.End = min(r.End, unknown[len(unknown)-1].End); r.Len() <= 0 {
			break
		}
		start, length := place(r.Start), place(r.End)-place(r.Start)
		if n, _ := io.CopyBuffer(io.NewOffsetWriter(s, start), io.NewSectionReader(theirSums, start, length), buffer); n == length {
			known.Add(r)
		}
	}
	return missingOf(known, unknown)
}

func missingOf(set sparse.Set, ranges []sparse.Range) (missing []sparse.Range) {
	for _, r := range ranges {
		missing = append(missing, set.Missing(r)...)
	}
	return missing
}

// each reads ranges of f, a buffer at a time.
func each(ctx context.Context, f *os.File, ranges []sparse.Range, buffer []byte, visit func(offset int64, data []byte) error) error {
	for _, r := range ranges {
		for at := r.Start &^ (sparse.Block - 1); at < r.End; at += int64(len(buffer)) {
			// A direct read must be of whole blocks, even at the file's end.
			n, err := f.ReadAt(buffer[:min(int64(len(buffer)), r.Blocks().End-at)], at)
			if err != nil && at+int64(n) < min(r.End, at+int64(len(buffer))) {
				return err
			}
			if err := errors.Join(ctx.Err(), visit(at, buffer[:n])); err != nil {
				return err
			}
		}
	}
	return nil
}
