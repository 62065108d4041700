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

// scan calls visit, in order, for each chunk of a file that is not all zeros, and
// returns the file's digest. It does not read holes. The chunk is valid only
// during the call.
func scan(ctx context.Context, path string, size int64, key *keyring.Key, visit func(position int64, name chunkName, chunk []byte) error) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	names, digest := namer{hash: key.NewHash()}, key.NewHash()
	entry := binary.BigEndian.AppendUint64(make([]byte, 0, 8+nameSize), uint64(size))
	digest.Write(entry)
	buffer := make([]byte, min(1<<20, roundUp(size)))
	for offset, end := int64(0), int64(0); offset < size; {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		if offset >= end {
			if offset, end, err = sparse.NextData(f, offset); err != nil {
				return nil, err
			} else if offset == end {
				break
			}
			offset, end = offset/chunkSize*chunkSize, roundUp(min(end, size))
			continue
		}
		batch := buffer[:min(int64(len(buffer)), end-offset)]
		n, err := f.ReadAt(batch[:min(int64(len(batch)), size-offset)], offset)
		if err != nil {
			return nil, fmt.Errorf("read %s: %w", path, err)
		}
		clear(batch[n:])
		for ; len(batch) > 0; batch, offset = batch[chunkSize:], offset+chunkSize {
			chunk := batch[:chunkSize]
			if bytes.Equal(chunk, zeros[:]) {
				continue
			}
			name := names.name(chunk)
			digest.Write(append(binary.BigEndian.AppendUint64(entry[:0], uint64(offset)), name[:]...))
			if err := visit(offset/chunkSize, name, chunk); err != nil {
				return nil, err
			}
		}
	}
	return digest.Sum(nil), nil
}

func roundUp(n int64) int64 { return (n + chunkSize - 1) / chunkSize * chunkSize }
