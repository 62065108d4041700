// Package linelog keeps a log as numbered files of JSON lines, of which the oldest is
// deleted when all together outgrow their bound.
package linelog

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
)

// fileName carries the version of the format.
const fileName = "v1-%012d.jsonl"

// parts is how many files a full log has.
const parts = 16

// A Log is safe for concurrent use. Each line goes straight to the kernel, so it
// survives the node's death, though not the host's.
type Log[T any] struct {
	dir   string
	bound int64

	mu     sync.Mutex
	files  []file   // oldest first
	last   *os.File // nil if the next line starts a file
	closed bool
}

type file struct {
	number int
	size   int64
}

// Open takes up the log in a folder.
func Open[T any](dir string, bound int64) (*Log[T], error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	l := &Log[T]{dir: dir, bound: bound}
	for _, entry := range entries {
		var number int
		if _, err := fmt.Sscanf(entry.Name(), fileName, &number); err != nil {
			continue
		}
		if info, err := entry.Info(); err == nil {
			l.files = append(l.files, file{number, info.Size()})
		}
	}
	return l, err
}

func (l *Log[T]) path(f file) string { return filepath.Join(l.dir, fmt.Sprintf(fileName, f.number)) }

// Append adds a line.
func (l *Log[T]) Append(value T) error {
	line, err := json.Marshal(value)
	l.mu.Lock()
	defer l.mu.Unlock()
	if err != nil || l.closed {
		return err
	}
	if l.last == nil {
		if err := l.startFile(); err != nil {
			return err
		}
	}
	n, err := l.last.Write(append(line, '\n'))
	current := &l.files[len(l.files)-1]
	current.size += int64(n)
	// No line may follow a torn one, which is also why each start begins a file.
	if err != nil && n > 0 || current.size >= l.bound/parts {
		err = errors.Join(err, l.last.Close())
		l.last = nil
	}
	return err
}

// startFile first makes room for the new file to fill.
func (l *Log[T]) startFile() (err error) {
	var next file
	total := l.bound / parts
	for _, f := range l.files {
		total, next.number = total+f.size, f.number+1
	}
	for total > l.bound && len(l.files) > 0 {
		if err := os.Remove(l.path(l.files[0])); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		total, l.files = total-l.files[0].size, l.files[1:]
	}
	if l.last, err = os.OpenFile(l.path(next), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600); err == nil {
		l.files = append(l.files, next)
	}
	return err
}

// Close ends the log. Later lines are dropped.
func (l *Log[T]) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed = true; l.last != nil {
		_ = l.last.Close()
	}
}

// Each yields the lines, oldest first, until yield returns false.
func (l *Log[T]) Each(ctx context.Context, yield func(T) bool) error {
	l.mu.Lock()
	files := slices.Clone(l.files)
	l.mu.Unlock()
	for _, f := range files {
		if more, err := l.readFile(ctx, f, yield); err != nil || !more {
			return err
		}
	}
	return nil
}

func (l *Log[T]) readFile(ctx context.Context, f file, yield func(T) bool) (more bool, err error) {
	content, err := os.Open(l.path(f))
	if errors.Is(err, fs.ErrNotExist) {
		return true, nil // it has aged out meanwhile
	}
	if err != nil {
		return false, err
	}
	defer content.Close()
	lines := bufio.NewScanner(content)
	lines.Buffer(nil, int(f.size)+bufio.MaxScanTokenSize) // a power cut can leave a long run of zeros
	for lines.Scan() && ctx.Err() == nil {
		var value T
		if json.Unmarshal(lines.Bytes(), &value) == nil && !yield(value) {
			return false, nil
		}
	}
	return true, errors.Join(lines.Err(), ctx.Err())
}
