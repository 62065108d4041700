package state

import "time"

// DefaultTenant exists from a node's first start.
const DefaultTenant = "default"

// A Tenant owns keys, templates and sandboxes.
type Tenant struct {
	Name      string    `json:"name"`
	CreatedAt time.Time `json:"created_at"`
}

// A Key is an API key, of which only a hash is kept.
type Key struct {
	Hash      string    `json:"hash"`
	Name      string    `json:"name"`
	Tenant    string    `json:"tenant"`
	Operator  bool      `json:"operator,omitempty"`
	CreatedAt time.Time `json:"created_at"`
}

// Key returns nil if no key has that hash.
func (db *DB) Key(hash string) (*Key, error) { return get[Key](db, keysBucket, hash) }

// Keys lists all keys.
func (db *DB) Keys() ([]*Key, error) { return all[Key](db, keysBucket) }

// PutKey adds a key.
func (db *DB) PutKey(key Key) error { return db.put(keysBucket, key.Hash, key) }

// DeleteKey revokes a key.
func (db *DB) DeleteKey(hash string) error { return db.delete(keysBucket, hash) }
