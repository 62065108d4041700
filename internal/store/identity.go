package store

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
)

const (
	// identityObject tells a store from an empty folder or prefix, and from other stores.
	identityObject = "identity"
	identityFormat = 1
)

type identity struct {
	Format int    `json:"format"`
	ID     string `json:"id"`
}

// Missing reports that an object is not there, or that the store's whole folder is not.
func Missing(err error) bool { return errors.Is(err, ErrNotFound) || errors.Is(err, fs.ErrNotExist) }

// readIdentity returns "" if the store has none, or only a damaged one.
func readIdentity(ctx context.Context, s Store) (string, Version, error) {
	content, version, err := s.Get(ctx, identityObject)
	if err != nil && !Missing(err) {
		return "", Absent, err
	}
	var found identity
	_ = json.Unmarshal(content, &found)
	if found.Format > identityFormat {
		return "", Absent, fmt.Errorf("%w: its %s has format %d and this Kiln reads up to %d; upgrade Kiln", ErrUnavailable, identityObject, found.Format, identityFormat)
	}
	return found.ID, version, nil
}

// Mark returns a store's identity, and first gives it one if it has none.
func Mark(ctx context.Context, s Store) (string, error) {
	id, version, err := readIdentity(ctx, s)
	if err != nil || id != "" {
		return id, err
	}
	content, err := json.Marshal(identity{identityFormat, rand.Text()})
	if err != nil {
		return "", err
	}
	if _, err := s.PutIf(ctx, identityObject, content, version); err != nil && !errors.Is(err, ErrConflict) {
		return "", err
	}
	// Another node may have been first.
	if id, _, err = readIdentity(ctx, s); err == nil && id == "" {
		err = fmt.Errorf("%w: it has lost the %s that was just written", ErrUnavailable, identityObject)
	}
	return id, err
}
