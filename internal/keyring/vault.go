package keyring

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
)

const (
	vaultKind = "vault"
	// wrappedKind starts the ID of a data key that is random, and not derived from an HMAC.
	wrappedKind = vaultKind + "-wrapped"
	// vaultLease is how long a key from Vault is used without its word, and so how long a
	// revocation or rotation there takes to reach a node. It is renewed from halfway, so
	// that a short outage fails nothing.
	vaultLease   = time.Minute
	vaultTimeout = 10 * time.Second
)

// VaultConfig names a key of Vault's transit engine.
type VaultConfig struct {
	// Address is VAULT_ADDR by default.
	Address string `toml:"address"`
	// Mount is "transit" by default.
	Mount string `toml:"mount"`
	Key   string `toml:"key"`
	// TokenFile is read for each request, so Vault Agent may renew it. Without
	// it, the token is VAULT_TOKEN.
	TokenFile string `toml:"token_file"`
	Namespace string `toml:"namespace"`
	// CAFile holds PEM certificates to trust beside the system's.
	CAFile string `toml:"ca_file"`
}

// A vault gives a tenant a random data key for each version of its transit key, and keeps
// them wrapped by that. A tenant that cannot have a first one yet gets a derived key, which
// Rewrap wraps later.
type vault struct {
	transit transit
	wrapped *wrappedStore
	now     func() time.Time
	flight  singleflight.Group
	leases  sync.Map // a key's ID, or "" for the one to write with → lease
}

type lease struct {
	key   *Key
	asked time.Time
}

func newVault(tenant string, config VaultConfig, home Home) (*vault, error) {
	config.Mount = cmp.Or(config.Mount, "transit")
	client, err := NewVaultClient(config)
	if config.Key == "" {
		err = errors.Join(err, errors.New("set vault.key to the name of a transit key"))
	}
	if err != nil {
		return nil, err
	}
	return &vault{transit: transit{client, tenant}, wrapped: &wrappedStore{Home: home, tenant: tenant}, now: time.Now}, nil
}

func (v *vault) key(ctx context.Context, id string) (*Key, error) {
	if id != "" && !strings.HasPrefix(id, vaultKind) {
		return nil, wrongKey(id)
	}
	// Others may be waiting for the answer, so one caller cannot cancel it.
	answer := v.flight.DoChan(id, func() (any, error) { return v.leased(context.WithoutCancel(ctx), id) })
	select {
	case result := <-answer:
		return result.Val.(*Key), result.Err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (v *vault) leased(ctx context.Context, id string) (key *Key, err error) {
	asked := v.now()
	found, _ := v.leases.Load(id)
	held, _ := found.(lease)
	if asked.Sub(held.asked) < vaultLease/2 {
		return held.key, nil
	}
	if id == "" {
		key, err = v.current(ctx)
	} else {
		key, _, err = v.find(ctx, id)
	}
	switch {
	case err == nil:
		v.leases.Store(id, lease{key, asked})
		v.leases.Store(key.id, lease{key, asked})
	case errors.Is(err, errUnreachable) && asked.Sub(held.asked) < vaultLease:
		return held.key, nil
	default:
		v.leases.Delete(id)
	}
	return key, err
}

// prepare returns the tenant's wrapped keys, and the version by which to wrap more.
func (v *vault) prepare(ctx context.Context) (keys wrappedKeys, version int, err error) {
	if keys, err = v.wrapped.add(ctx, nil); err != nil {
		return nil, 0, err
	}
	if version, err = v.transit.latest(ctx); err == nil && len(keys) == 0 {
		err = v.wrapped.Hold()
	}
	return keys, version, err
}

func (v *vault) current(ctx context.Context) (*Key, error) {
	keys, version, err := v.prepare(ctx)
	if err != nil && keys != nil && len(keys) == 0 && !errors.Is(err, errUnreachable) {
		key, _, deriveErr := v.derive(ctx, 0)
		if deriveErr != nil {
			return nil, fmt.Errorf("%w; and for a derived key, %w", err, deriveErr)
		}
		return key, nil
	}
	if err != nil {
		return nil, err
	}
	kind := fmt.Sprintf("%s:v%d", wrappedKind, version)
	// Nodes that race make one each, and all then settle on the first.
	for _, id := range slices.Sorted(maps.Keys(keys)) {
		if !strings.HasPrefix(id, kind+":") {
			continue
		}
		if key, _, err := v.unwrap(ctx, id, keys[id]); !errors.Is(err, errUnusable) {
			return key, err
		}
	}
	secret := make([]byte, 32)
	rand.Read(secret)
	key := newKey(kind, v.transit.tenant, secret)
	ciphertext, _, err := v.transit.wrap(ctx, key.id, secret)
	if err == nil {
		_, err = v.wrapped.add(ctx, wrappedKeys{key.id: ciphertext})
	}
	if err != nil {
		return nil, err
	}
	return key, nil
}

// find asks the store last, so that what the node has a copy of opens without it.
func (v *vault) find(ctx context.Context, id string) (key *Key, secret []byte, err error) {
	ciphertext, known := v.wrapped.local(nil)[id]
	switch version, _, derived := parseVersion(id); {
	case known:
		key, secret, err = v.unwrap(ctx, id, ciphertext)
	case derived:
		if key, secret, err = v.derive(ctx, version); err == nil && key.id != id {
			key, err = nil, wrongKey(id)
		}
	default:
		err = fmt.Errorf("the key is missing: %s in the store lacks the data key %.64q; put back a copy of it", v.wrapped.object(), id)
	}
	if err == nil || errors.Is(err, errUnreachable) {
		return key, secret, err
	}
	stored, _, storeErr := v.wrapped.fetch(ctx)
	if stored[id] == "" || stored[id] == ciphertext {
		return nil, nil, cmp.Or(storeErr, err)
	}
	v.wrapped.local(stored)
	return v.unwrap(ctx, id, stored[id])
}

func (v *vault) unwrap(ctx context.Context, id, ciphertext string) (*Key, []byte, error) {
	secret, err := v.transit.decrypt(ctx, id, ciphertext)
	if err != nil {
		return nil, nil, err
	}
	key := newKey(id[:max(strings.LastIndexByte(id, ':'), 0)], v.transit.tenant, secret)
	if key.id != id {
		return nil, nil, wrongKey(id)
	}
	return key, secret, nil
}

func (v *vault) derive(ctx context.Context, version int) (*Key, []byte, error) {
	secret, version, err := v.transit.derive(ctx, version)
	if err != nil {
		return nil, nil, err
	}
	return newKey(fmt.Sprintf("%s:v%d", vaultKind, version), v.transit.tenant, secret), secret, nil
}
