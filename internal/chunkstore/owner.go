package chunkstore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"

	"github.com/kilnvm/kiln/internal/store"
)

// Ownership says which node may run a sandbox. With a key, every field is
// authenticated, and Record is also encrypted.
type Ownership struct {
	Tenant, Node string
	// Epoch and State ("running", "paused" or "deleted") are the node's to interpret.
	Epoch uint64
	State string
	// Term is that of the node's lease at the time of writing, or 0 outside a fleet.
	Term uint64
	// Record is the node's own description of the sandbox.
	Record []byte

	// version and counter are those of the object that was last read or written.
	version store.Version
	counter uint64
}

type ownerHeader struct {
	stamp
	Node    string `json:"node"`
	Epoch   uint64 `json:"epoch"`
	State   string `json:"state"`
	Term    uint64 `json:"term,omitempty"`
	Counter uint64 `json:"counter"`
	// Nonce keeps versions apart even if the object is deleted and made again.
	Nonce string `json:"nonce"`
}

// sameAs reports that two records say the same, whatever their versions.
func (o *Ownership) sameAs(other *Ownership) bool {
	return o.Node == other.Node && o.Epoch == other.Epoch && o.State == other.State && o.Term == other.Term && bytes.Equal(o.Record, other.Record)
}

// Owner reads a sandbox's ownership, or returns store.ErrNotFound.
func (cs *Store) Owner(ctx context.Context, tenant, sandbox string) (*Ownership, error) {
	if err := checkNames(tenant, sandbox); err != nil {
		return nil, err
	}
	object := objectKey(tenant, ownersFolder, sandbox)
	data, version, err := cs.store.Get(ctx, object)
	if err != nil {
		return nil, err
	}
	var h ownerHeader
	e, err := unwrap(object, data, &h)
	if err != nil {
		return nil, err
	}
	key, err := cs.keys.Find(ctx, tenant, h.Key)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", object, err)
	}
	body, err := e.open(key)
	if err != nil {
		return nil, err
	}
	return &Ownership{Tenant: tenant, Node: h.Node, Epoch: h.Epoch, State: h.State, Term: h.Term, Record: body, version: version, counter: h.Counter}, nil
}

// SetOwner writes o if the stored ownership is still the one that o was read or
// last written as, or absent for a fresh o, and otherwise returns
// store.ErrConflict. On success o is ready for its next write.
//
// After store.ErrUnavailable the write may have taken effect. Calling again, with
// the same o or an equal one, then succeeds: the same step from the same version
// by the same node is the same write.
func (cs *Store) SetOwner(ctx context.Context, sandbox string, o *Ownership) error {
	if err := checkNames(o.Tenant, sandbox); err != nil {
		return err
	}
	key, err := cs.keys.Current(ctx, o.Tenant)
	if err != nil {
		return err
	}
	object := objectKey(o.Tenant, ownersFolder, sandbox)
	header := ownerHeader{stamp{format, key.ID()}, o.Node, o.Epoch, o.State, o.Term, o.counter + 1, randomName()}
	version, err := cs.store.PutIf(ctx, object, wrap(object, header, key, o.Record), o.version)
	if errors.Is(err, store.ErrConflict) {
		switch current, readErr := cs.Owner(ctx, o.Tenant, sandbox); {
		case errors.Is(readErr, store.ErrNotFound):
		case readErr != nil:
			return readErr
		case current.counter == o.counter+1 && current.sameAs(o):
			version, err = current.version, nil
		}
	}
	if err == nil {
		o.version, o.counter = version, o.counter+1
	}
	return err
}

// OwnersUnder lists, in order, the names of a tenant's ownership records that start with a prefix.
func (cs *Store) OwnersUnder(ctx context.Context, tenant, prefix string) (names []string, err error) {
	if err := checkNames(tenant, prefix); err != nil {
		return nil, err
	}
	objects, err := cs.store.List(ctx, objectKey(tenant, ownersFolder, prefix))
	for _, object := range objects {
		names = append(names, path.Base(object.Key))
	}
	slices.Sort(names)
	return names, err
}

// DeleteOwner removes a sandbox's ownership, whoever holds it. It needs no key.
func (cs *Store) DeleteOwner(ctx context.Context, tenant, sandbox string) error {
	if err := checkNames(tenant, sandbox); err != nil {
		return err
	}
	return cs.store.Delete(ctx, objectKey(tenant, ownersFolder, sandbox))
}
