package state

import (
	"bytes"

	"go.etcd.io/bbolt"
)

// sealedBucket holds copies of the store's objects of secrets, under their keys in
// the store. It is made by the first write.
var sealedBucket = []byte("sealed")

// SealedCopies returns all of them.
func (db *DB) SealedCopies() (map[string][]byte, error) {
	copies := map[string][]byte{}
	return copies, db.bolt.View(func(tx *bbolt.Tx) error {
		bucket := tx.Bucket(sealedBucket)
		if bucket == nil {
			return nil
		}
		return bucket.ForEach(func(key, content []byte) error {
			copies[string(key)] = bytes.Clone(content)
			return nil
		})
	})
}

// PutSealedCopy adds or replaces one, or removes it if content is nil.
func (db *DB) PutSealedCopy(key string, content []byte) error {
	return db.update(func(tx *bbolt.Tx) error {
		bucket, err := tx.CreateBucketIfNotExists(sealedBucket)
		switch {
		case err != nil:
			return err
		case content == nil:
			return bucket.Delete([]byte(key))
		}
		return bucket.Put([]byte(key), content)
	})
}
