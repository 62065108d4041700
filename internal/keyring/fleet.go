package keyring

import (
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

// The errors of AgreeOnFleetKey for a node that has a key already.
var (
	ErrNoFleetKey    = errors.New("the store has no " + fleetObject)
	ErrOtherFleetKey = errors.New("the store is another fleet's")
)

// A FleetKey is the root of the keys that a store's nodes share. It is random, and is kept
// in the store sealed under each of their secrets, so those can change while the data
// stays as it is.
type FleetKey struct {
	root []byte
	// Sealed is for the node to keep: the key under its secrets, and their history.
	Sealed []byte
}

type sealedFleetKey struct {
	Format int               `json:"format"`
	ID     string            `json:"id"`
	Under  map[string][]byte `json:"under"` // by the fingerprint of a secret

	// A node's copy also has the fingerprints of its secrets when it last agreed with the
	// store, and of all that it has ever had first in its list.
	Agreed []string `json:"agreed,omitempty"`
	Used   []string `json:"used,omitempty"`
}

// Own returns the key of what belongs to no tenant. Its ID tells fleets apart.
func (f *FleetKey) Own() *Key { return newKey(fleetKind, "", f.root) }

// Keys implements Fleet, for a store that has had no other key.
func (f *FleetKey) Keys(context.Context) ([]*FleetKey, error) { return []*FleetKey{f}, nil }

// Encrypting implements Fleet.
func (f *FleetKey) Encrypting() bool { return false }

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
func (f *FleetKey) Reseal(secrets [][]byte) *FleetKey { return f.reseal(secrets, false) }

// reseal returns f itself if nothing has changed, so that the node need not save it again.
func (f *FleetKey) reseal(secrets [][]byte, agreed bool) *FleetKey {
	was, _ := decodeFleetKey(f.Sealed)
	next := f.seal(secrets)
	next.Agreed, next.Used = was.Agreed, was.Used
	if agreed {
		next.Agreed = next.fingerprints()
	}
	if first := wrapper(secrets[0]).ID(); !slices.Contains(next.Used, first) {
		next.Used = append(next.Used, first)
	}
	if slices.Equal(was.fingerprints(), next.fingerprints()) && slices.Equal(was.Agreed, next.Agreed) && len(was.Used) == len(next.Used) {
		return f
	}
	return &FleetKey{f.root, must(json.Marshal(next))}
}

func (s sealedFleetKey) fingerprints() []string { return slices.Sorted(maps.Keys(s.Under)) }

func decodeFleetKey(sealed []byte) (s sealedFleetKey, err error) {
	switch err := json.Unmarshal(sealed, &s); {
	case s.Format > fleetFormat:
		return s, fmt.Errorf("%s has format %d and this Kiln reads up to %d; upgrade Kiln", fleetObject, s.Format, fleetFormat)
	case err != nil || s.ID == "" || s.Under == nil:
		return s, fmt.Errorf("%s in the store is damaged; put back a copy of it", fleetObject)
	}
	if s.Agreed == nil {
		s.Agreed = s.fingerprints()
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
		if root, err := key.Open(fleetObject, []byte(s.ID), s.Under[key.ID()]); err == nil && newKey(fleetKind, "", root).ID() == s.ID {
			return &FleetKey{root, sealed}, nil
		}
	}
	return nil, errors.New("the store belongs to a fleet with another secret; set cluster.secret_file or KILN_CLUSTER_SECRET as its nodes have it, or name another store")
}

// HasFleetKey reports whether a store has been given its key.
func HasFleetKey(ctx context.Context, objects store.Store) (bool, error) {
	_, _, err := objects.Get(ctx, fleetObject)
	if errors.Is(err, store.ErrNotFound) {
		return false, nil
	}
	return err == nil, err
}

// Offer makes f the key of a store, unless that has one.
func (f *FleetKey) Offer(ctx context.Context, objects store.Store, secrets [][]byte) error {
	_, err := objects.PutIf(ctx, fleetObject, must(json.Marshal(f.seal(secrets))), store.Absent)
	if errors.Is(err, store.ErrConflict) {
		return nil
	}
	return err
}

// AgreeOnFleetKey returns the store's key, which the first node makes. kept is the Sealed
// that this node last got, if any.
//
// The store's copy follows the changes that this node has seen in its own secrets, and
// not its list as it stands. So a node that has missed a rotation cannot undo it.
func AgreeOnFleetKey(ctx context.Context, objects store.Store, secrets [][]byte, kept []byte) (*FleetKey, error) {
	for {
		content, version, err := objects.Get(ctx, fleetObject)
		switch absent := errors.Is(err, store.ErrNotFound); {
		case absent && kept != nil:
			return nil, ErrNoFleetKey
		case absent:
			f := &FleetKey{root: make([]byte, 32)}
			rand.Read(f.root)
			if err := f.Offer(ctx, objects, secrets); err != nil {
				return nil, err
			}
			continue
		case err != nil:
			return nil, err
		}
		stored, err := decodeFleetKey(content)
		if err != nil {
			return nil, err
		}
		f, err := chooseFleetKey(stored.ID, content, secrets, kept)
		if err != nil {
			return nil, err
		}
		if next, changed := f.follow(stored, secrets); changed {
			_, err = objects.PutIf(ctx, fleetObject, must(json.Marshal(next)), version)
		}
		if err == nil {
			return f.reseal(secrets, true), nil
		}
		if !errors.Is(err, store.ErrConflict) {
			return nil, err
		}
	}
}

// chooseFleetKey returns the store's key, with the node's history.
func chooseFleetKey(id string, stored []byte, secrets [][]byte, kept []byte) (*FleetKey, error) {
	if ours, _ := decodeFleetKey(kept); kept != nil && ours.ID != id {
		return nil, ErrOtherFleetKey
	}
	f, err := OpenFleetKey(stored, secrets)
	if err != nil && kept != nil {
		f, err = OpenFleetKey(kept, secrets)
	}
	if err != nil {
		return nil, err
	}
	if f.Sealed = kept; kept == nil {
		return f.reseal(secrets, true), nil
	}
	return f, nil
}

// follow takes out of the store's copy the secrets that this node has given up, and adds
// those that it has gained.
func (f *FleetKey) follow(stored sealedFleetKey, secrets [][]byte) (next sealedFleetKey, changed bool) {
	history, _ := decodeFleetKey(f.Sealed)
	own := f.seal(secrets)
	next = sealedFleetKey{Format: fleetFormat, ID: stored.ID, Under: maps.Clone(stored.Under)}
	for _, had := range slices.Concat(history.Agreed, history.Used) {
		if own.Under[had] == nil {
			delete(next.Under, had)
		}
	}
	retires := len(next.Under) < len(stored.Under)
	for secret, sealed := range own.Under {
		// Whoever takes one out leaves all of its own, so that some secret always opens it.
		if retires || !slices.Contains(history.Agreed, secret) {
			next.Under[secret] = sealed
		}
	}
	return next, !slices.Equal(next.fingerprints(), stored.fingerprints())
}
