// Package keyring holds the keys under which each tenant's objects are stored.
//
// A tenant's key is symmetric, and comes of a secret that the operator keeps: an age
// identity, a key in Vault or in a cloud's KMS, or the fleet's secret. Nothing is trusted for
// being encrypted to a public key, so whoever cannot read an object cannot make one.
package keyring

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/kilnvm/kiln/internal/store"
)

// ErrKey marks a key that is missing, wrong or out of reach.
var ErrKey = errors.New("cannot use the tenant's key")

// Config is one tenant's source of keys: at most one of AgeIdentity, Vault and Cloud.
type Config struct {
	// AgeIdentity is a file from age-keygen. Its first identity is used for
	// writing, and all of them for reading.
	AgeIdentity string       `toml:"age_identity"`
	Vault       *VaultConfig `toml:"vault"`
	Cloud       KMS          `toml:"-"`
	// Home must be set with Vault or Cloud.
	Home *Home `toml:"-"`
	// ReadUnencrypted accepts objects stored before the key was configured. While
	// it is set, anyone who can write to the store can forge objects.
	ReadUnencrypted bool `toml:"read_unencrypted"`
}

// A source finds a tenant's key by its ID, or the one to write with if id is empty.
type source interface {
	key(ctx context.Context, id string) (*Key, error)
}

type tenantKeys struct {
	source          // nil for a tenant that has only the fleet's
	readUnencrypted bool
}

// Home is where data keys that a KMS has wrapped are kept.
type Home struct {
	Store  store.Store
	Copies Copies
	// Hold returns why a tenant's first key must not be wrapped yet, or nil.
	Hold func() error
}

// Copies is a node's own disk. Nil stands for no copy.
type Copies interface {
	Read(tenant string) []byte
	Write(tenant string, content []byte) error
}

// A Keyring is safe for concurrent use. A nil one has no keys.
type Keyring struct {
	tenants map[string]tenantKeys
	fleet   Fleet // nil if tenants with no key store in the clear
}

// New checks the configuration and reads the files that it names, but makes no
// network call. A tenant with no key stores in the clear, unless JoinFleet is called.
func New(tenants map[string]Config) (*Keyring, error) {
	k := &Keyring{tenants: map[string]tenantKeys{}}
	for tenant, config := range tenants {
		source, err := config.source(tenant)
		if err != nil {
			return nil, keyError(tenant, err)
		}
		k.tenants[tenant] = tenantKeys{source, config.ReadUnencrypted}
	}
	return k, nil
}

func (c Config) source(tenant string) (source, error) {
	switch age, vault, cloud := c.AgeIdentity != "", c.Vault != nil, c.Cloud != nil; {
	case age && !vault && !cloud:
		return readIdentities(tenant, c.AgeIdentity)
	case vault && !age && !cloud:
		kms, err := newTransit(*c.Vault)
		if err != nil {
			return nil, err
		}
		return newDataKeys(kms, vaultKind, tenant, *c.Home), nil
	case cloud && !age && !vault:
		return newDataKeys(c.Cloud, cloudKind, tenant, *c.Home), nil
	case !age && !vault && !cloud && c.ReadUnencrypted:
		return nil, nil
	}
	return nil, errors.New("set exactly one of age_identity, vault and kms")
}

// A Fleet has the keys from which those of tenants with none of their own are derived.
type Fleet interface {
	// Keys returns at least one. The first writes, and all read.
	Keys(ctx context.Context) ([]*FleetKey, error)
	// Encrypting reports that the store may still hold objects from before it had a key.
	Encrypting() bool
}

// JoinFleet gives each tenant that has no key one from f, and lets all read what is under
// theirs. It must come before any other use of k.
func (k *Keyring) JoinFleet(f Fleet) { k.fleet = f }

type fleetSource struct {
	Fleet
	tenant string
}

func (f fleetSource) key(ctx context.Context, id string) (*Key, error) {
	roots, err := f.Keys(ctx)
	if err != nil {
		return nil, err
	}
	var keys identities
	for _, root := range roots {
		keys = append(keys, newKey(fleetKind, f.tenant, root.root))
	}
	return keys.key(ctx, id)
}

func keyError(tenant string, err error) error {
	return fmt.Errorf("%w [tenants.%s.key]: %w", ErrKey, tenant, err)
}

// explain blames the key for err, unless the caller gave up or the store is down.
func explain(ctx context.Context, tenant string, err error) error {
	switch {
	case err == nil || errors.Is(err, store.ErrUnavailable):
		return err
	case ctx.Err() != nil:
		return ctx.Err()
	}
	return keyError(tenant, err)
}

// source returns nil for a tenant that stores in the clear.
func (k *Keyring) source(tenant string) source {
	switch {
	case k == nil:
		return nil
	case k.tenants[tenant].source == nil && k.fleet != nil:
		return fleetSource{k.fleet, tenant}
	}
	return k.tenants[tenant].source
}

// Has reports whether the tenant has a key.
func (k *Keyring) Has(tenant string) bool { return k.source(tenant) != nil }

// Current returns the key with which to write a tenant's objects.
func (k *Keyring) Current(ctx context.Context, tenant string) (*Key, error) {
	if !k.Has(tenant) {
		return clearKey, nil
	}
	key, err := k.source(tenant).key(ctx, "")
	return key, explain(ctx, tenant, err)
}

// Find returns the key that an object says it was written with. The ID comes
// from the store and is not trusted: a tenant with a key gets the clear one only
// while its objects are being encrypted.
func (k *Keyring) Find(ctx context.Context, tenant, id string) (*Key, error) {
	source := k.source(tenant)
	switch {
	case id == ClearID:
		return k.findClear(ctx, tenant)
	case source == nil:
		return nil, keyError(tenant, fmt.Errorf("the key is missing: the object is encrypted under %.64q and this node has no key for the tenant; configure the %s that it was stored with", id, describe(id)))
	case id == "":
		return nil, keyError(tenant, wrongKey(id))
	case k.fleet != nil && strings.HasPrefix(id, fleetKind):
		source = fleetSource{k.fleet, tenant}
	}
	key, err := source.key(ctx, id)
	return key, explain(ctx, tenant, err)
}

func (k *Keyring) findClear(ctx context.Context, tenant string) (*Key, error) {
	if !k.Has(tenant) || k.tenants[tenant].readUnencrypted {
		return clearKey, nil
	}
	if k.tenants[tenant].source == nil {
		// Whether the store is being encrypted is known only with its key.
		if _, err := k.fleet.Keys(ctx); err != nil {
			return nil, explain(ctx, tenant, err)
		}
		if k.fleet.Encrypting() {
			return clearKey, nil
		}
	}
	return nil, keyError(tenant, errors.New("the object is not encrypted, so nothing shows who wrote it; if it was stored before there was a key, set read_unencrypted = true until the node has encrypted it"))
}

func wrongKey(id string) error {
	return fmt.Errorf("the key is wrong: the object is encrypted under another, %.64q; configure the %s that it was stored with", id, describe(id))
}

func describe(id string) string {
	switch {
	case strings.HasPrefix(id, vaultKind):
		return "Vault transit key"
	case strings.HasPrefix(id, cloudKind):
		return "key in a cloud's KMS"
	case strings.HasPrefix(id, fleetKind):
		return "secret (cluster.secret_file)"
	}
	return "age identity"
}
