package snapshots

import (
	"maps"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/kilnvm/kiln/internal/blocksum"
	"github.com/kilnvm/kiln/internal/lazy"
	"github.com/kilnvm/kiln/internal/snapshot"
)

// A doubt is why a file cannot be used as it is.
type doubt int

const (
	trusted doubt = iota
	// unfetched means that some of it has never been here.
	unfetched
	// cold means that it would be read from the disk, and has not been lately.
	cold
	// changed means that it has been written to, or is known to be damaged.
	changed
)

const (
	// trustChecked is how long a check holds. Without it, a file that does not fit in the page
	// cache would be read through at each start.
	trustChecked = time.Hour
	// trustCached spares each start a look at the page cache.
	trustCached = time.Minute
)

// A PageCache reports that a file's data is in memory.
type PageCache func(file string) bool

// trust knows which files need no check. It is safe for concurrent use.
type trust struct {
	cached PageCache

	mu    sync.Mutex
	until map[uint64]time.Time // by inode
}

// judge trusts a file that has no sums, which is new or an earlier release's.
func (t *trust) judge(file string) doubt {
	state, info := blocksum.Stat(file)
	switch state {
	case blocksum.None:
		return trusted
	case blocksum.Unsealed:
		return changed
	}
	if t.holds(lazy.Inode(info)) {
		return trusted
	}
	if !t.cached(file) {
		return cold
	}
	t.set(file, trustCached)
	return trusted
}

func inodeOf(file string) uint64 {
	info, err := os.Stat(file)
	if err != nil {
		return 0
	}
	return lazy.Inode(info)
}

func (t *trust) holds(inode uint64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return time.Now().Before(t.until[inode])
}

func (t *trust) set(file string, d time.Duration) {
	inode := inodeOf(file)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.until[inode] = time.Now().Add(d)
}

// checked notes that a file has just been written or read through.
func (t *trust) checked(file string) { t.set(file, trustChecked) }

func (t *trust) prune() {
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.until, func(_ uint64, until time.Time) bool { return time.Now().After(until) })
}

// Chill makes a snapshot's own files as a week of other work would leave them: out of the page
// cache, and not lately checked.
func (c *Cache) Chill(s *snapshot.Snapshot) error {
	for _, name := range s.OwnFiles() {
		c.trust.set(filepath.Join(s.Dir, name), 0)
	}
	return s.DropCache()
}
