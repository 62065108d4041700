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

// Config is what a journal works with.
type Config struct {
	// Name tells a fleet's journals apart.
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
	writing keylock.Set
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
	j := &Map{
		Config: config, records: records{}, unfollowed: map[string]bool{}, unkept: map[string]bool{},
		wake: make(chan struct{}, 1), nextLook: make(chan struct{}),
	}
	kept, err := j.DB.ReadCopy(state.Copy(j.Name))
	if err != nil {
		return nil, err
	}
	for name, content := range kept {
		if name != positionEntry {
			j.records[name] = content
		} else if err := json.Unmarshal(content, &j.at); err != nil {
			return nil, fmt.Errorf("the node's copy of the fleet's %s is damaged: %w", j.Name, err)
		}
	}
	j.life, j.end = context.WithCancel(context.Background())
	return j, nil
}

// Close ends the changes that are under way.
func (j *Map) Close() { j.end() }

// Saved reports that the next start will find the records as the follower last heard of them.
func (j *Map) Saved() bool { return !j.unsaved.Load() }

// Get returns nil if the node knows of no such record.
func Get[T any](j *Map, name string) (record *T, err error) {
	j.mu.Lock()
	content := j.records[name]
	j.mu.Unlock()
	if content != nil {
		if err := json.Unmarshal(content, &record); err != nil {
			return nil, fmt.Errorf("cannot read %s of the fleet's %s: %w; upgrade Kiln", name, j.Name, err)
		}
	}
	return record, nil
}

// Names lists those that start with prefix, in order.
func (j *Map) Names(prefix string) (names []string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for name := range j.records {
		if strings.HasPrefix(name, prefix) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// Follow has follower told of the records that change: now of all, and of those in also.
// No record changes while it runs, and it must not itself change or sync the journal. If
// it fails, it is told of the same ones again later.
func (j *Map) Follow(follower func(changed []string) error, also ...string) error {
	j.applying.Lock()
	j.follower = follower
	j.applying.Unlock()
	return j.Repeat(append(j.Names(""), also...)...)
}

// Repeat tells the follower of some records again.
func (j *Map) Repeat(names ...string) error {
	j.applying.Lock()
	defer j.applying.Unlock()
	for _, name := range names {
		j.unfollowed[name] = true
	}
	return j.settle()
}

// move makes changes in memory. The caller holds j.applying, and then calls settle.
func (j *Map) move(to position, changes records) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.at, j.unkept[positionEntry] = to, true
	for name, content := range changes {
		if j.records[name] = content; absent(content) {
			delete(j.records, name)
		}
		j.unfollowed[name], j.unkept[name] = true, true
	}
}

// settle brings the follower and the database up to date. Only the follower's failure is
// returned: what the database lacks, the next start reads from the store.
func (j *Map) settle() (err error) {
	// The copy goes first, so that a crash never takes the follower back.
	if len(j.unkept) > 0 {
		entries := map[string][]byte{}
		for name := range j.unkept {
			entries[name] = j.records[name]
		}
		entries[positionEntry], _ = json.Marshal(j.at) // a number and a string always can be
		if err := j.DB.WriteCopy(state.Copy(j.Name), entries); err != nil {
			j.Log.Error("cannot save the node's copy of the fleet's "+j.Name, "error", err)
		} else {
			clear(j.unkept)
		}
		j.unsaved.Store(len(j.unkept) > 0)
	}
	if j.follower != nil && len(j.unfollowed) > 0 {
		if err = j.follower(slices.Sorted(maps.Keys(j.unfollowed))); err == nil {
			clear(j.unfollowed)
		}
	}
	return err
}

func (j *Map) position() position {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.at
}
