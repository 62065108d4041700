package state

import (
	"errors"
	"fmt"
	"time"

	"go.etcd.io/bbolt"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm"
)

// A Build is a base disk and a recipe. Only its tags, its bakes and their use ever change.
type Build struct {
	api.Template
	Tenant string `json:"tenant"`
	// Bakes starts with the owner's at the build's own size, which is always there. At
	// first its id is the build's.
	Bakes []Bake `json:"bakes"`
	// Env, User and Workdir are the image's settings for commands.
	Env     map[string]string `json:"env,omitempty"`
	User    string            `json:"user,omitempty"`
	Workdir string            `json:"workdir,omitempty"`

	ReadyTimeoutSeconds int64 `json:"ready_timeout_seconds,omitempty"`
	// Egress is the policy of the build, and of each later bake. Nil means the default.
	Egress *api.EgressPolicy `json:"egress,omitempty"`
	// Pulled marks one that was pushed elsewhere. Its Image says where.
	Pulled bool `json:"pulled,omitempty"`
	// Fingerprint stands for all that went into a Dockerfile's first bake on this node.
	Fingerprint string `json:"fingerprint,omitempty"`
	// Sketch is a sample of the base disk's blocks, by which builds that share some are found.
	// Those of release 1 have none.
	Sketch []byte `json:"sketch,omitempty"`
	// Keeper is the node of a fleet that meters the build. It is empty outside a fleet.
	Keeper string `json:"keeper,omitempty"`
	// Used says, by a bake's id, when the nodes of a fleet have last said that they used it.
	Used map[string]time.Time `json:"used,omitempty"`
}

// A Bake is one snapshot of a build.
type Bake struct {
	ID     string `json:"id"`
	Tenant string `json:"tenant"` // whose CA and secrets it was made with
	api.Size
	Kernel   api.Kernel   `json:"kernel"`
	Platform api.Platform `json:"platform"`
	// Hardware says which other sizes it can take.
	Hardware vmm.Hardware `json:"hardware,omitzero"`
	// Bytes is the room that it takes. Only a build's first bake counts the base disk.
	Bytes int64 `json:"bytes"`
	// Foreign marks one whose commands ran before its node joined the fleet, and so may
	// have read another CA than the fleet's.
	Foreign bool `json:"foreign,omitempty"`
	// Agent grows with each change of the guest agent that is worth baking again for. It
	// is zero for release 1's, and for a checkpoint's.
	Agent int `json:"agent,omitempty"`
}

// Takes reports that a guest which is restored from the bake can be given a size.
func (b Bake) Takes(size api.Size) bool {
	return size == b.Size || b.Hardware.Holds(size.CPUs, size.MemoryBytes) && size.MemoryBytes >= b.MemoryBytes &&
		(size.DiskBytes == b.DiskBytes || size.DiskBytes > b.DiskBytes && !b.Hardware.OldDisk)
}

// Bake returns the first of t.Bakes.
func (t *Build) Bake() Bake { return t.Bakes[0] }

// Builds lists every tenant's builds.
func (db *DB) Builds() ([]*Build, error) {
	builds, err := all[Build](db, buildsBucket)
	for _, t := range builds {
		if len(t.Bakes) == 0 {
			return nil, fmt.Errorf("the record of the template %s is damaged: it names no snapshot", t.Name)
		}
	}
	return builds, err
}

// Bakes lists the bakes of all builds.
func (db *DB) Bakes() (bakes []Bake, err error) {
	builds, err := db.Builds()
	for _, t := range builds {
		bakes = append(bakes, t.Bakes...)
	}
	return bakes, err
}

// SaveBuilds adds or replaces some builds and deletes others, all at once.
func (db *DB) SaveBuilds(save, drop []*Build) error {
	return db.update(func(tx *bbolt.Tx) (err error) {
		for _, t := range save {
			err = errors.Join(err, put(tx, buildsBucket, t.BuildID, t))
		}
		for _, t := range drop {
			err = errors.Join(err, tx.Bucket(buildsBucket).Delete([]byte(t.BuildID)))
		}
		return err
	})
}

// A StoredBake is a bake that the store may hold. The record is
// written before the upload starts and outlives the template, so that whatever
// reached the store is removed from it in the end.
type StoredBake struct {
	Tenant string `json:"tenant"`
	ID     string `json:"id"`
}

// StoredBakes lists them.
func (db *DB) StoredBakes() ([]*StoredBake, error) { return all[StoredBake](db, storedBakesBucket) }

// PutStoredBake adds one.
func (db *DB) PutStoredBake(b StoredBake) error {
	return db.put(storedBakesBucket, b.Tenant+"/"+b.ID, b)
}

// DeleteStoredBake removes one.
func (db *DB) DeleteStoredBake(b StoredBake) error {
	return db.delete(storedBakesBucket, b.Tenant+"/"+b.ID)
}

// ShippedImage is the Image of a template that an appliance has made of what came with it.
const ShippedImage = "the host's own"
