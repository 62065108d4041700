package activity

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/fair"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// format is the version of a build's file, and of the order in it.
const format = 1

// A header is the first line of a build's file, and is flushed. Each later line is one more
// Line of the log, which a power cut may lose.
type header struct {
	Format int `json:"format"`
	record
	Dropped int    `json:"dropped"`
	Lines   []Line `json:"lines"`
}

// OpenBuilds returns the tracker of the node with the given id, with the builds that it has
// kept in dir.
func OpenBuilds(node, dir string, log *slog.Logger) (*Builds, error) {
	s := &Builds{node: node, dir: dir, log: log, byID: map[string]*Build{}, underWay: fair.NewBudget(maxUnderWay), ended: fair.NewRing[*Build](maxKept)}
	if err := errors.Join(os.MkdirAll(dir, 0o700), durable.Sync(filepath.Dir(dir))); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		err = errors.Join(err, s.load(entry.Name()))
	}
	slices.SortFunc(s.all, func(a, b *Build) int { return a.record.StartedAt.Compare(b.record.StartedAt) })
	for _, b := range s.where(func(r record) bool { return r.State != api.BuildRunning }) {
		s.keepEnded(b)
	}
	return s, err
}

func (s *Builds) load(name string) error {
	path := filepath.Join(s.dir, name)
	if !ids.Valid(name) { // a crash has left it half written
		return os.Remove(path)
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	var h header
	decoder := json.NewDecoder(f)
	if err = decoder.Decode(&h); h.Format > format {
		return fmt.Errorf("%s has format %d and this Kiln reads up to %d; upgrade Kiln", path, h.Format, format)
	} else if err != nil || h.ID != name {
		s.log.Warn("dropping the damaged record of a build", "path", path, "error", err)
		return os.Remove(path)
	}
	b := &Build{builds: s, ended: make(chan struct{}), release: func() {}, record: h.record, log: Log{dropped: h.Dropped}}
	for _, line := range h.Lines {
		b.log.add(line)
	}
	for line := (Line{}); decoder.Decode(&line) == nil; {
		b.log.add(line)
	}
	b.appended = maxLog // its last line may be torn, so the next one writes it anew
	if h.State != api.BuildRunning {
		close(b.ended)
	} else if release, ok := s.underWay.Take(h.Tenant, 1); ok {
		b.release = release
	}
	s.all, s.byID[h.ID], s.byID[h.Alias] = append(s.all, b), b, b
	return nil
}

// Keep makes the build outlive the node, with its log. Find then knows it by alias too. order
// is what its maker needs to take it up again, and is stored in the clear.
func (b *Build) Keep(alias string, order any) error {
	encoded, err := json.Marshal(order)
	if err != nil {
		return err
	}
	if err := b.keep(alias, encoded); err != nil {
		return err
	}
	b.builds.addAlias(b)
	return nil
}

func (b *Build) keep(alias string, order json.RawMessage) (err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	was := b.record
	if b.record.Alias, b.record.Order = alias, order; b.isStored() {
		err = b.writeFile()
	}
	if err != nil {
		b.record = was
	}
	return err
}

// Order reads what Keep was last given.
func (b *Build) Order(into any) error { return json.Unmarshal(b.read().Order, into) }

func (b *Build) isStored() bool { return b.record.Order != nil && !b.gone }

func (b *Build) path() string { return filepath.Join(b.builds.dir, b.record.ID) }

// writeFile and appendToFile need b.mu.
func (b *Build) writeFile() error {
	h := header{Format: format, record: b.record}
	h.Dropped, h.Lines = b.log.Read(0, maxLog)
	content, err := json.Marshal(h)
	if err != nil {
		return err
	}
	b.appended = 0
	return durable.WriteFile(b.path(), append(content, '\n'), 0o600)
}

func (b *Build) appendToFile(line Line) error {
	if b.appended += line.cost(); b.appended > maxLog {
		return b.writeFile()
	}
	f, err := os.OpenFile(b.path(), os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	return errors.Join(json.NewEncoder(f).Encode(line), f.Close())
}

func (b *Build) removeFile() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.gone = true
	if err := os.Remove(b.path()); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// warn logs the first failure with a build's file. The build goes on in memory.
func (b *Build) warn(err error) {
	if err != nil {
		b.warning.Do(func() { b.builds.log.Warn("cannot keep the record of a build up to date", "error", err) })
	}
}
