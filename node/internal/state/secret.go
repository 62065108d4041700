package state

// sealedBucket holds copies of the store's objects of secrets, under their keys in
// the store. It is made by the first write.
var sealedBucket = []byte("sealed")

// SealedCopies returns all of them.
func (db *DB) SealedCopies() (map[string][]byte, error) { return db.readRaw(sealedBucket) }

// PutSealedCopy adds or replaces one, or removes it if content is nil.
func (db *DB) PutSealedCopy(key string, content []byte) error {
	return db.writeRaw(sealedBucket, map[string][]byte{key: content})
}
