package activity

import (
	"fmt"
	"slices"
	"sync"
	"time"
)

// A log keeps its end. An empty line is not free to keep.
const maxLog, lineCost = 1 << 20, 64

// A Line is one of a log's.
type Line struct {
	Time time.Time `json:"time"`
	Text string    `json:"text"`
}

func (l Line) cost() int { return len(l.Text) + lineCost }

// A Log is the output of a build. Its writers never wait for its readers. The zero value is
// empty, and it is safe for concurrent use.
type Log struct {
	mu      sync.Mutex
	lines   []Line
	dropped int // lines before those
	size    int
	grown   chan struct{} // closed by the next line; nil while nobody waits for one
}

// Add appends a line.
func (l *Log) Add(text string) { l.add(Line{time.Now().UTC(), text}) }

func (l *Log) add(line Line) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines, l.size = append(l.lines, line), l.size+line.cost()
	for l.size > maxLog {
		l.size -= l.lines[0].cost()
		l.lines[0], l.lines, l.dropped = Line{}, l.lines[1:], l.dropped+1
	}
	if l.grown != nil {
		close(l.grown)
		l.grown = nil
	}
}

// Read returns up to limit lines from the one numbered offset. missed counts those that come
// first, and are no longer kept.
func (l *Log) Read(offset, limit int) (missed int, lines []Line) {
	l.mu.Lock()
	defer l.mu.Unlock()
	lines = l.lines[min(max(offset-l.dropped, 0), len(l.lines)):]
	return max(l.dropped-offset, 0), slices.Clone(lines[:min(len(lines), limit)])
}

// Follow passes on each line, until end is closed and none is left, or send returns false.
func (l *Log) Follow(end <-chan struct{}, send func(text string) bool) {
	for offset, ended := 0, false; ; {
		grown := l.next()
		missed, lines := l.Read(offset, maxLog)
		if offset += missed + len(lines); missed > 0 && !send(fmt.Sprintf("(%d lines are no longer kept)", missed)) {
			return
		}
		for _, line := range lines {
			if !send(line.Text) {
				return
			}
		}
		if ended {
			return
		}
		select {
		case <-grown:
		case <-end:
			ended = true
		}
	}
}

func (l *Log) next() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.grown == nil {
		l.grown = make(chan struct{})
	}
	return l.grown
}

func (l *Log) bytes() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.size
}
