package state

import (
	"fmt"

	"go.etcd.io/bbolt"

	"github.com/kilnvm/kiln/api"
)

// poolsBucket is made on first use. Its keys are Pool.Key.
var poolsBucket = []byte("pools")

// A Pool is what an operator has asked for. Its guests have no records.
type Pool struct {
	api.PoolRequest
	Tenant string `json:"tenant"`
}

// Key tells pools apart.
func (p Pool) Key() string {
	return fmt.Sprintf("%s/%s/%d/%d/%d", p.Tenant, p.Template, p.CPUs, p.MemoryBytes, p.DiskBytes)
}

// Pools lists every tenant's pools.
func (db *DB) Pools() (pools []Pool, err error) {
	err = db.bolt.View(func(tx *bbolt.Tx) (err error) {
		pools, err = readAll[Pool](tx, poolsBucket)
		return err
	})
	return pools, err
}

// SetPool adds or replaces a pool's record, or without keep removes it.
func (db *DB) SetPool(p Pool, keep bool) error {
	return db.update(func(tx *bbolt.Tx) error {
		bucket, err := tx.CreateBucketIfNotExists(poolsBucket)
		if err != nil {
			return err
		}
		if !keep {
			return bucket.Delete([]byte(p.Key()))
		}
		return put(tx, poolsBucket, p.Key(), p)
	})
}
