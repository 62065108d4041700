// Package linelog keeps a log as numbered files of JSON lines. Each file is one tenant's,
// whose name is its first line. When all together outgrow their bound, the tenant with the
// most loses its oldest file.
//
// A file that starts with no name, as those of release 1 do, may have lines of any tenant.
package linelog

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/kilnvm/kiln/internal/fair"
)

// fileName carries the version of the format.
const fileName = "v1-%012d.jsonl"

// A full log has about parts files. Each costs a little beside its lines, so that small
// ones come to no more than maxFiles.
const parts, maxFiles = 256, 1 << 16

// A Log is safe for concurrent use. Each line goes straight to the kernel, so it
// survives the node's death, though not the host's.
type Log[T any] struct {
	dir    string
	bound  int64
	timeOf func(T) time.Time

	mu      sync.Mutex
	files   *fair.Ring[*file]
	current map[string]*fair.Item[*file] // where each tenant's next line goes, unless it starts a file
	next    int                          // the number of the next file
	closed  bool
}

type file struct {
	path, tenant string
	size         int64
}

// Open takes up the log in a folder. timeOf orders the lines of different tenants.
func Open[T any](dir string, bound int64, timeOf func(T) time.Time) (*Log[T], error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	l := &Log[T]{dir: dir, bound: bound, timeOf: timeOf, files: fair.NewRing[*file](bound), current: map[string]*fair.Item[*file]{}}
	for _, entry := range entries {
		var number int
		if _, err := fmt.Sscanf(entry.Name(), fileName, &number); err != nil {
			continue
		}
		if info, err := entry.Info(); err == nil {
			f := &file{path: filepath.Join(dir, entry.Name()), size: info.Size()}
			f.tenant, l.next = tenantOf(f.path), number+1
			_, _ = l.add(f) // a file that cannot be deleted is tried again at the next start
		}
	}
	return l, err
}

func tenantOf(path string) (tenant string) {
	if content, err := os.Open(path); err == nil {
		defer content.Close()
		_ = json.NewDecoder(io.LimitReader(content, 512)).Decode(&tenant)
	}
	return tenant
}

// Append adds a line of a tenant's, or with "" of nobody's.
func (l *Log[T]) Append(tenant string, value T) error {
	line, err := json.Marshal(value)
	l.mu.Lock()
	defer l.mu.Unlock()
	if err != nil || l.closed {
		return err
	}
	item := l.current[tenant]
	if item == nil {
		f := &file{path: filepath.Join(l.dir, fmt.Sprintf(fileName, l.next)), tenant: tenant}
		l.next++
		if item, err = l.add(f); err != nil {
			return err
		}
		l.current[tenant] = item
	}
	f := item.Value
	if f.size == 0 {
		line = fmt.Appendf(nil, "%q\n%s", tenant, line)
	}
	n, err := appendTo(f.path, append(line, '\n'))
	f.size += int64(n)
	// No line may follow a torn one, which is also why each start begins new files.
	if err != nil && n > 0 || f.size >= l.bound/parts {
		delete(l.current, tenant)
	}
	return errors.Join(err, l.remove(l.files.Grow(item, int64(n))))
}

// appendTo keeps no file open, since there is one for each tenant.
func appendTo(path string, line []byte) (int, error) {
	out, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return 0, err
	}
	n, err := out.Write(line)
	return n, errors.Join(err, out.Close())
}

func (l *Log[T]) add(f *file) (*fair.Item[*file], error) {
	item, dropped := l.files.Add(f.tenant, f, f.size+l.bound/maxFiles)
	return item, l.remove(dropped)
}

func (l *Log[T]) remove(files []*file) (failure error) {
	for _, f := range files {
		if item := l.current[f.tenant]; item != nil && item.Value == f {
			delete(l.current, f.tenant)
		}
		if err := os.Remove(f.path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			failure = err
		}
	}
	return failure
}

// Close ends the log. Later lines are dropped.
func (l *Log[T]) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
}
