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
	"time"
)

// dataKeys gives a tenant a random data key for each version of its key in a KMS, and keeps
// them wrapped by that. In Vault, a tenant that cannot have a first one yet gets a derived key,
// which Rewrap wraps later.
type dataKeys struct {
	kms          KMS
	kind, tenant string
	wrapped      *wrappedStore
	leases       leases
	standing     standing
}

func newDataKeys(kms KMS, kind, tenant string, home Home) *dataKeys {
	d := &dataKeys{kms: kms, kind: kind, tenant: tenant, wrapped: &wrappedStore{Home: home, kind: kind, tenant: tenant}}
	d.leases = leases{ask: d.ask, now: time.Now, held: map[string]lease{}}
	d.standing.load(tenant, home.Copies)
	return d
}

func (d *dataKeys) key(ctx context.Context, id string) (*Key, error) {
	if id != "" && !strings.HasPrefix(id, d.kind) {
		return nil, wrongKey(id)
	}
	return d.leases.key(ctx, id)
}

func (d *dataKeys) ask(ctx context.Context, id string) (key *Key, err error) {
	if id == "" {
		return d.current(ctx)
	}
	key, _, err = d.find(ctx, id)
	return key, err
}

// prepare returns the tenant's wrapped keys, and the version by which to wrap more.
func (d *dataKeys) prepare(ctx context.Context) (keys wrappedKeys, version int, err error) {
	if keys, err = d.wrapped.add(ctx, nil); err != nil {
		return nil, 0, err
	}
	probe, err := d.wrap(ctx, "probe", []byte{0})
	if err == nil && len(keys) == 0 {
		err = d.wrapped.Hold()
	}
	return keys, versionOf(probe), err
}

func (d *dataKeys) current(ctx context.Context) (*Key, error) {
	keys, version, err := d.prepare(ctx)
	if vault, ok := d.kms.(transit); ok && err != nil && keys != nil && len(keys) == 0 && !errors.Is(err, ErrUnreachable) {
		key, _, deriveErr := vault.derive(ctx, d.tenant, 0)
		if deriveErr != nil {
			return nil, fmt.Errorf("%w; and for a derived key, %w", err, deriveErr)
		}
		return key, nil
	}
	if err != nil {
		return nil, err
	}
	kind := fmt.Sprintf("%s-wrapped:v%d", d.kind, version)
	// Nodes that race make one each, and all then settle on the first.
	for _, id := range slices.Sorted(maps.Keys(keys)) {
		if !strings.HasPrefix(id, kind+":") {
			continue
		}
		if key, _, err := d.unwrap(ctx, id, keys[id]); !errors.Is(err, ErrUnusable) {
			return key, err
		}
	}
	secret := make([]byte, 32)
	rand.Read(secret)
	key := newKey(kind, d.tenant, secret)
	ciphertext, err := d.wrap(ctx, key.id, secret)
	if err == nil {
		_, err = d.wrapped.add(ctx, wrappedKeys{key.id: ciphertext})
	}
	if err != nil {
		return nil, err
	}
	return key, nil
}

// isDerived tells the ID of a key that comes of Vault's HMAC.
func isDerived(id string) bool {
	kind, _, _ := splitVersion(id)
	return kind == vaultKind
}

// find asks the store last, so that what the node has a copy of opens without it.
func (d *dataKeys) find(ctx context.Context, id string) (key *Key, secret []byte, err error) {
	ciphertext, known := d.wrapped.local(nil)[id]
	switch vault, inVault := d.kms.(transit); {
	case known:
		key, secret, err = d.unwrap(ctx, id, ciphertext)
	case inVault && isDerived(id):
		if key, secret, err = vault.derive(ctx, d.tenant, versionOf(id)); err == nil && key.id != id {
			key, err = nil, wrongKey(id)
		}
	default:
		err = fmt.Errorf("the key is missing: %s in the store lacks the data key %.64q; put back a copy of it", d.wrapped.object(), id)
	}
	if err == nil || errors.Is(err, ErrUnreachable) {
		return key, secret, err
	}
	stored, _, storeErr := d.wrapped.fetch(ctx)
	if stored[id] == "" || stored[id] == ciphertext {
		return nil, nil, cmp.Or(storeErr, err)
	}
	d.wrapped.local(stored)
	return d.unwrap(ctx, id, stored[id])
}

// label binds a wrapped key to its tenant and ID.
func (d *dataKeys) label(id string) []byte { return []byte("kiln data key 1 " + d.tenant + " " + id) }

// wrap's result will be stored, so it first shows that it can be opened.
func (d *dataKeys) wrap(ctx context.Context, id string, secret []byte) (ciphertext string, err error) {
	wrapped, version, err := d.kms.Wrap(ctx, d.label(id), secret)
	if err == nil {
		_, err = d.kms.Unwrap(ctx, d.label(id), wrapped, version)
	}
	return joinVersion(d.kind, version, wrapped), err
}

func (d *dataKeys) unwrap(ctx context.Context, id, ciphertext string) (*Key, []byte, error) {
	_, version, wrapped := splitVersion(ciphertext)
	secret, err := d.kms.Unwrap(ctx, d.label(id), wrapped, version)
	if err != nil {
		return nil, nil, err
	}
	key := newKey(id[:max(strings.LastIndexByte(id, ':'), 0)], d.tenant, secret)
	if key.id != id {
		return nil, nil, wrongKey(id)
	}
	return key, secret, nil
}
