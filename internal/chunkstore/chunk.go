package chunkstore

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"hash"
	"os"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/sparse"
)

// A chunk is one page of a guest's memory or one block of its disk, since those
// are the units in which it changes them. A file's last is padded with zeros.
const chunkSize = 4096

const nameSize = 16

// A chunkName is the start of the keyed hash of a chunk.
type chunkName [nameSize]byte

var zeros [chunkSize]byte

// A namer computes chunk names without allocating.
type namer struct {
	hash hash.Hash
	sum  []byte
}

func (n *namer) name(chunk []byte) chunkName {
	n.hash.Reset()
	n.hash.Write(chunk)
	n.sum = n.hash.Sum(n.sum[:0])
	return chunkName(n.sum)
}

// A digester computes a file's digest, from its size and the names of its chunks in order.
type digester struct {
	hash    hash.Hash
	pending []byte
}

func newDigester(key *keyring.Key, size int64) *digester {
	return &digester{key.NewHash(), binary.BigEndian.AppendUint64(nil, uint64(size))}
}

func (d *digester) add(position int64, name chunkName) {
	d.pending = append(binary.BigEndian.AppendUint64(d.pending, uint64(position*chunkSize)), name[:]...)
	if len(d.pending) >= chunkSize {
		d.hash.Write(d.pending)
		d.pending = d.pending[:0]
	}
}

func (d *digester) sum() []byte {
	d.hash.Write(d.pending)
	return d.hash.Sum(nil)
}

// A visitor is given a chunk that is valid only during the call.
type visitor = func(position int64, name chunkName, chunk []byte) error

// scan calls visit, in order, for each chunk of a file that is not all zeros, and
// returns the file's digest.
func scan(ctx context.Context, path string, size int64, key *keyring.Key, visit visitor) ([]byte, error) {
	digest := newDigester(key, size)
	_, err := scanRanges(ctx, path, size, []sparse.Range{{End: roundUp(size)}}, key, func(position int64, name chunkName, chunk []byte) error {
		digest.add(position, name)
		return visit(position, name, chunk)
	})
	if err != nil {
		return nil, err
	}
	return digest.sum(), nil
}

// scanRanges visits the chunks in some ranges of a file, which are in order and of whole chunks.
// It does not read holes, and returns how many bytes it did read.
func scanRanges(ctx context.Context, path string, size int64, ranges []sparse.Range, key *keyring.Key, visit visitor) (read int64, err error) {
	f, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	names, buffer := namer{hash: key.NewHash()}, make([]byte, min(1<<20, roundUp(size)))
	var data sparse.Range // the last that was found to be no hole
	for _, r := range ranges {
		for offset := r.Start; offset < r.End; {
			if err := ctx.Err(); err != nil {
				return read, err
			}
			if offset >= data.End {
				start, end, err := sparse.NextData(f, offset)
				if err != nil || start == end {
					return read, err
				}
				data = sparse.Range{Start: start / chunkSize * chunkSize, End: roundUp(end)}
			}
			if offset < data.Start {
				offset = data.Start
				continue
			}
			batch := buffer[:min(int64(len(buffer)), data.End-offset, r.End-offset)]
			n, err := f.ReadAt(batch[:min(int64(len(batch)), size-offset)], offset)
			if read += int64(n); err != nil {
				return read, fmt.Errorf("read %s: %w", path, err)
			}
			clear(batch[n:])
			for ; len(batch) > 0; batch, offset = batch[chunkSize:], offset+chunkSize {
				if chunk := batch[:chunkSize]; !bytes.Equal(chunk, zeros[:]) {
					if err := visit(offset/chunkSize, names.name(chunk), chunk); err != nil {
						return read, err
					}
				}
			}
		}
	}
	return read, nil
}

func roundUp(n int64) int64 { return (n + chunkSize - 1) / chunkSize * chunkSize }
