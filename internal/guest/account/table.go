package account

import (
	"io"
	"math"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// maxTableSize is how much of a passwd or group file is read.
const maxTableSize = 4 << 20

// An entry is a line of either file: both start with name:password:id.
type entry struct {
	name string
	id   uint32
	line string
}

func (e entry) field(index int) string {
	for field := range strings.SplitSeq(e.line, ":") {
		if index == 0 {
			return strings.TrimSpace(field)
		}
		index--
	}
	return ""
}

func (e entry) members() []string {
	return strings.FieldsFunc(e.field(3), func(r rune) bool { return r == ',' || r == ' ' })
}

// A table is a passwd or group file, parsed again only when it has changed.
type table struct {
	path string

	mu      sync.Mutex
	version version
	entries []entry
}

type version struct {
	inode   uint64
	size    int64
	changed unix.Timespec
}

// load treats a file that is missing, unreadable or not regular as empty.
func (t *table) load() []entry {
	var st unix.Stat_t
	if unix.Stat(t.path, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	current := version{st.Ino, st.Size, st.Ctim}
	if current == t.version {
		return t.entries
	}
	f, err := os.OpenFile(t.path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, min(st.Size, maxTableSize)))
	if err != nil {
		return nil
	}
	t.version, t.entries = current, parse(string(text))
	return t.entries
}

func parse(text string) []entry {
	var entries []entry
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		e := entry{line: line}
		id, ok := parseID(e.field(2))
		if name := e.field(0); ok && name != "" && name[0] != '#' {
			entries = append(entries, entry{name, id, line})
		}
	}
	return entries
}

// parseID refuses 2³²-1, which tells the kernel to leave an id unchanged.
func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 32)
	return uint32(id), err == nil && id != math.MaxUint32
}

// find returns the first entry with this number or, failing to be one, name.
func (t *table) find(key string) (entry, bool) {
	id, numeric := parseID(key)
	for _, e := range t.load() {
		if numeric && e.id == id || !numeric && e.name == key {
			return e, true
		}
	}
	return entry{}, false
}

func (t *table) name(id uint32) string {
	number := strconv.FormatUint(uint64(id), 10)
	if e, ok := t.find(number); ok {
		return e.name
	}
	if id == 0 {
		return "root"
	}
	return number
}
