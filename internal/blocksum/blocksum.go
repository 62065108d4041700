// Package blocksum keeps a checksum of each block of a file that never changes.
//
// The sums are in a file beside it: a little-endian CRC-32C for each 4 KiB, offset so that a block
// of zeros has the sum 0 and holes stay holes. They are *sealed* while they have the file's time
// of modification, so that a write to the file shows without a read.
package blocksum

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/kilnvm/kiln/internal/sparse"
)

const sumSize = 4

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	zeros      [sparse.Block]byte
	ofZeros    = crc32.Checksum(zeros[:], castagnoli)
)

// Path is where a file's sums are. The name has the format's version.
func Path(file string) string {
	return filepath.Join(filepath.Dir(file), "."+filepath.Base(file)+".sums-v1")
}

// of returns the stored form of the sums of some blocks, of which the last may be short.
func of(data []byte) []byte {
	sums := make([]byte, 0, (len(data)/sparse.Block+1)*sumSize)
	for len(data) > 0 {
		n := min(len(data), sparse.Block)
		sum := crc32.Update(crc32.Checksum(data[:n], castagnoli), castagnoli, zeros[n:])
		sums, data = binary.LittleEndian.AppendUint32(sums, sum^ofZeros), data[n:]
	}
	return sums
}

// place is where the sum of the block at an offset is kept, or would be at the file's end.
func place(offset int64) int64 { return (offset + sparse.Block - 1) / sparse.Block * sumSize }

// Sums are one file's, opened. They are safe for concurrent use.
type Sums struct{ *os.File }

// Create makes the sums of a file that has only zeros so far.
func Create(file string, size int64) (Sums, error) {
	f, err := os.OpenFile(Path(file), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return Sums{}, err
	}
	return sized(f, size)
}

func sized(f *os.File, size int64) (Sums, error) {
	if info, err := f.Stat(); err != nil || info.Size() != place(size) {
		if err := f.Truncate(place(size)); err != nil {
			return Sums{}, errors.Join(err, f.Close())
		}
	}
	return Sums{f}, nil
}

// Open makes up for sums that are cut short with those of zeros, which then do not match.
func Open(file string, size int64) (Sums, error) {
	f, err := os.OpenFile(Path(file), os.O_RDWR, 0)
	if err != nil {
		return Sums{}, err
	}
	return sized(f, size)
}

// Put notes the content of the blocks from an offset on.
func (s Sums) Put(offset int64, data []byte) error {
	_, err := s.WriteAt(of(data), place(offset))
	return err
}

// Matching returns the parts of data, which was read at an offset, that have their sums. Blocks
// of zeros count only if zerosToo.
func (s Sums) Matching(offset int64, data []byte, zerosToo bool) (good []sparse.Range, err error) {
	got := of(data)
	want := make([]byte, len(got))
	if _, err := s.ReadAt(want, place(offset)); err != nil {
		return nil, err
	}
	for i, end := 0, offset+int64(len(data)); i < len(got); i, offset = i+sumSize, offset+sparse.Block {
		if sum := binary.LittleEndian.Uint32(want[i:]); sum == binary.LittleEndian.Uint32(got[i:]) && (zerosToo || sum != 0) {
			good = sparse.Extend(good, sparse.Range{Start: offset, End: min(offset+sparse.Block, end)})
		}
	}
	return good, nil
}

// Covered returns all that has to be read to check a file: its data, and what should be data.
func (s Sums) Covered(file *os.File, size int64) (covered []sparse.Range, err error) {
	data, err := sparse.Data(file)
	noted, notedErr := sparse.Data(s.File)
	if err := errors.Join(err, notedErr); err != nil {
		return nil, err
	}
	set, whole := sparse.NewSet(size), sparse.Range{End: size}
	for _, r := range data {
		set.Add(sparse.Range{Start: min(r.Start, size), End: min(r.End, size)})
	}
	for _, batch := range sparse.Batches(noted, piece) {
		for _, r := range batch {
			sums := make([]byte, r.Len())
			if _, err := s.ReadAt(sums, r.Start); err != nil {
				return nil, err
			}
			for at := r.Start / sumSize * sparse.Block; len(sums) >= sumSize && at < size; at, sums = at+sparse.Block, sums[sumSize:] {
				if binary.LittleEndian.Uint32(sums) != 0 {
					set.Add(sparse.Range{Start: at, End: at + 1})
				}
			}
		}
	}
	return whole.Without(set.Missing(whole)), nil
}

// Seal says that the sums are those of the file as it is now.
func Seal(file string) error {
	info, err := os.Stat(file)
	if err != nil {
		return err
	}
	return os.Chtimes(Path(file), time.Time{}, info.ModTime())
}

// Unseal says that the file and its sums may differ.
func Unseal(file string) error { return os.Chtimes(Path(file), time.Time{}, time.Unix(1, 0)) }

// A State is how a file stands to its sums.
type State int

// The states.
const (
	None State = iota
	Sealed
	Unsealed
)

// StateOf reads neither the file nor its sums.
func StateOf(file string) State {
	state, _ := Stat(file)
	return state
}

// Stat is StateOf, and also describes a file that is Sealed.
func Stat(file string) (State, fs.FileInfo) {
	sums, err := os.Stat(Path(file))
	if err != nil {
		return None, nil
	}
	info, err := os.Stat(file)
	if err != nil || !info.ModTime().Equal(sums.ModTime()) {
		return Unsealed, nil
	}
	return Sealed, info
}

// Link gives dst, a hard link to src, the sums of src if it has any.
func Link(dst, src string) error {
	if err := os.Link(Path(src), Path(dst)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Read returns the sum of each of a file's blocks.
func Read(file string) ([]uint32, error) {
	content, err := os.ReadFile(Path(file))
	if err != nil {
		return nil, err
	}
	sums := make([]uint32, len(content)/sumSize)
	_, err = binary.Decode(content, binary.LittleEndian, sums)
	return sums, err
}
