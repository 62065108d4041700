package secret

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

// format is the version of both objects' encoding.
const format = 1

// An object is what the store holds: boxes by name, as JSON.
type object struct {
	Format int            `json:"format"`
	Boxes  map[string]box `json:"boxes"`
}

// A box has a part that anyone may read, and a sealed part that authenticates it.
type box struct {
	Public json.RawMessage `json:"public"`
	Key    string          `json:"key"`
	// NodeKey means that Key is from the node's key file, not the tenant's own.
	NodeKey bool   `json:"node_key,omitempty"`
	Sealed  []byte `json:"sealed"`
}

func encodeObject(boxes map[string]box) ([]byte, error) {
	return json.Marshal(object{format, boxes})
}

func decodeObject(key string, content []byte) (map[string]box, error) {
	var o object
	err := json.Unmarshal(content, &o)
	switch {
	case o.Format > format:
		return nil, api.Errorf(api.CodeSecretUnavailable, "%s in the store has format %d and this Kiln reads up to %d; upgrade Kiln", key, o.Format, format)
	case err != nil || o.Format < 1:
		return nil, damaged(key)
	}
	return o.Boxes, nil
}

func damaged(key string) error {
	return api.Errorf(api.CodeSecretUnavailable, "%s in the store is damaged; the operator must restore or delete it", key)
}

// A sealer uses the tenant's key, or the node's key file for a tenant with none.
type sealer struct {
	tenants  *keyring.Keyring
	file     string
	generate bool

	generating sync.Mutex
}

func (s *sealer) current(ctx context.Context, tenant string) (key *keyring.Key, nodeKey bool, err error) {
	if s.tenants.Has(tenant) {
		key, err = s.tenants.Current(ctx, tenant)
		return key, false, err
	}
	s.generating.Lock()
	defer s.generating.Unlock()
	if _, err := os.Stat(s.file); s.generate && errors.Is(err, os.ErrNotExist) {
		identity, err := age.GenerateX25519Identity()
		if err == nil {
			err = durable.WriteFile(s.file, []byte(identity.String()+"\n"), 0o600)
		}
		if err != nil {
			return nil, true, fmt.Errorf("make a key for secrets: %w", err)
		}
	}
	keys, err := keyring.FromFile(s.file, tenant)
	if err != nil {
		return nil, true, api.Errorf(api.CodeKeyUnavailable, "secrets.key_file: %v", err)
	}
	return keys[0], true, nil
}

// seal makes a box that opens only under the same name and for the same tenant.
func (s *sealer) seal(ctx context.Context, tenant, name string, public any, content []byte) (box, error) {
	label, err := json.Marshal(public)
	if err != nil {
		return box{}, err
	}
	key, nodeKey, err := s.current(ctx, tenant)
	if err != nil {
		return box{}, err
	}
	return box{Public: label, Key: key.ID(), NodeKey: nodeKey, Sealed: key.Seal(nil, name, label, content)}, nil
}

// errForeignKey marks a box that another node sealed with a key file of its own.
var errForeignKey = api.Errorf(api.CodeKeyUnavailable,
	"it is sealed with a key file that this node does not have; nodes that share a store need the same secrets.key_file, or a key for the tenant")

func (s *sealer) find(ctx context.Context, tenant string, b box) (*keyring.Key, error) {
	if b.Key == keyring.ClearID {
		return nil, api.Errorf(api.CodeSecretUnavailable, "it is not sealed, so Kiln did not write it")
	}
	if !b.NodeKey {
		return s.tenants.Find(ctx, tenant, b.Key)
	}
	keys, _ := keyring.FromFile(s.file, tenant)
	for _, key := range keys {
		if key.ID() == b.Key {
			return key, nil
		}
	}
	return nil, errForeignKey
}

func (s *sealer) open(ctx context.Context, tenant, name string, b box) ([]byte, error) {
	key, err := s.find(ctx, tenant, b)
	if err != nil {
		return nil, err
	}
	content, err := key.Open(name, b.Public, b.Sealed)
	if err != nil {
		return nil, damaged(name)
	}
	return content, nil
}

// reseal brings a box under the present key. It leaves alone one that it cannot open.
func (s *sealer) reseal(ctx context.Context, tenant, name string, b box) (_ box, changed bool, err error) {
	key, _, err := s.current(ctx, tenant)
	if err != nil || key.ID() == b.Key {
		return b, false, err
	}
	content, err := s.open(ctx, tenant, name, b)
	if err != nil {
		return b, false, nil
	}
	b, err = s.seal(ctx, tenant, name, b.Public, content)
	return b, err == nil, err
}
