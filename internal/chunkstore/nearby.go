package chunkstore

import (
	"context"
	"os"
	"path/filepath"

	"github.com/kilnvm/kiln/internal/sparse"
)

// A local copy or a peer is quicker than the store, and neither is trusted. Each chunk from them is
// checked against its name in the pack's index. What they fail to give comes from the store.

// A Peer returns some ranges of a snapshot's file, one after the other, or nil if it cannot.
type Peer func(ctx context.Context, name string, ranges []sparse.Range) []byte

// putVerified writes those of a piece's chunks that data has. It may end in a short chunk.
func (f *Fetcher) putVerified(p *pack, wanted piece, data []byte, from *os.File, fromOffset int64) error {
	data = append(data[:len(data):len(data)], zeros[:roundUp(int64(len(data)))-int64(len(data))]...)
	names, first := namer{hash: p.key.NewHash()}, uint32(0)
	for i := uint32(0); i <= wanted.count; i++ {
		if i < wanted.count && int(i)*chunkSize < len(data) && names.name(data[i*chunkSize:][:chunkSize]) == p.names[wanted.chunk+i] {
			continue
		}
		if good := (piece{wanted.file, wanted.start + int64(first), wanted.chunk + first, i - first}); good.count > 0 {
			if err := f.put(good, data[first*chunkSize:], from, fromOffset+int64(first)*chunkSize); err != nil {
				return err
			}
		}
		first = i + 1
	}
	return nil
}

// A spot is where a copy has a chunk.
type spot struct {
	file  int // counted from 1, so that the zero value is nowhere
	start int64
}

func (f *Fetcher) fromCopy(c Copy, p *pack, r run) error {
	if c.Layout == nil {
		return nil
	}
	var spots [requestFrames * frameChunks]spot
	origin, found := uint32(r.first*frameChunks), false
	for frame := r.first; frame < r.end; frame++ {
		for _, has := range c.Layout.inFrame(r.pack, frame) {
			for i := range has.count {
				if at := &spots[has.chunk+i-origin]; at.file == 0 {
					*at, found = spot{has.file + 1, has.start + int64(i)}, true
				}
			}
		}
	}
	if !found {
		return nil
	}
	files := map[int]*os.File{}
	for _, wanted := range joined(f.lacking(r)) {
		for wanted.count > 0 {
			at, part := spots[wanted.chunk-origin], wanted
			for part.count = 1; part.count < wanted.count && spots[wanted.chunk+part.count-origin] == (spot{at.file, at.start + int64(part.count)}); {
				part.count++
			}
			wanted.start, wanted.chunk, wanted.count = wanted.start+int64(part.count), wanted.chunk+part.count, wanted.count-part.count
			if at.file == 0 {
				continue
			}
			if _, opened := files[at.file]; !opened {
				files[at.file], _ = os.Open(filepath.Join(c.Dir, c.Layout.files[at.file-1].Name)) // it may have been evicted
				defer files[at.file].Close()
			}
			data := make([]byte, part.count*chunkSize)
			n, _ := files[at.file].ReadAt(data, at.start*chunkSize)
			if err := f.putVerified(p, part, data[:n], files[at.file], at.start*chunkSize); err != nil {
				return err
			}
		}
	}
	return nil
}

// joined undoes the cuts between frames.
func joined(pieces []piece) (long []piece) {
	for _, p := range pieces {
		if n := len(long) - 1; n >= 0 && p == (piece{long[n].file, long[n].start + int64(long[n].count), long[n].chunk + long[n].count, p.count}) {
			long[n].count += p.count
		} else {
			long = append(long, p)
		}
	}
	return long
}

// MaxPeerRead bounds the bytes that a Peer is asked for at once.
const MaxPeerRead = 2 * requestFrames * frameChunks * chunkSize

func (f *Fetcher) fromPeer(ctx context.Context, p *pack, r run) error {
	if f.Peer == nil {
		return nil
	}
	for index, file := range f.layout.files {
		var pieces []piece
		var ranges []sparse.Range
		for _, wanted := range joined(f.lacking(r)) {
			if wanted.file == index {
				pieces, ranges = append(pieces, wanted), append(ranges, wanted.bytes(file.Size))
			}
		}
		// Chunks that a file has many times over are cheaper from the store.
		if total := sparse.Total(ranges); total == 0 || total > MaxPeerRead {
			continue
		}
		data := f.Peer(ctx, file.Name, ranges)
		if int64(len(data)) != sparse.Total(ranges) {
			continue
		}
		for i, wanted := range pieces {
			if err := f.putVerified(p, wanted, data[:ranges[i].Len()], nil, 0); err != nil {
				return err
			}
			data = data[ranges[i].Len():]
		}
	}
	return nil
}
