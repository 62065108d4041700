package keyring

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/kilnvm/kiln/internal/store"
)

const (
	fleetKind   = "fleet"
	fleetObject = "fleet/key"
	fleetFormat = 1
)

// A FleetKey is the root of the keys that a fleet's nodes share. It is random, and is kept
// in the store sealed under each of the fleet's secrets, so those can change while the
// data stays as it is.
type FleetKey struct {
	root []byte
	// Sealed is what the store has, for a node to keep a copy of.
	Sealed []byte
}

type sealedFleetKey struct {
	Format int               `json:"format"`
	ID     string            `json:"id"`
	Under  map[string][]byte `json:"under"` // by the fingerprint of a secret
}

// Own returns the key of what belongs to no tenant. Its ID tells fleets apart.
func (f *FleetKey) Own() *Key { return newKey(fleetKind, "", f.root) }

func wrapper(secret []byte) *Key { return newKey("secret", fleetObject, secret) }

func (f *FleetKey) seal(secrets [][]byte) sealedFleetKey {
	s := sealedFleetKey{Format: fleetFormat, ID: f.Own().ID(), Under: map[string][]byte{}}
	for _, secret := range secrets {
		key := wrapper(secret)
		s.Under[key.ID()] = key.Seal(nil, fleetObject, []byte(s.ID), f.root)
	}
	return s
}

// Reseal returns the key with its Sealed under just the given secrets.
func (f *FleetKey) Reseal(secrets [][]byte) *FleetKey {
	return &FleetKey{f.root, must(json.Marshal(f.seal(secrets)))}
}

func decodeFleetKey(sealed []byte) (s sealedFleetKey, err error) {
	switch err := json.Unmarshal(sealed, &s); {
	case s.Format > fleetFormat:
		return s, fmt.Errorf("%s has format %d and this Kiln reads up to %d; upgrade Kiln", fleetObject, s.Format, fleetFormat)
	case err != nil || s.ID == "":
		return s, fmt.Errorf("%s in the store is damaged; put back a copy of it", fleetObject)
	}
	return s, nil
}

// OpenFleetKey opens a Sealed with any one of the secrets that it is under.
func OpenFleetKey(sealed []byte, secrets [][]byte) (*FleetKey, error) {
	s, err := decodeFleetKey(sealed)
	if err != nil {
		return nil, err
	}
	for _, secret := range secrets {
		key := wrapper(secret)
		if root, err := key.Open(fleetObject, []byte(s.ID), s.Under[key.ID()]); err == nil {
			return &FleetKey{root, sealed}, nil
		}
	}
	return nil, errors.New("the store belongs to a fleet with another secret; set KILN_CLUSTER_SECRET as its nodes have it, or name another store")
}

// AgreeOnFleetKey returns the store's key, which the first node makes, and leaves it
// sealed under just the given secrets. kept is the Sealed of this node's last start, if any.
func AgreeOnFleetKey(ctx context.Context, objects store.Store, secrets [][]byte, kept []byte) (*FleetKey, error) {
	for {
		content, version, err := objects.Get(ctx, fleetObject)
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			return nil, err
		}
		f, err := chooseFleetKey(content, secrets, kept)
		if err != nil {
			return nil, err
		}
		had, _ := decodeFleetKey(content)
		next := f.seal(secrets)
		if bytes.Equal(f.Sealed, content) && slices.Equal(slices.Sorted(maps.Keys(had.Under)), slices.Sorted(maps.Keys(next.Under))) {
			return f, nil
		}
		f = f.Reseal(secrets)
		if _, err := objects.PutIf(ctx, fleetObject, f.Sealed, version); !errors.Is(err, store.ErrConflict) {
			return f, err
		}
	}
}

func chooseFleetKey(stored []byte, secrets [][]byte, kept []byte) (*FleetKey, error) {
	const remedy = "name the store that it had, or start it with an empty data folder"
	switch {
	case stored == nil && kept == nil:
		f := &FleetKey{root: make([]byte, 32)}
		rand.Read(f.root)
		return f, nil
	case stored == nil:
		return nil, fmt.Errorf("this node has been in a fleet, and the store has no %s; %s", fleetObject, remedy)
	case kept == nil:
		return OpenFleetKey(stored, secrets)
	}
	theirs, err := decodeFleetKey(stored)
	if err != nil {
		return nil, err
	}
	if ours, _ := decodeFleetKey(kept); ours.ID != theirs.ID {
		return nil, fmt.Errorf("this node has been in a fleet, and the store is another fleet's; %s", remedy)
	}
	// A node with an outdated list of secrets may have sealed it last.
	for _, sealed := range [][]byte{stored, kept} {
		var f *FleetKey
		if f, err = OpenFleetKey(sealed, secrets); err == nil && f.Own().ID() == theirs.ID {
			return f, nil
		}
	}
	return nil, errors.Join(fmt.Errorf("cannot open %s", fleetObject), err)
}

// JoinFleet gives each tenant that has no key one derived from f, and lets all read what
// is under theirs. It must come before any other use of k.
func (k *Keyring) JoinFleet(f *FleetKey) { k.fleet = f }

func (k *Keyring) fleetKeys(tenant string) tenantKeys {
	return tenantKeys{source: identities{newKey(fleetKind, tenant, k.fleet.root)}}
}
