package chunkstore

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
)

// The states of a record. It never goes back to an earlier one.
const (
	uploading = "uploading"
	stored    = "stored"
	deleted   = "deleted"
)

// A record is the state of one attempt to upload a snapshot. Its name ends with
// the attempt's, which is random and also starts the names of the attempt's data.
// As no name is ever used twice, removing an object needs no condition.
type record struct {
	stamp
	State string `json:"state"`
	// Beat counts the writes, each of which shows that the upload is alive.
	Beat int `json:"beat,omitempty"`
	// Packs are the packs that the record pins. While it is uploading, it also
	// pins all the data of its own attempt.
	Packs []string `json:"packs,omitempty"`

	envelope envelope
	version  store.Version
}

func randomName() string { return strings.ToLower(rand.Text()) }

// attemptOf returns the attempt to which a record's object belongs.
func attemptOf(object string) string { return object[strings.LastIndexByte(object, '.')+1:] }

func manifestName(attempt string) string { return attempt + ".manifest" }

func tombstone(object string) []byte {
	return wrap(object, record{stamp: stamp{Format: format}, State: deleted}, nil, nil)
}

// listRecords returns the objects of all attempts at one snapshot.
func (cs *Store) listRecords(ctx context.Context, tenant, id string) ([]string, error) {
	if err := checkNames(tenant, id); err != nil {
		return nil, err
	}
	prefix := objectKey(tenant, recordsFolder, id+".")
	listed, err := cs.store.List(ctx, prefix)
	var objects []string
	for _, object := range listed {
		// An id may have dots, so the prefix also matches longer ids.
		if object.Key == prefix+attemptOf(object.Key) {
			objects = append(objects, object.Key)
		}
	}
	return objects, err
}

// readRecord returns a record that has been removed as a deleted one.
func (cs *Store) readRecord(ctx context.Context, object string) (*record, error) {
	data, version, err := cs.store.Get(ctx, object)
	if errors.Is(err, store.ErrNotFound) {
		return &record{State: deleted}, nil
	}
	if err != nil {
		return nil, err
	}
	r := &record{version: version}
	if r.envelope, err = unwrap(object, data, r); err != nil {
		return nil, err
	}
	if r.State != uploading && r.State != stored && r.State != deleted {
		return nil, damaged(object, fmt.Errorf("its state is %.20q", r.State))
	}
	return r, nil
}

// A snapshot is a stored record that has been authenticated.
type snapshot struct {
	tenant string
	object string
	packs  []string
	key    *keyring.Key
	files  []file // nil until readManifest
}

func (cs *Store) authenticate(ctx context.Context, tenant string, r *record) (*snapshot, error) {
	key, err := cs.keys.Find(ctx, tenant, r.Key)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", r.envelope.object, err)
	}
	if _, err := r.envelope.open(key); err != nil {
		return nil, err
	}
	return &snapshot{tenant: tenant, object: r.envelope.object, packs: r.Packs, key: key}, nil
}

// find returns a stored attempt at a snapshot. Uploads that raced may have left
// several, and any will do.
func (cs *Store) find(ctx context.Context, tenant, id string) (*snapshot, error) {
	objects, err := cs.listRecords(ctx, tenant, id)
	if err != nil {
		return nil, err
	}
	failure := fmt.Errorf("snapshot %s: %w", id, store.ErrNotFound)
	for _, object := range objects {
		r, err := cs.readRecord(ctx, object)
		if err == nil && r.State == stored {
			var s *snapshot
			if s, err = cs.authenticate(ctx, tenant, r); err == nil {
				return s, nil
			}
		}
		if err != nil && !unusable(err) {
			return nil, err
		}
		if err != nil {
			failure = err
		}
	}
	return nil, failure
}

// unusable tells a fault of one snapshot from a failure to ask the store.
func unusable(err error) bool {
	return errors.Is(err, store.ErrNotFound) || errors.Is(err, ErrDamaged) ||
		errors.Is(err, keyring.ErrKey) || errors.Is(err, errNewer)
}
