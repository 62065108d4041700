// Package outputlog keeps the recent output of processes in bounded memory, so
// that readers can come, go and resume.
//
// A journal never drops bytes that none of its attached readers has taken: the
// writer waits instead. It waits only for the fastest reader, so one that is
// stuck cannot silence another. With no reader, the oldest bytes go.
package outputlog

import (
	"slices"
	"sync"
)

const (
	// chunkSize is the most that one Piece holds.
	chunkSize = 32 << 10
	// chunkOverhead is charged to the pool for each chunk's bookkeeping.
	chunkOverhead = 64
	// maxChunks bounds a journal whose streams alternate in tiny writes.
	maxChunks = 1 << 15
	// window is how far a writer may always run ahead of its reader, even when
	// other journals' stuck readers hold the whole pool.
	window = chunkSize
)

// A Stream tells a process's outputs apart.
type Stream uint8

// The streams. A terminal has only Stdout.
const (
	Stdout Stream = iota + 1
	Stderr
)

// A Pool is the memory that journals share.
type Pool struct {
	each, total int

	mu       sync.Mutex // guards the pool, its journals and their readers
	used     int
	journals []*Journal // oldest first
}

// NewPool returns a pool of total bytes, in which a journal holds up to each.
func NewPool(each, total int) *Pool { return &Pool{each: each, total: total} }

// New returns an empty journal, which takes memory only as it is written.
func (p *Pool) New() *Journal {
	j := &Journal{pool: p}
	j.room.L = &p.mu
	p.mu.Lock()
	defer p.mu.Unlock()
	p.journals = append(p.journals, j)
	return j
}

// reclaim drops output until n more bytes fit, and reports whether they do.
// The oldest closed journals pay first, then the longest open one.
func (p *Pool) reclaim(n int) bool {
	for p.used+n > p.total {
		var victim *Journal
		for _, j := range p.journals {
			if !j.canDrop() {
				continue
			}
			if j.closed {
				victim = j
				break
			}
			if victim == nil || j.size() > victim.size() {
				victim = j
			}
		}
		if victim == nil {
			return false
		}
		victim.drop()
	}
	return true
}

// A chunk is a run of one stream. Its bytes are never rewritten, so readers
// use them without a lock or a copy.
type chunk struct {
	stream Stream
	offset uint64
	data   []byte
	cost   int
}

func (c *chunk) end() uint64 { return c.offset + uint64(len(c.data)) }

// A Journal is one process's output. Offsets count both streams together.
type Journal struct {
	pool *Pool
	room sync.Cond // writers wait here for a reader to advance or leave

	chunks      []chunk
	first, next uint64
	readers     []*Reader
	hurried     bool
	closed      bool
	released    bool
}

func (j *Journal) size() int { return int(j.next - j.first) }

// taken is the offset below which bytes may be dropped.
func (j *Journal) taken() uint64 {
	if len(j.readers) == 0 {
		return j.next
	}
	fastest := j.first
	for _, r := range j.readers {
		fastest = max(fastest, r.offset)
	}
	return fastest
}

func (j *Journal) canDrop() bool { return len(j.chunks) > 0 && j.chunks[0].end() <= j.taken() }

func (j *Journal) drop() {
	j.first = j.chunks[0].end()
	j.pool.used -= j.chunks[0].cost
	j.chunks[0] = chunk{}
	if j.chunks = j.chunks[1:]; len(j.chunks) == 0 {
		j.chunks = nil
	}
}

// Write appends a copy of data, waiting while that would cost the fastest
// reader some output. It must not follow Close.
func (j *Journal) Write(stream Stream, data []byte) {
	j.pool.mu.Lock()
	defer j.pool.mu.Unlock()
	for len(data) > 0 {
		n := min(len(data), chunkSize)
		for !j.hasRoom(n) {
			j.room.Wait()
		}
		data = data[j.add(stream, data[:n]):]
		j.trim()
		j.notify()
	}
}

func (j *Journal) hasRoom(n int) bool {
	unread := int(j.next - j.taken())
	switch {
	case j.hurried || unread == 0:
		return true
	case unread+n > j.pool.each, len(j.chunks) >= maxChunks && !j.canDrop():
		return false
	}
	return j.pool.reclaim(n) || unread+chunkOverhead*len(j.chunks) < window
}

// add stores as much of data as fits in one chunk, and returns how much.
func (j *Journal) add(stream Stream, data []byte) int {
	last := len(j.chunks) - 1
	if last < 0 || j.chunks[last].stream != stream || len(j.chunks[last].data) == chunkSize {
		j.chunks = append(j.chunks, chunk{stream: stream, offset: j.next})
		last++
	}
	c := &j.chunks[last]
	data = data[:min(len(data), chunkSize-len(c.data))]
	if need := len(c.data) + len(data); need > cap(c.data) {
		c.data = append(make([]byte, 0, min(max(need, 2*cap(c.data)), chunkSize)), c.data...)
		j.pool.used += cap(c.data) + chunkOverhead - c.cost
		c.cost = cap(c.data) + chunkOverhead
	}
	c.data = append(c.data, data...)
	j.next += uint64(len(data))
	return len(data)
}

// trim drops what the limits ask for and the readers allow. It keeps a chunk
// that straddles the journal's own limit.
func (j *Journal) trim() {
	for j.canDrop() && (j.released || len(j.chunks) > maxChunks || j.size()-len(j.chunks[0].data) >= j.pool.each) {
		j.drop()
	}
	j.pool.reclaim(0)
}

func (j *Journal) notify() {
	for _, r := range j.readers {
		select {
		case r.ready <- struct{}{}:
		default:
		}
	}
}

// Hurry lets writes exceed the limits rather than wait. It is for the last
// pipeful of a process that has ended, whose exit no reader may hold up.
func (j *Journal) Hurry() {
	j.pool.mu.Lock()
	defer j.pool.mu.Unlock()
	j.hurried = true
	j.room.Broadcast()
}

// Close marks the end of the output.
func (j *Journal) Close() {
	j.pool.mu.Lock()
	defer j.pool.mu.Unlock()
	j.closed = true
	j.notify()
}

// Release returns a closed journal's memory to the pool, as soon as its
// readers have done with it.
func (j *Journal) Release() {
	j.pool.mu.Lock()
	defer j.pool.mu.Unlock()
	j.released = true
	j.trim()
	j.pool.journals = slices.DeleteFunc(j.pool.journals, func(other *Journal) bool { return other == j })
}

// Bounds returns the offsets [first, next) that the journal holds.
func (j *Journal) Bounds() (first, next uint64) {
	j.pool.mu.Lock()
	defer j.pool.mu.Unlock()
	return j.first, j.next
}
