package state

import (
	"bytes"

	"go.etcd.io/bbolt"
)

// A Copy names a bucket that holds the node's copy of something of its fleet's. The
// bucket is made by the first write.
type Copy string

func (c Copy) bucket() []byte { return []byte("fleet " + c) }

// ReadCopy returns all of one.
func (db *DB) ReadCopy(c Copy) (map[string][]byte, error) { return db.readRaw(c.bucket()) }

// WriteCopy changes some of its entries at once. A nil value removes one.
func (db *DB) WriteCopy(c Copy, entries map[string][]byte) error {
	return db.writeRaw(c.bucket(), entries)
}

func (db *DB) readRaw(name []byte) (map[string][]byte, error) {
	entries := map[string][]byte{}
	return entries, db.bolt.View(func(tx *bbolt.Tx) error {
		bucket := tx.Bucket(name)
		if bucket == nil {
			return nil
		}
		return bucket.ForEach(func(key, content []byte) error {
			entries[string(key)] = bytes.Clone(content)
			return nil
		})
	})
}

func (db *DB) writeRaw(name []byte, entries map[string][]byte) error {
	return db.update(func(tx *bbolt.Tx) error {
		bucket, err := tx.CreateBucketIfNotExists(name)
		for key, content := range entries {
			switch {
			case err != nil:
			case content == nil:
				err = bucket.Delete([]byte(key))
			default:
				err = bucket.Put([]byte(key), content)
			}
		}
		return err
	})
}
