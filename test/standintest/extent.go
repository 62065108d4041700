package standintest

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"

	"github.com/kilnvm/kiln/internal/sparse"
)

// A guest's disk and its saved memory have one form: a sealed head, which lists the files, and after
// headRoom each file in blocks of its own. So a guest reads only what it touches.
const headRoom = 32 << 10

// Corrupt is in the error of a guest that has read what no guest left so.
const Corrupt = "the guest is corrupt"

var errCorrupt = errors.New(Corrupt)

// sealSize is that of a length and a checksum.
const sealSize = 8

// seal puts those before a value's JSON.
func seal(value any) []byte {
	content, _ := json.Marshal(value) // nothing in a guest can fail
	return append(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, uint32(len(content))), crc32.ChecksumIEEE(content)), content...)
}

// unseal reads the head of a device, and returns its checksum.
func unseal(ctx context.Context, from device, name string, into any) (sum uint32, err error) {
	if from.Size() < sealSize {
		return 0, fmt.Errorf("%w: its %s is cut short", errCorrupt, name)
	}
	var front [sealSize]byte
	if err := from.Read(ctx, front[:], 0); err != nil {
		return 0, err
	}
	head := extent{sealSize, int64(binary.BigEndian.Uint32(front[:])), binary.BigEndian.Uint32(front[4:])}
	content, err := head.read(ctx, from, name)
	if err == nil && json.Unmarshal(content, into) != nil {
		err = fmt.Errorf("%w: its %s has no head", errCorrupt, name)
	}
	return head.Sum, err
}

// An extent is where a file is.
type extent struct {
	At, Size int64
	Sum      uint32
}

func (e extent) blocks() sparse.Range { return sparse.Range{Start: e.At, End: e.At + e.Size}.Blocks() }

func (e extent) read(ctx context.Context, from device, name string) ([]byte, error) {
	if e.Size == 0 {
		return nil, nil
	}
	if e.At+e.Size > from.Size() {
		return nil, fmt.Errorf("%w: its %s is cut short", errCorrupt, name)
	}
	content := make([]byte, e.Size)
	if err := from.Read(ctx, content, e.At); err != nil {
		return nil, err
	}
	if crc32.ChecksumIEEE(content) != e.Sum {
		return nil, fmt.Errorf("%w: its %s fails its checksum", errCorrupt, name)
	}
	return content, nil
}

// A table lists files by their paths.
type table map[string]extent

// place returns the first extent for content that no file is in.
func (t table) place(content []byte) extent {
	e := extent{headRoom, int64(len(content)), crc32.ChecksumIEEE(content)}
	for _, other := range slices.SortedFunc(maps.Values(t), func(a, b extent) int { return cmp.Compare(a.At, b.At) }) {
		if e.blocks().End > other.At {
			e.At = max(e.At, other.blocks().End)
		}
	}
	return e
}
