// Package seal keeps small objects of the store secret and genuine, with a tenant's key or, where
// there is none, a key file of the node's.
package seal

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"sync"

	"filippo.io/age"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/keyring"
)

// format is the version of an object's encoding.
const format = 1

// An object is what the store holds: boxes by name, as JSON.
type object struct {
	Format int            `json:"format"`
	Boxes  map[string]Box `json:"boxes"`
}

// A Box has a part that anyone may read, and a sealed part that authenticates it.
type Box struct {
	Public json.RawMessage `json:"public"`
	Key    string          `json:"key"`
	// NodeKey means that Key is from the node's key file, not the tenant's own.
	NodeKey bool   `json:"node_key,omitempty"`
	Sealed  []byte `json:"sealed"`
}

// Encode makes an object of boxes.
func Encode(boxes map[string]Box) ([]byte, error) {
	return json.Marshal(object{format, boxes})
}

// Decode undoes Encode. key names the object in errors.
func Decode(key string, content []byte) (map[string]Box, error) {
	var o object
	err := json.Unmarshal(content, &o)
	switch {
	case o.Format > format:
		return nil, api.Errorf(api.CodeSecretUnavailable, "%s in the store has format %d and this Kiln reads up to %d; upgrade Kiln", key, o.Format, format)
	case err != nil || o.Format < 1:
		return nil, Damaged(key)
	}
	return o.Boxes, nil
}

// Damaged is the error for an object that cannot be read.
func Damaged(key string) error {
	return api.Errorf(api.CodeSecretUnavailable, "%s in the store is damaged; the operator must restore or delete it", key)
}

// A Sealer uses the tenant's key, or the node's key file for a tenant with none. What is
// the whole fleet's has the tenant "".
type Sealer struct {
	Tenants *keyring.Keyring
	// File is an age identity. With Generate it is made when it is first needed.
	File     string
	Generate bool

	generating sync.Mutex
}

func (s *Sealer) current(ctx context.Context, tenant string) (key *keyring.Key, nodeKey bool, err error) {
	if s.Tenants.Has(tenant) {
		key, err = s.Tenants.Current(ctx, tenant)
		return key, false, err
	}
	s.generating.Lock()
	defer s.generating.Unlock()
	if _, err := os.Stat(s.File); s.Generate && errors.Is(err, os.ErrNotExist) {
		identity, err := age.GenerateX25519Identity()
		if err == nil {
			err = durable.WriteFile(s.File, []byte(identity.String()+"\n"), 0o600)
		}
		if err != nil {
			return nil, true, fmt.Errorf("make a key for secrets: %w", err)
		}
	}
	keys, err := keyring.FromFile(s.File, tenant)
	if err != nil {
		return nil, true, api.Errorf(api.CodeKeyUnavailable, "secrets.key_file: %v", err)
	}
	return keys[0], true, nil
}

// Seal makes a box that opens only under the same name and for the same tenant.
func (s *Sealer) Seal(ctx context.Context, tenant, name string, public any, content []byte) (Box, error) {
	label, err := json.Marshal(public)
	if err != nil {
		return Box{}, err
	}
	key, nodeKey, err := s.current(ctx, tenant)
	if err != nil {
		return Box{}, err
	}
	return Box{Public: label, Key: key.ID(), NodeKey: nodeKey, Sealed: key.Seal(nil, name, label, content)}, nil
}

// ErrForeignKey marks a box that another node sealed with a key file of its own.
var ErrForeignKey = api.Errorf(api.CodeKeyUnavailable,
	"it is sealed with a key file that this node does not have; nodes that share a store need the same secrets.key_file, or a key for the tenant")

func (s *Sealer) find(ctx context.Context, tenant string, b Box) (*keyring.Key, error) {
	if b.Key == keyring.ClearID {
		return nil, api.Errorf(api.CodeSecretUnavailable, "it is not sealed, so Kiln did not write it")
	}
	if !b.NodeKey {
		return s.Tenants.Find(ctx, tenant, b.Key)
	}
	keys, _ := keyring.FromFile(s.File, tenant)
	for _, key := range keys {
		if key.ID() == b.Key {
			return key, nil
		}
	}
	return nil, ErrForeignKey
}

// Open undoes Seal.
func (s *Sealer) Open(ctx context.Context, tenant, name string, b Box) ([]byte, error) {
	key, err := s.find(ctx, tenant, b)
	if err != nil {
		return nil, err
	}
	content, err := key.Open(name, b.Public, b.Sealed)
	if err != nil {
		return nil, Damaged(name)
	}
	return content, nil
}

// Reseal brings a box under the present key. It leaves alone one that it cannot open.
func (s *Sealer) Reseal(ctx context.Context, tenant, name string, b Box) (_ Box, changed bool, err error) {
	key, _, err := s.current(ctx, tenant)
	if err != nil || key.ID() == b.Key {
		return b, false, err
	}
	content, err := s.Open(ctx, tenant, name, b)
	if err != nil {
		return b, false, nil
	}
	b, err = s.Seal(ctx, tenant, name, b.Public, content)
	return b, err == nil, err
}
