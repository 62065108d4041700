package state

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"go.etcd.io/bbolt"
)

// The log of events is one sequence for all tenants. Its index finds a tenant's events and a
// sandbox's, and counts each tenant's, so that only a tenant's own make way for its next.
//
// The index is made from the log alone. So it catches up in the same way with an event that has
// just been added, and with those of release 1, which keeps no index.
var (
	// indexBucket has a bucket for each tenant. Its sequence is the newest event that is indexed.
	indexBucket = []byte("event-index-1")
	// Each tenant's bucket has these two. Its sequence is the newest event that it has dropped.
	inOrderBucket   = []byte("in-order")   // sequence number, to sandbox id. Its sequence is its length.
	bySandboxBucket = []byte("by-sandbox") // sandbox id/sequence number
	// lostKey, in metaBucket, is the newest event that left the log before it was indexed.
	lostKey = []byte("events-lost")
)

// A tenantIndex is one tenant's part of the index.
type tenantIndex struct {
	root, inOrder, bySandbox *bbolt.Bucket
}

// findIndex returns nil for a tenant that has had no event.
func findIndex(tx *bbolt.Tx, tenant string) *tenantIndex {
	all := tx.Bucket(indexBucket)
	if all == nil {
		return nil
	}
	root := all.Bucket([]byte(tenant))
	if root == nil {
		return nil
	}
	return &tenantIndex{root, root.Bucket(inOrderBucket), root.Bucket(bySandboxBucket)}
}

func makeIndex(tx *bbolt.Tx, tenant string) (*tenantIndex, error) {
	if index := findIndex(tx, tenant); index != nil {
		return index, nil
	}
	root, err := tx.Bucket(indexBucket).CreateBucket([]byte(tenant))
	if err != nil {
		return nil, err
	}
	inOrder, inOrderErr := root.CreateBucket(inOrderBucket)
	bySandbox, bySandboxErr := root.CreateBucket(bySandboxBucket)
	return &tenantIndex{root, inOrder, bySandbox}, errors.Join(inOrderErr, bySandboxErr)
}

func sandboxKey(id string, key []byte) []byte { return append([]byte(id+"/"), key...) }

// indexed returns the newest event that the index has seen.
func indexed(tx *bbolt.Tx) uint64 {
	if all := tx.Bucket(indexBucket); all != nil {
		return all.Sequence()
	}
	return 0
}

// dropped returns the newest event that may have been a tenant's, and is no longer kept.
func dropped(tx *bbolt.Tx, index *tenantIndex) (newest uint64) {
	if lost := tx.Bucket(metaBucket).Get(lostKey); lost != nil {
		newest = binary.BigEndian.Uint64(lost)
	}
	if index != nil {
		newest = max(newest, index.root.Sequence())
	}
	return newest
}

// viewEvents is a read of the log with an index that is up to date.
func (db *DB) viewEvents(read func(*bbolt.Tx) error) error {
	behind := false
	err := db.bolt.View(func(tx *bbolt.Tx) error {
		if behind = indexed(tx) < tx.Bucket(eventsBucket).Sequence(); behind {
			return nil
		}
		return read(tx)
	})
	if !behind {
		return err
	}
	if err := db.update(db.indexEvents); err != nil {
		return fmt.Errorf("index the events of an earlier release: %w", err)
	}
	return db.bolt.View(read)
}

// An indexEntry is an event's key in the log, and its sandbox.
type indexEntry struct {
	key     []byte
	sandbox string
}

// indexEvents adds what is new in the log.
func (db *DB) indexEvents(tx *bbolt.Tx) error {
	log := tx.Bucket(eventsBucket)
	all, err := tx.CreateBucketIfNotExists(indexBucket)
	if err != nil {
		return err
	}
	byTenant := map[string][]indexEntry{}
	for sequence := all.Sequence() + 1; sequence <= log.Sequence(); sequence++ {
		key, content := log.Cursor().Seek([]byte(sequenceKey(sequence)))
		if found := sequenceOf(key); found > sequence {
			sequence = found
			err = tx.Bucket(metaBucket).Put(lostKey, binary.BigEndian.AppendUint64(nil, found-1))
		}
		var e event
		if json.Unmarshal(content, &e) == nil && e.Tenant != "" {
			byTenant[e.Tenant] = append(byTenant[e.Tenant], indexEntry{bytes.Clone(key), e.Sandbox})
		} else if err == nil {
			err = log.Delete(key) // release 1 leaves such a blank for a deleted tenant's
		}
		if err != nil {
			return err
		}
	}
	for _, tenant := range slices.Sorted(maps.Keys(byTenant)) {
		index, err := makeIndex(tx, tenant)
		if err == nil {
			err = errors.Join(index.add(byTenant[tenant]), index.trim(log, db.EventHistory))
		}
		if err != nil {
			return err
		}
	}
	return all.SetSequence(log.Sequence())
}

func (t *tenantIndex) add(entries []indexEntry) error {
	var keys [][]byte
	for _, e := range entries {
		if err := t.inOrder.Put(e.key, []byte(e.sandbox)); err != nil {
			return err
		}
		keys = append(keys, sandboxKey(e.sandbox, e.key))
	}
	// Out of order, the puts of one transaction cost bbolt the square of their number.
	slices.SortFunc(keys, bytes.Compare)
	for _, key := range keys {
		if err := t.bySandbox.Put(key, nil); err != nil {
			return err
		}
	}
	return t.inOrder.SetSequence(t.inOrder.Sequence() + uint64(len(entries)))
}

// trim drops all but the newest events, from the index and from the log.
func (t *tenantIndex) trim(log *bbolt.Bucket, keep uint64) error {
	for length := t.inOrder.Sequence(); length > keep; length-- {
		key, sandbox := t.inOrder.Cursor().First()
		key = bytes.Clone(key)
		err := errors.Join(
			t.bySandbox.Delete(sandboxKey(string(sandbox), key)), t.inOrder.Delete(key), log.Delete(key),
			t.inOrder.SetSequence(length-1), t.root.SetSequence(sequenceOf(key)),
		)
		if err != nil {
			return err
		}
	}
	return nil
}

// deleteEvents removes all of a tenant's.
func (db *DB) deleteEvents(tx *bbolt.Tx, tenant string) error {
	if err := db.indexEvents(tx); err != nil {
		return err
	}
	index := findIndex(tx, tenant)
	if index == nil {
		return nil
	}
	err := index.inOrder.ForEach(func(key, _ []byte) error { return tx.Bucket(eventsBucket).Delete(key) })
	return errors.Join(err, tx.Bucket(indexBucket).DeleteBucket([]byte(tenant)))
}
