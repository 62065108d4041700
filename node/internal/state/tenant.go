package state

import (
	"bytes"
	"encoding/json"
	"errors"
	"strconv"
	"time"

	"go.etcd.io/bbolt"

	"github.com/kilnvm/kiln/api"
)

// DefaultTenant exists from a node's first start.
const DefaultTenant = api.DefaultTenant

// A Tenant owns keys, templates and sandboxes.
type Tenant struct {
	Name      string    `json:"name"`
	CreatedAt time.Time `json:"created_at"`
	Quota     api.Quota `json:"quota,omitzero"`
	Suspended bool      `json:"suspended,omitempty"`
	// These two are as in api.Tenant.
	SleepAfterSeconds int64 `json:"sleep_after_seconds,omitempty"`
	RetentionSeconds  int64 `json:"retention_seconds,omitempty"`
	// ReinstatedAt is when its last suspension ended.
	ReinstatedAt time.Time `json:"reinstated_at,omitzero"`
	// Webhooks is replaced, never changed.
	Webhooks []Webhook `json:"webhooks,omitempty"`
	// Deleting is never unset. The record goes when all else of the tenant has.
	Deleting bool `json:"deleting,omitempty"`
	// Shared marks a record that is a fleet's, of which the database has only a copy.
	Shared bool `json:"shared,omitempty"`
}

// ID tells the tenant from every earlier one of its name.
func (t Tenant) ID() string { return t.Name + "." + strconv.FormatInt(t.CreatedAt.UnixMilli(), 36) }

// State is the tenant's in the API's words.
func (t Tenant) State() api.TenantState {
	switch {
	case t.Deleting:
		return api.TenantDeleting
	case t.Suspended:
		return api.TenantSuspended
	}
	return api.TenantActive
}

// Tenants lists them by name.
func (db *DB) Tenants() ([]*Tenant, error) { return all[Tenant](db, tenantsBucket) }

// Tenant returns nil if there is none of that name.
func (db *DB) Tenant(name string) (*Tenant, error) { return get[Tenant](db, tenantsBucket, name) }

// PutTenant adds or replaces a tenant.
func (db *DB) PutTenant(t Tenant) error { return db.put(tenantsBucket, t.Name, t) }

// DeleteTenant removes a tenant with its keys and events, so that nothing passes to
// a later one of the same name.
func (db *DB) DeleteTenant(name string) error {
	return db.update(func(tx *bbolt.Tx) error {
		for _, key := range ownedBy(tx.Bucket(keysBucket), name) {
			if err := tx.Bucket(keysBucket).Delete(key); err != nil {
				return err
			}
		}
		if err := db.deleteEvents(tx, name); err != nil {
			return err
		}
		return tx.Bucket(tenantsBucket).Delete([]byte(name))
	})
}

func ownedBy(bucket *bbolt.Bucket, tenant string) (keys [][]byte) {
	cursor := bucket.Cursor()
	for key, content := cursor.First(); key != nil; key, content = cursor.Next() {
		var record struct {
			Tenant string `json:"tenant"`
		}
		if bytes.Contains(content, []byte(tenant)) && json.Unmarshal(content, &record) == nil && record.Tenant == tenant {
			keys = append(keys, bytes.Clone(key))
		}
	}
	return keys
}

// A Key is an API key, of which only a hash is kept.
type Key struct {
	Hash      string    `json:"hash"`
	Name      string    `json:"name"`
	Tenant    string    `json:"tenant"`
	Operator  bool      `json:"operator,omitempty"`
	ReadOnly  bool      `json:"read_only,omitempty"`
	CreatedAt time.Time `json:"created_at"`
	CreatedBy string    `json:"created_by,omitempty"`
	// A key of a sign-on has both of these, and any other neither.
	ExpiresAt time.Time      `json:"expires_at,omitzero"`
	Principal *api.Principal `json:"principal,omitempty"`
	// Shared is as a Tenant's.
	Shared bool `json:"shared,omitempty"`
	// Node is the one of a fleet whose admin.key or configuration holds the key.
	Node string `json:"node,omitempty"`
}

// ID names the key in public. It is the start of the hash, so whoever finds a
// leaked key can tell which one to revoke.
func (k *Key) ID() string { return k.Hash[:16] }

// Expired is never so for a key that is not from a sign-on.
func (k *Key) Expired(now time.Time) bool { return !k.ExpiresAt.IsZero() && !now.Before(k.ExpiresAt) }

// Scope is what the key may do.
func (k *Key) Scope() api.Scope {
	switch {
	case k.ReadOnly:
		return api.ScopeReadOnly
	case k.Operator:
		return api.ScopeOperator
	}
	return api.ScopeTenant
}

// View is the key as the API shows it.
func (k *Key) View() api.Key {
	return api.Key{ID: k.ID(), Name: k.Name, Tenant: k.Tenant, Scope: k.Scope(), CreatedAt: k.CreatedAt, CreatedBy: k.CreatedBy, ExpiresAt: k.ExpiresAt, Principal: k.Principal}
}

// Key returns nil if no key has that hash.
func (db *DB) Key(hash string) (*Key, error) { return get[Key](db, keysBucket, hash) }

// Keys lists all keys.
func (db *DB) Keys() ([]*Key, error) { return all[Key](db, keysBucket) }

// PutKey adds a key.
func (db *DB) PutKey(key Key) error { return db.put(keysBucket, key.Hash, key) }

// DeleteKey revokes keys.
func (db *DB) DeleteKey(hashes ...string) error {
	return db.update(func(tx *bbolt.Tx) (err error) {
		for _, hash := range hashes {
			err = errors.Join(err, tx.Bucket(keysBucket).Delete([]byte(hash)))
		}
		return err
	})
}
