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

// A Reader follows a log, and holds its writer back until closed.
type Reader struct {
	log    *Log
	offset uint64
	ready  chan struct{}
}

// Attach returns a reader that starts at offset, or at the log's end if
// that comes first.
func (l *Log) Attach(offset uint64) *Reader {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	r := &Reader{log: l, offset: min(offset, l.next), ready: make(chan struct{}, 1)}
	l.readers = append(l.readers, r)
	l.room.Broadcast()
	return r
}

// A State is the outcome of Next.
type State int

// The states.
const (
	Got   State = iota // the piece is valid
	Empty              // wait on Ready, then ask again
	Ended              // the log is closed and read to its end
)

// Next takes the next piece without waiting.
func (r *Reader) Next() (Piece, State) {
	l := r.log
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	piece := Piece{Offset: r.offset}
	switch {
	case r.offset < l.first:
		piece.Lost = l.first - r.offset
		r.offset = l.first
	case r.offset < l.next:
		c := &l.chunks[sort.Search(len(l.chunks), func(i int) bool { return l.chunks[i].end() > r.offset })]
		piece.Stream, piece.Data = c.stream, slices.Clip(c.data[r.offset-c.offset:])
		r.offset = c.end()
		l.room.Broadcast()
	case l.closed:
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
	l := r.log
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	l.readers = slices.DeleteFunc(l.readers, func(other *Reader) bool { return other == r })
	l.trim()
	l.room.Broadcast()
}
