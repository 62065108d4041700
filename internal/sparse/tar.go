package sparse

import (
	"archive/tar"
	"cmp"
	"errors"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
)

// In the tar streams that pass between Kiln's own parts, the entry of a file with holes has
// only its data, and a PAX record of where that lies. Go can neither write GNU's form of
// this, nor tell where the holes of one are.
const mapRecord = "KILN.sparse.v1"

const (
	// Block is the unit of a Map: ext4's.
	Block = 4096
	// MaxRanges bounds a Map. Beyond it, the shortest holes count as data.
	MaxRanges = 256
	// maxSize is that of the largest file in ext4.
	maxSize = (1<<32 - 1) * Block
)

// A Map says where a file has data.
type Map struct {
	Size int64
	// Data is in order. Each range begins at a Block, and ends at one or with the file.
	Data []Range
}

// MapOf finds a file's data.
func MapOf(f *os.File, size int64) (*Map, error) {
	m := &Map{Size: size}
	for offset := int64(0); offset < size; {
		start, end, err := NextData(f, offset)
		if err != nil {
			return nil, err
		}
		if start == end || start >= size {
			break
		}
		offset = min((end+Block-1)&^(Block-1), size)
		m.Data = Extend(m.Data, Range{start &^ (Block - 1), offset})
	}
	m.coarsen()
	return m, nil
}

func (m *Map) coarsen() {
	if len(m.Data) <= MaxRanges {
		return
	}
	var holes []Range
	for i, r := range m.Data[1:] {
		holes = append(holes, Range{m.Data[i].End, r.Start})
	}
	slices.SortStableFunc(holes, func(a, b Range) int { return cmp.Compare(b.End-b.Start, a.End-a.Start) })
	holes = holes[:MaxRanges-1]
	slices.SortFunc(holes, func(a, b Range) int { return cmp.Compare(a.Start, b.Start) })
	start, end := m.Data[0].Start, m.Data[len(m.Data)-1].End
	m.Data = nil
	for _, hole := range holes {
		m.Data, start = append(m.Data, Range{start, hole.Start}), hole.End
	}
	m.Data = append(m.Data, Range{start, end})
}

// Stored is how many bytes the data has.
func (m *Map) Stored() (bytes int64) {
	for _, r := range m.Data {
		bytes += r.End - r.Start
	}
	return bytes
}

// Gather reads the data, and nothing else, of a whole file.
func (m *Map) Gather(file io.ReaderAt) io.Reader {
	var parts []io.Reader
	for _, r := range m.Data {
		parts = append(parts, io.NewSectionReader(file, r.Start, r.End-r.Start))
	}
	return io.MultiReader(parts...)
}

// Scatter undoes Gather, into an empty file.
func (m *Map) Scatter(f *os.File, data io.Reader) error {
	for _, r := range m.Data {
		if _, err := io.CopyN(io.NewOffsetWriter(f, r.Start), data, r.End-r.Start); err != nil {
			return err
		}
	}
	return f.Truncate(m.Size)
}

// Whole returns the file whose gathered data is in stored.
func (m *Map) Whole(stored io.ReaderAt) *io.SectionReader {
	return io.NewSectionReader(whole{m, stored}, 0, m.Size)
}

type whole struct {
	*Map
	stored io.ReaderAt
}

func (w whole) ReadAt(p []byte, offset int64) (int, error) {
	clear(p)
	var before int64
	for _, r := range w.Data {
		if start, end := max(r.Start, offset), min(r.End, offset+int64(len(p))); start < end {
			if n, err := w.stored.ReadAt(p[start-offset:end-offset], before+start-r.Start); int64(n) < end-start {
				return 0, err
			}
		}
		before += r.End - r.Start
	}
	return len(p), nil
}

// Mark makes h the header of an entry whose content is the gathered data.
func (m *Map) Mark(h *tar.Header) {
	text := strconv.AppendInt(nil, m.Size, 10)
	for _, r := range m.Data {
		text = strconv.AppendInt(append(strconv.AppendInt(append(text, ','), r.Start, 10), ','), r.End, 10)
	}
	if h.PAXRecords == nil {
		h.PAXRecords = map[string]string{}
	}
	h.Size, h.PAXRecords[mapRecord] = m.Stored(), string(text)
}

var errBadMap = errors.New("its map of holes is damaged")

// Marked undoes Mark, for a header that may be hostile. It returns nil for a plain entry.
func Marked(h *tar.Header) (*Map, error) {
	text, marked := h.PAXRecords[mapRecord]
	if !marked {
		return nil, nil
	}
	var numbers []int64
	for field := range strings.SplitSeq(text, ",") {
		n, err := strconv.ParseInt(field, 10, 64)
		if numbers = append(numbers, n); err != nil || n < 0 || n > maxSize || len(numbers) > 1+2*MaxRanges {
			return nil, errBadMap
		}
	}
	m, reached := &Map{Size: numbers[0]}, int64(0)
	for pair := range slices.Chunk(numbers[1:], 2) {
		if len(pair) < 2 || pair[0] < reached || pair[0]%Block != 0 || pair[1] <= pair[0] || pair[1] > m.Size || pair[1]%Block != 0 && pair[1] != m.Size {
			return nil, errBadMap
		}
		m.Data, reached = append(m.Data, Range{pair[0], pair[1]}), pair[1]
	}
	if m.Stored() != h.Size {
		return nil, errBadMap
	}
	return m, nil
}
