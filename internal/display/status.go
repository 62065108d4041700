package display

import (
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/term"
)

// A Status is a line at the foot of a terminal that says how long some work has taken. It
// first appears after a second, and gives way to all other output.
type Status struct {
	terminal io.Writer
	timer    *time.Timer

	mu                      sync.Mutex
	shown, midLine, stopped bool
}

// ShowStatus begins one. Stop must follow.
func ShowStatus(terminal io.Writer, label string) *Status {
	s, began := &Status{terminal: terminal}, time.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.timer = time.AfterFunc(time.Second, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.stopped {
			return
		}
		if s.timer.Reset(time.Second); !s.midLine {
			s.erase()
			fmt.Fprintf(terminal, "%s: %v", label, time.Since(began).Round(time.Second))
			s.shown = true
		}
	})
	return s
}

func (s *Status) erase() {
	if s.shown {
		fmt.Fprint(s.terminal, "\r\x1b[K")
	}
	s.shown = false
}

// Stop removes the line for good.
func (s *Status) Stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = true
	s.timer.Stop()
	s.erase()
}

// Above returns a writer to w that first takes the line away.
func (s *Status) Above(w io.Writer) io.Writer { return above{s, w} }

type above struct {
	*Status
	w io.Writer
}

func (a above) Write(p []byte) (int, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(p) > 0 {
		a.erase()
		a.midLine = p[len(p)-1] != '\n'
	}
	return a.w.Write(p)
}

// IsTerminal reports whether a reader or writer is a terminal.
func IsTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}
