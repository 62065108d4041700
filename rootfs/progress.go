package rootfs

import (
	"fmt"
	"sync"
	"time"

	"github.com/docker/go-units"
)

// progress turns the events of several goroutines into a few lines.
type progress struct {
	print func(string) // may be nil

	mu   sync.Mutex // guards last, the meters' counts and calls of print
	last time.Time
}

func (p *progress) note(line string) {
	if p.print == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.last = time.Now()
	p.print(line)
}

// meter announces a step and returns the function that counts its bytes. A
// total of zero is unknown.
func (p *progress) meter(label string, total int64) func(bytes int) {
	if p.print == nil {
		return func(int) {}
	}
	var of string
	if total > 0 {
		size := units.BytesSize(float64(total))
		of = " of " + size
		p.note(label + ": " + size)
	} else {
		p.note(label)
	}
	var done int64
	return func(bytes int) {
		p.mu.Lock()
		defer p.mu.Unlock()
		done += int64(bytes)
		if time.Since(p.last) >= time.Second {
			p.last = time.Now()
			p.print(fmt.Sprintf("%s: %s%s", label, units.BytesSize(float64(done)), of))
		}
	}
}
