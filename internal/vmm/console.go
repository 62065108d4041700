package vmm

import (
	"bytes"
	"context"
	"io"
	"strings"
	"sync"
	"time"
	"unicode"
)

// A guest decides how much it prints, so the node keeps a fixed amount and reads
// at a bounded rate, a little over a megabyte a second.
const (
	consoleSize  = 64 << 10
	consoleRead  = 16 << 10
	consolePause = 10 * time.Millisecond
)

// Console keeps the end of a VM's output. The zero value is empty and ready.
type Console struct {
	mu      sync.Mutex
	readers []chan struct{} // each is closed at its end
	data    []byte
	grown   chan struct{} // if anyone waits, closed when data changes
}

// Follow copies r into the console, in the background, until it ends.
func (c *Console) Follow(r io.Reader) {
	ended := make(chan struct{})
	c.mu.Lock()
	defer c.mu.Unlock()
	c.readers = append(c.readers, ended)
	go func() {
		defer close(ended)
		buffer := make([]byte, 256) // most guests print nothing
		for {
			n, err := r.Read(buffer)
			c.append(buffer[:n])
			if err != nil {
				return
			}
			if n == len(buffer) && n < consoleRead {
				buffer = make([]byte, consoleRead)
			}
			time.Sleep(consolePause)
		}
	}()
}

func (c *Console) append(p []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.grown != nil {
		close(c.grown)
		c.grown = nil
	}
	c.data = append(c.data, p...)
	if excess := len(c.data) - consoleSize; excess > 0 {
		c.data = append(c.data[:0], c.data[excess:]...)
	}
}

// Await waits until the console holds text.
func (c *Console) Await(ctx context.Context, text string) error {
	for {
		c.mu.Lock()
		if c.grown == nil {
			c.grown = make(chan struct{})
		}
		found, grown := bytes.Contains(c.data, []byte(text)), c.grown
		c.mu.Unlock()
		if found {
			return nil
		}
		select {
		case <-grown:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// drain waits for the readers to reach their ends.
func (c *Console) drain(limit time.Duration) {
	c.mu.Lock()
	readers, late := c.readers, time.After(limit)
	c.readers = nil
	c.mu.Unlock()
	for _, ended := range readers {
		select {
		case <-ended:
		case <-late:
			return
		}
	}
}

// String returns the console as text that is safe to show in a terminal.
func (c *Console) String() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return Printable(string(c.data))
}

// Tail returns up to the given number of last lines of String, within 4 KiB.
func (c *Console) Tail(lines int) string {
	all := strings.Split(strings.TrimSpace(c.String()), "\n")
	tail := strings.Join(all[max(len(all)-lines, 0):], "\n")
	return strings.ToValidUTF8(tail[max(len(tail)-4096, 0):], "")
}

// Printable keeps the line breaks and tabs of a guest's text, and replaces all
// else that a terminal would act on.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		switch {
		case r == '\r':
			return -1
		case r == '\n' || r == '\t' || unicode.IsGraphic(r):
			return r
		default:
			return unicode.ReplacementChar
		}
	}, text)
}
