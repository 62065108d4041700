package state

import (
	"errors"
	"slices"
	"time"

	"go.etcd.io/bbolt"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm"
)

// A Volume is the record that the store has of one.
type Volume struct {
	ID        string    `json:"id"`
	Tenant    string    `json:"tenant"`
	Name      string    `json:"name"`
	Shared    bool      `json:"shared,omitempty"`
	SizeBytes int64     `json:"size_bytes"`
	Parent    string    `json:"parent,omitempty"`
	CreatedAt time.Time `json:"created_at"`
	// Secret is in no view. Tokens for the volume are made with it.
	Secret string `json:"secret"`

	// Content is zero in the fork that a sandbox's fork has got, until that saves it.
	Content Content `json:"content,omitzero"`
	// Writer is the sandbox that has it, and alone may replace Content. Served says that this is its server.
	Writer string `json:"writer,omitempty"`
	Served bool   `json:"served,omitempty"`
}

// A Content is a volume at one instant: a snapshot that has only a disk.
type Content struct {
	ID    string    `json:"id"`
	Taken time.Time `json:"taken"`
	Bytes int64     `json:"bytes"`
	// Node has made it, and alone has it unless it is Uploaded.
	Node     string `json:"node"`
	Uploaded bool   `json:"uploaded,omitempty"`
	// Unsynced is as in a snapshot's manifest.
	Unsynced bool `json:"unsynced,omitempty"`
	// Like is the content that it was forked from, which has the same file.
	Like string `json:"like,omitempty"`
	// By is the sandbox that saved it, after so many Moves.
	By    string `json:"by,omitempty"`
	Moves uint64 `json:"moves,omitempty"`
}

// A Mount is a volume in a sandbox.
type Mount struct {
	api.Mount
	ID     string `json:"id"`
	Shared bool   `json:"shared,omitempty"`
	// Index counts the sandbox's shared volumes, or else is that of a bay.
	Index     int   `json:"index"`
	SizeBytes int64 `json:"size_bytes"`
	// Content is what the bay was loaded with.
	Content string `json:"content,omitempty"`
}

// Bay is the drive of a mount that is not shared.
func (m Mount) Bay() vmm.Drive { return vmm.Bays[m.Index] }

// Writes reports that the sandbox has the volume's disk, and may change it.
func (m Mount) Writes() bool { return !m.Shared && !m.ReadOnly }

// WritesVolumes reports that any of the sandbox's mounts Writes.
func (s *Sandbox) WritesVolumes() bool { return slices.ContainsFunc(s.Mounts, Mount.Writes) }

// Footprint is the size that the sandbox is promised of its host, with the volumes that it writes.
func (s *Sandbox) Footprint() api.Size {
	size := s.Size
	for _, m := range s.Mounts {
		if m.Writes() {
			size.DiskBytes += m.SizeBytes
		}
	}
	return size
}

// A VolumeCopy is what a node has of a volume, or may have left in the store.
type VolumeCopy struct {
	// Volume is the record as the node last knew it, but for its writer.
	Volume
	// Contents are noted before they are made or fetched, and until they are deleted.
	Contents []string `json:"contents,omitempty"`
	// Unstored means that the node has moved to a store that may lack the volume.
	Unstored bool `json:"unstored,omitempty"`
}

var volumesBucket = []byte("volumes")

// VolumeCopies lists them.
func (db *DB) VolumeCopies() ([]*VolumeCopy, error) { return all[VolumeCopy](db, volumesBucket) }

// SaveVolumeCopy writes one, or with nil removes that of an id. It also sets the level of its subject, and
// appends events.
func (db *DB) SaveVolumeCopy(id string, c *VolumeCopy, subject Subject, level Level, events ...api.Event) error {
	return db.updateUsage(func(tx *bbolt.Tx) error {
		bucket, err := tx.CreateBucketIfNotExists(volumesBucket)
		if err == nil && c == nil {
			err = bucket.Delete([]byte(id))
		} else if err == nil {
			err = put(tx, volumesBucket, id, c)
		}
		if err == nil {
			err = db.meter(tx, subject, level, nil)
		}
		if err != nil {
			return err
		}
		return db.appendEvents(tx, subject.Tenant, events, db.posterFor(tx, subject.Tenant))
	})
}

// UnstoreVolumes marks all copies as Unstored.
func (db *DB) UnstoreVolumes() error {
	return db.update(func(tx *bbolt.Tx) error {
		copies, err := readAll[VolumeCopy](tx, volumesBucket)
		for _, c := range copies {
			if c.Unstored = true; err == nil {
				err = put(tx, volumesBucket, c.ID, c)
			}
		}
		return err
	})
}

// BeyondRelease1 names all that release 1 could not use: volumes, and whatever can take one or grow.
func (db *DB) BeyondRelease1() (names []string, err error) {
	volumes, volumesErr := db.VolumeCopies()
	for _, v := range volumes {
		names = append(names, "the volume "+v.Name)
	}
	sandboxes, sandboxesErr := db.Sandboxes()
	for _, s := range sandboxes {
		if !s.Hardware.Fixed() {
			names = append(names, "the sandbox "+s.ID)
		}
	}
	builds, err := db.Builds()
	for _, t := range builds {
		// Each release bakes its own of that.
		if t.Image != ShippedImage && slices.ContainsFunc(t.Bakes, func(b Bake) bool { return !b.Hardware.Fixed() }) {
			names = append(names, "the template "+t.Name)
		}
	}
	return names, errors.Join(err, volumesErr, sandboxesErr)
}
