package keyring

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"sync"

	"github.com/kilnvm/kiln/internal/store"
)

const wrappedFormat = 1

// wrappedKeys holds the ciphertexts of a tenant's data keys, by their IDs.
type wrappedKeys map[string]string

type wrappedObject struct {
	Format int         `json:"format"`
	Keys   wrappedKeys `json:"keys"`
}

// merge takes the keys that w lacks, or has under an older version of the key in the KMS.
func (w wrappedKeys) merge(other wrappedKeys) (changed bool) {
	for id, ciphertext := range other {
		if versionOf(ciphertext) > versionOf(w[id]) {
			w[id], changed = ciphertext, true
		}
	}
	return changed
}

// A wrappedStore keeps one tenant's wrapped keys in the store, and a copy on the node. The
// copy opens secrets while the store is down, and puts back what the store has lost.
type wrappedStore struct {
	Home
	kind, tenant string

	mu sync.Mutex // guards the copy
}

func (s *wrappedStore) object() string { return "tenants/" + s.tenant + "/" + s.kind + "-keys" }

func (s *wrappedStore) decode(content []byte) (wrappedKeys, error) {
	var o wrappedObject
	switch err := json.Unmarshal(content, &o); {
	case content == nil:
		return wrappedKeys{}, nil
	case o.Format > wrappedFormat:
		return nil, fmt.Errorf("%s has format %d and this Kiln reads up to %d; upgrade Kiln", s.object(), o.Format, wrappedFormat)
	case err != nil || o.Keys == nil:
		return nil, fmt.Errorf("%s in the store is damaged; put back a copy of it, or delete it and the nodes write back theirs", s.object())
	}
	return o.Keys, nil
}

func (w wrappedKeys) encode() []byte { return must(json.Marshal(wrappedObject{wrappedFormat, w})) }

// local adds news to the node's copy, and returns the whole.
func (s *wrappedStore) local(news wrappedKeys) wrappedKeys {
	s.mu.Lock()
	defer s.mu.Unlock()
	keys, err := s.decode(s.Copies.Read(s.tenant))
	if err != nil {
		keys = wrappedKeys{}
	}
	if keys.merge(news) {
		_ = s.Copies.Write(s.tenant, keys.encode()) // on a full disk, the store's still serve
	}
	return keys
}

func (s *wrappedStore) fetch(ctx context.Context) (wrappedKeys, store.Version, error) {
	content, version, err := s.Store.Get(ctx, s.object())
	if err != nil && !errors.Is(err, store.ErrNotFound) {
		return nil, version, err
	}
	keys, err := s.decode(content)
	return keys, version, err
}

// add leaves the store with news and with all of the node's copy, and returns the whole.
func (s *wrappedStore) add(ctx context.Context, news wrappedKeys) (wrappedKeys, error) {
	for {
		stored, version, err := s.fetch(ctx)
		if err != nil {
			return nil, err
		}
		all := s.local(stored)
		all.merge(news)
		if !maps.Clone(stored).merge(all) {
			return all, nil
		}
		if _, err = s.Store.PutIf(ctx, s.object(), all.encode(), version); err == nil {
			return s.local(all), nil
		}
		if !errors.Is(err, store.ErrConflict) {
			return nil, err
		}
	}
}
