// Package outputlog keeps the recent output of processes in bounded memory, so
// that readers can come, go and resume.
//
// A log never drops bytes that none of its attached readers has taken: the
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
	// maxChunks bounds a log whose streams alternate in tiny writes.
	maxChunks = 1 << 15
	// window is how far a writer may always run ahead of its reader, even when
	// other logs' stuck readers hold the whole pool.
	window = chunkSize
)

// A Stream tells a process's outputs apart.
type Stream uint8

// The streams. A terminal has only Stdout.
const (
	Stdout Stream = iota + 1
	Stderr
)

// A Pool is the memory that logs share.
type Pool struct {
	each, total int

	mu   sync.Mutex // guards the pool, its logs and their readers
	used int
	logs []*Log // oldest first
}

// NewPool returns a pool of total bytes, in which a log holds up to each.
func NewPool(each, total int) *Pool { return &Pool{each: each, total: total} }

// New returns an empty log, which takes memory only as it is written.
func (p *Pool) New() *Log {
	l := &Log{pool: p}
	l.room.L = &p.mu
	p.mu.Lock()
	defer p.mu.Unlock()
	p.logs = append(p.logs, l)
	return l
}

// reclaim drops output until n more bytes fit, and reports whether they do.
// The oldest closed logs pay first, then the longest open one.
func (p *Pool) reclaim(n int) bool {
	for p.used+n > p.total {
		var victim *Log
		for _, l := range p.logs {
			if !l.canDrop() {
				continue
			}
			if l.closed {
				victim = l
				break
			}
			if victim == nil || l.size() > victim.size() {
				victim = l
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

// A Log is one process's output. Offsets count both streams together.
type Log struct {
	pool *Pool
	room sync.Cond // writers wait here for a reader to advance or leave

	chunks      []chunk
	first, next uint64
	readers     []*Reader
	hurried     bool
	closed      bool
	released    bool
}

func (l *Log) size() int { return int(l.next - l.first) }

// taken is the offset below which bytes may be dropped.
func (l *Log) taken() uint64 {
	if len(l.readers) == 0 {
		return l.next
	}
	fastest := l.first
	for _, r := range l.readers {
		fastest = max(fastest, r.offset)
	}
	return fastest
}

func (l *Log) canDrop() bool { return len(l.chunks) > 0 && l.chunks[0].end() <= l.taken() }

func (l *Log) drop() {
	l.first = l.chunks[0].end()
	l.pool.used -= l.chunks[0].cost
	l.chunks[0] = chunk{}
	if l.chunks = l.chunks[1:]; len(l.chunks) == 0 {
		l.chunks = nil
	}
}

// Write appends a copy of data, waiting while that would cost the fastest
// reader some output. It must not follow Close.
func (l *Log) Write(stream Stream, data []byte) {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	for len(data) > 0 {
		n := min(len(data), chunkSize)
		for !l.hasRoom(n) {
			l.room.Wait()
		}
		data = data[l.add(stream, data[:n]):]
		l.trim()
		l.notify()
	}
}

func (l *Log) hasRoom(n int) bool {
	unread := int(l.next - l.taken())
	switch {
	case l.hurried || unread == 0:
		return true
	case unread+n > l.pool.each, len(l.chunks) >= maxChunks && !l.canDrop():
		return false
	}
	return l.pool.reclaim(n) || unread+chunkOverhead*len(l.chunks) < window
}

// add stores as much of data as fits in one chunk, and returns how much.
func (l *Log) add(stream Stream, data []byte) int {
	last := len(l.chunks) - 1
	if last < 0 || l.chunks[last].stream != stream || len(l.chunks[last].data) == chunkSize {
		l.chunks = append(l.chunks, chunk{stream: stream, offset: l.next})
		last++
	}
	c := &l.chunks[last]
	data = data[:min(len(data), chunkSize-len(c.data))]
	if need := len(c.data) + len(data); need > cap(c.data) {
		c.data = append(make([]byte, 0, min(max(need, 2*cap(c.data)), chunkSize)), c.data...)
		l.pool.used += cap(c.data) + chunkOverhead - c.cost
		c.cost = cap(c.data) + chunkOverhead
	}
	c.data = append(c.data, data...)
	l.next += uint64(len(data))
	return len(data)
}

// trim drops what the limits ask for and the readers allow. It keeps a chunk
// that straddles the log's own limit.
func (l *Log) trim() {
	for l.canDrop() && (l.released || len(l.chunks) > maxChunks || l.size()-len(l.chunks[0].data) >= l.pool.each) {
		l.drop()
	}
	l.pool.reclaim(0)
}

func (l *Log) notify() {
	for _, r := range l.readers {
		select {
		case r.ready <- struct{}{}:
		default:
		}
	}
}

// LiftLimits lets writes exceed the limits rather than wait. It is for the last
// pipeful of a process that has ended, whose exit no reader may hold up.
func (l *Log) LiftLimits() {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	l.hurried = true
	l.room.Broadcast()
}

// Close marks the end of the output.
func (l *Log) Close() {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	l.closed = true
	l.notify()
}

// Release returns a closed log's memory to the pool, as soon as its
// readers have done with it.
func (l *Log) Release() {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	l.released = true
	l.trim()
	l.pool.logs = slices.DeleteFunc(l.pool.logs, func(other *Log) bool { return other == l })
}

// Bounds returns the offsets [first, next) that the log holds.
func (l *Log) Bounds() (first, next uint64) {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	return l.first, l.next
}
