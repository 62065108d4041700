package outputlog

import (
	"slices"
	"sort"
)

// A Piece is a run of one stream's output, or a gap.
type Piece struct {
	Offset uint64
	Stream Stream
	Data   []byte // must not be changed
	// Lost, if not zero, is how many bytes from Offset on were dropped before
	// this reader got to them. Such a piece has no data.
	Lost uint64
}

// A Reader follows a journal, and holds its writer back until closed.
type Reader struct {
	journal *Journal
	offset  uint64
	ready   chan struct{}
}

// Attach returns a reader that starts at offset, or at the journal's end if
// that comes first.
func (j *Journal) Attach(offset uint64) *Reader {
	j.pool.mu.Lock()
	defer j.pool.mu.Unlock()
	r := &Reader{journal: j, offset: min(offset, j.next), ready: make(chan struct{}, 1)}
	j.readers = append(j.readers, r)
	j.room.Broadcast()
	return r
}

// A State is the outcome of Next.
type State int

// The states.
const (
	Got   State = iota // the piece is valid
	Empty              // wait on Ready, then ask again
	Ended              // the journal is closed and read to its end
)

// Next takes the next piece without waiting.
func (r *Reader) Next() (Piece, State) {
	j := r.journal
	j.pool.mu.Lock()
	defer j.pool.mu.Unlock()
	piece := Piece{Offset: r.offset}
	switch {
	case r.offset < j.first:
		piece.Lost = j.first - r.offset
		r.offset = j.first
	case r.offset < j.next:
		c := &j.chunks[sort.Search(len(j.chunks), func(i int) bool { return j.chunks[i].end() > r.offset })]
		piece.Stream, piece.Data = c.stream, slices.Clip(c.data[r.offset-c.offset:])
		r.offset = c.end()
		j.room.Broadcast()
	case j.closed:
		return piece, Ended
	default:
		return piece, Empty
	}
	return piece, Got
}

// Ready receives when Next may have something new to say.
func (r *Reader) Ready() <-chan struct{} { return r.ready }

// Close detaches the reader.
func (r *Reader) Close() {
	j := r.journal
	j.pool.mu.Lock()
	defer j.pool.mu.Unlock()
	j.readers = slices.DeleteFunc(j.readers, func(other *Reader) bool { return other == r })
	j.trim()
	j.room.Broadcast()
}
