// Package kv keeps a set of small records that a whole fleet shares.
//
// The store has one object, the head, with the latest changes and the name of a base that
// has all before them. A change is one conditional write of the head, so changes have one
// order, and each is planned on the outcome of all before it. Every node has all records
// in memory and in its database, and so reads none from the store. It learns of a change
// from the node that made it, or else by its next look at the head.
package kv

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Config is what a Map works with.
type Config struct {
	// Name tells a fleet's maps apart.
	Name  string
	Store store.Store
	// Key seals all that leaves the node.
	Key *keyring.Key
	DB  *state.DB
	Log *slog.Logger
	// Every is how often Run looks at the head unasked.
	Every time.Duration
	// Tell hands a notice to the other nodes' Receive, as far as it can in a short time.
	Tell func(ctx context.Context, notice []byte)
}

// Changes has records by name. A nil one is deleted.
type Changes map[string]any

// records is Changes as JSON, or a whole set.
type records map[string]json.RawMessage

func absent(record json.RawMessage) bool { return record == nil || string(record) == "null" }

// A position is that of the last change that is included.
type position struct {
	Number uint64 `json:"number"`
	// ID is random, so it tells apart two histories of the same length.
	ID string `json:"id"`
}

// positionEntry holds it in the database, under a name that no record has.
const positionEntry = "/"

// A Map is safe for concurrent use.
type Map struct {
	Config

	life    context.Context // of changes
	end     context.CancelFunc
	writing keylock.Mutex
	wake    chan struct{}

	// applying is held while the position moves and the follower hears of it.
	applying           sync.Mutex
	follower           func(changed []string) error
	unfollowed, unkept map[string]bool // names that the follower, and the database, are behind on

	unsaved atomic.Bool

	mu       sync.Mutex
	records  records
	at       position
	lastHead string        // the start of the head that was last taken in
	nextLook chan struct{} // closed when a look that has not yet begun has ended
	failure  error         // of the last look
}

// Open reads the node's copy. It makes no network call.
func Open(config Config) (*Map, error) {
	m := &Map{
		Config: config, records: records{}, unfollowed: map[string]bool{}, unkept: map[string]bool{},
		wake: make(chan struct{}, 1), nextLook: make(chan struct{}),
	}
	kept, err := m.DB.ReadCopy(state.Copy(m.Name))
	if err != nil {
		return nil, err
	}
	for name, content := range kept {
		if name != positionEntry {
			m.records[name] = content
		} else if err := json.Unmarshal(content, &m.at); err != nil {
			return nil, fmt.Errorf("the node's copy of the fleet's %s is damaged: %w", m.Name, err)
		}
	}
	m.life, m.end = context.WithCancel(context.Background())
	return m, nil
}

// Close ends the changes that are under way.
func (m *Map) Close() { m.end() }

// Saved reports that the next start will find the records as the follower last heard of them.
func (m *Map) Saved() bool { return !m.unsaved.Load() }

// Get returns nil if the node knows of no such record.
func Get[T any](m *Map, name string) (record *T, err error) {
	m.mu.Lock()
	content := m.records[name]
	m.mu.Unlock()
	if content != nil {
		if err := json.Unmarshal(content, &record); err != nil {
			return nil, fmt.Errorf("cannot read %s of the fleet's %s: %w; upgrade Kiln", name, m.Name, err)
		}
	}
	return record, nil
}

// Names lists those that start with prefix, in order.
func (m *Map) Names(prefix string) (names []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for name := range m.records {
		if strings.HasPrefix(name, prefix) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// Follow has follower told of the records that change: now of all, and of those in also.
// No record changes while it runs, and it must not itself change or sync the map. If
// it fails, it is told of the same ones again later.
func (m *Map) Follow(follower func(changed []string) error, also ...string) error {
	m.applying.Lock()
	m.follower = follower
	m.applying.Unlock()
	return m.Renotify(append(m.Names(""), also...)...)
}

// Renotify tells the follower of some records again.
func (m *Map) Renotify(names ...string) error {
	m.applying.Lock()
	defer m.applying.Unlock()
	for _, name := range names {
		m.unfollowed[name] = true
	}
	return m.propagate()
}

// applyInMemory makes changes in memory. The caller holds m.applying, and then calls propagate.
func (m *Map) applyInMemory(to position, changes records) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.at, m.unkept[positionEntry] = to, true
	for name, content := range changes {
		if m.records[name] = content; absent(content) {
			delete(m.records, name)
		}
		m.unfollowed[name], m.unkept[name] = true, true
	}
}

// propagate brings the follower and the database up to date. Only the follower's failure is
// returned: what the database lacks, the next start reads from the store.
func (m *Map) propagate() (err error) {
	// The copy goes first, so that a crash never takes the follower back.
	if len(m.unkept) > 0 {
		entries := map[string][]byte{}
		for name := range m.unkept {
			entries[name] = m.records[name]
		}
		entries[positionEntry], _ = json.Marshal(m.at) // a number and a string always can be
		if err := m.DB.WriteCopy(state.Copy(m.Name), entries); err != nil {
			m.Log.Error("cannot save the node's copy of the fleet's "+m.Name, "error", err)
		} else {
			clear(m.unkept)
		}
		m.unsaved.Store(len(m.unkept) > 0)
	}
	if m.follower != nil && len(m.unfollowed) > 0 {
		if err = m.follower(slices.Sorted(maps.Keys(m.unfollowed))); err == nil {
			clear(m.unfollowed)
		}
	}
	return err
}

func (m *Map) position() position {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.at
}
