// Package state is the node's own record of what it holds, in one bbolt file.
// Every change is on disk when its call returns.
package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// Format is the version of the buckets and of the JSON in them. Adding a field
// whose zero value is right does not change it.
const Format = hostinfo.StateFormat

// The buckets, and how their keys are made. Their names are stored, and so stay as they are.
var (
	metaBucket        = []byte("meta")
	tenantsBucket     = []byte("tenants")   // name
	keysBucket        = []byte("keys")      // hash
	buildsBucket      = []byte("templates") // build id
	storedBakesBucket = []byte("builds")    // tenant/bake id, of bakes that the store may hold
	sandboxesBucket   = []byte("sandboxes") // tenant/sequence number
	eventsBucket      = []byte("events")    // sequence number
)

// DB is the open file. It is safe for concurrent use.
type DB struct {
	// NodeID is chosen when the file is made.
	NodeID string
	// EventHistory is how many of each tenant's events are kept. Set it before any is written.
	EventHistory uint64
	// Now is the clock for tenants and usage. Set it before any is written.
	Now func() time.Time
	// View is how listings show a sandbox. Set it before any is listed.
	View func(*Sandbox) api.Sandbox

	bolt   *bbolt.DB
	sleeps sleeps
	posted chan struct{}

	committing sync.Mutex
	lastSealed string // the key of the last resting meter that was; guarded by committing
	mu         sync.Mutex
	next       *batch        // what the next commit will hold
	changed    chan struct{} // closed and replaced by each commit
}

// Open opens or makes the file, and locks it against other nodes.
func Open(path string) (*DB, error) {
	// The map is large from the start. Growing it on a failed disk fails, and after that bbolt
	// reads nothing more, so the node could not even say what has happened.
	bolt, err := bbolt.Open(path, 0o600, &bbolt.Options{Timeout: 2 * time.Second, FreelistType: bbolt.FreelistMapType, InitialMmapSize: 1 << 30})
	if errors.Is(err, bolterrors.ErrTimeout) {
		return nil, fmt.Errorf("another node is using %s; stop it, or choose another --data-dir", path)
	}
	if err != nil {
		return nil, fmt.Errorf("open %s: %w; the node has touched no sandbox, so put back a copy of the file if you have one", path, err)
	}
	bolt.AllocSize = 256 << 10 // the step by which the file grows
	db := &DB{bolt: bolt, EventHistory: 100_000, Now: time.Now, View: (*Sandbox).View, changed: make(chan struct{}), posted: make(chan struct{}, 1)}
	// A node must be able to start on a full disk, so only a new file is written to.
	err = bolt.View(db.readMeta)
	if err == nil && db.NodeID == "" {
		err = bolt.Update(db.initialise)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("%s: %w", path, err), bolt.Close())
	}
	return db, nil
}

func (db *DB) readMeta(tx *bbolt.Tx) error {
	meta := tx.Bucket(metaBucket)
	if meta == nil {
		return nil
	}
	if format := string(meta.Get([]byte("format"))); format != strconv.Itoa(Format) {
		return fmt.Errorf("it has format %s and this Kiln reads format %d; upgrade Kiln", format, Format)
	}
	db.NodeID = string(meta.Get([]byte("node")))
	return nil
}

func (db *DB) initialise(tx *bbolt.Tx) error {
	for _, name := range [][]byte{metaBucket, tenantsBucket, keysBucket, buildsBucket, storedBakesBucket, sandboxesBucket, eventsBucket} {
		if _, err := tx.CreateBucket(name); err != nil {
			return err
		}
	}
	db.NodeID = ids.Node()
	meta := tx.Bucket(metaBucket)
	return errors.Join(
		meta.Put([]byte("format"), []byte(strconv.Itoa(Format))),
		meta.Put([]byte("node"), []byte(db.NodeID)),
		put(tx, tenantsBucket, DefaultTenant, Tenant{Name: DefaultTenant, CreatedAt: time.Now().UTC()}),
	)
}

// Close closes the file.
func (db *DB) Close() error { return db.bolt.Close() }

// BeforeFlush is the last step of each commit. Only a simulation replaces it, to be a slow or full disk.
var BeforeFlush = func(string) error { return nil }

type batch struct {
	changes []func(*bbolt.Tx) error
	done    bool // guarded by committing, as is err
	err     error
}

// update commits a change together with all others that arrive while the commit
// before is being flushed. Unlike bbolt's Batch, it makes a lone caller wait for
// no timer.
func (db *DB) update(change func(*bbolt.Tx) error) error {
	db.mu.Lock()
	if db.next == nil {
		db.next = &batch{}
	}
	mine := db.next
	mine.changes = append(mine.changes, change)
	db.mu.Unlock()

	db.committing.Lock()
	defer db.committing.Unlock()
	if mine.done {
		return mine.err
	}
	db.mu.Lock()
	db.next = nil
	db.mu.Unlock()
	mine.done, mine.err = true, db.bolt.Update(func(tx *bbolt.Tx) error {
		for _, change := range mine.changes {
			if err := change(tx); err != nil {
				return err
			}
		}
		return BeforeFlush(db.bolt.Path())
	})
	db.mu.Lock()
	defer db.mu.Unlock()
	close(db.changed)
	db.changed = make(chan struct{})
	return mine.err
}

func put(tx *bbolt.Tx, bucket []byte, key string, value any) error {
	content, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return tx.Bucket(bucket).Put([]byte(key), content)
}

// get returns nil if there is no such key.
func get[T any](db *DB, bucket []byte, key string) (value *T, err error) {
	err = db.bolt.View(func(tx *bbolt.Tx) error {
		if content := tx.Bucket(bucket).Get([]byte(key)); content != nil {
			return json.Unmarshal(content, &value)
		}
		return nil
	})
	return value, err
}

func all[T any](db *DB, bucket []byte) (values []*T, err error) {
	err = db.bolt.View(func(tx *bbolt.Tx) (err error) {
		values, err = readAll[*T](tx, bucket)
		return err
	})
	return values, err
}

// readAll takes a bucket that is yet to be made for an empty one.
func readAll[T any](tx *bbolt.Tx, name []byte) (values []T, err error) {
	bucket := tx.Bucket(name)
	if bucket == nil {
		return nil, nil
	}
	err = bucket.ForEach(func(key, content []byte) error {
		var value T
		if err := json.Unmarshal(content, &value); err != nil {
			return fmt.Errorf("the record %s/%s is damaged: %w", name, key, err)
		}
		values = append(values, value)
		return nil
	})
	return values, err
}

func (db *DB) put(bucket []byte, key string, value any) error {
	return db.update(func(tx *bbolt.Tx) error { return put(tx, bucket, key, value) })
}

func (db *DB) delete(bucket []byte, key string) error {
	return db.update(func(tx *bbolt.Tx) error { return tx.Bucket(bucket).Delete([]byte(key)) })
}

// sequenceKey sorts as the number does.
func sequenceKey(n uint64) string { return fmt.Sprintf("%016x", n) }

// sequenceOf undoes sequenceKey.
func sequenceOf(key []byte) uint64 {
	n, _ := strconv.ParseUint(string(key), 16, 64)
	return n
}
