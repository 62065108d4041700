package snapshots

import (
	"os"
	"slices"
	"syscall"
)

// Size is the room that a snapshot's files take, not counting holes or the files
// named in except. What they share with other snapshots is counted in full.
func (l *Cache) Size(id string, except ...string) (bytes int64) {
	entries, _ := os.ReadDir(l.Dir(id))
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && !slices.Contains(except, entry.Name()) {
			bytes += min(info.Sys().(*syscall.Stat_t).Blocks*512, info.Size())
		}
	}
	return bytes
}
