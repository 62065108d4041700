// Package keyring holds the keys under which each tenant's objects are stored.
//
// A tenant's key is symmetric and derived from a secret that the operator keeps:
// an age identity, or a Vault transit key. Nothing is encrypted to a public key
// and no wrapped key is stored, so whoever cannot read an object cannot make one.
package keyring

import (
	"context"
	"errors"
	"fmt"
	"strings"
)

// ErrKey marks a key that is missing, wrong or out of reach.
var ErrKey = errors.New("cannot use the tenant's key")

// Config is one tenant's source of keys: exactly one of AgeIdentity and Vault.
type Config struct {
	// AgeIdentity is a file from age-keygen. Its first identity is used for
	// writing, and all of them for reading.
	AgeIdentity string       `toml:"age_identity"`
	Vault       *VaultConfig `toml:"vault"`
	// ReadUnencrypted accepts objects stored before the key was configured. While
	// it is set, anyone who can write to the store can forge objects.
	ReadUnencrypted bool `toml:"read_unencrypted"`
}

// A source finds a tenant's key by its ID, or the one to write with if id is empty.
type source interface {
	key(ctx context.Context, id string) (*Key, error)
}

type tenantKeys struct {
	source
	readUnencrypted bool
}

// A Keyring is safe for concurrent use. A nil one has no keys.
type Keyring struct {
	tenants map[string]tenantKeys
	fleet   *FleetKey // nil outside a fleet
}

// New checks the configuration and reads the files that it names, but makes no
// network call. A tenant with no entry stores in the clear.
func New(tenants map[string]Config) (*Keyring, error) {
	k := &Keyring{tenants: map[string]tenantKeys{}}
	for tenant, config := range tenants {
		keys := tenantKeys{readUnencrypted: config.ReadUnencrypted}
		var err error
		switch {
		case (config.AgeIdentity == "") == (config.Vault == nil):
			err = errors.New("set exactly one of age_identity and vault")
		case config.Vault != nil:
			keys.source, err = newVault(tenant, *config.Vault)
		default:
			keys.source, err = readIdentities(tenant, config.AgeIdentity)
		}
		if err != nil {
			return nil, keyError(tenant, err)
		}
		k.tenants[tenant] = keys
	}
	return k, nil
}

func keyError(tenant string, err error) error {
	return fmt.Errorf("%w [tenants.%s.key]: %w", ErrKey, tenant, err)
}

func (k *Keyring) lookup(tenant string) (tenantKeys, bool) {
	if k == nil {
		return tenantKeys{}, false
	}
	keys, ok := k.tenants[tenant]
	if !ok && k.fleet != nil {
		return k.fleetKeys(tenant), true
	}
	return keys, ok
}

// Has reports whether the tenant has a key.
func (k *Keyring) Has(tenant string) bool {
	_, ok := k.lookup(tenant)
	return ok
}

// Current returns the key with which to write a tenant's objects.
func (k *Keyring) Current(ctx context.Context, tenant string) (*Key, error) {
	keys, ok := k.lookup(tenant)
	if !ok {
		return clearKey, nil
	}
	return keys.fetch(ctx, tenant, "")
}

// Find returns the key that an object says it was written with. The ID comes
// from the store and is not trusted: a tenant with a key never gets the clear one
// unless its configuration allows that.
func (k *Keyring) Find(ctx context.Context, tenant, id string) (*Key, error) {
	keys, ok := k.lookup(tenant)
	switch {
	case id == ClearID && (!ok || keys.readUnencrypted):
		return clearKey, nil
	case id == ClearID && k.tenants[tenant].source == nil:
		return nil, keyError(tenant, errors.New("the object is not encrypted, so no node of this fleet wrote it"))
	case id == ClearID:
		return nil, keyError(tenant, errors.New("the object is not encrypted, so nothing shows who wrote it; if it was stored before the key was configured, set read_unencrypted = true for a while"))
	case !ok:
		return nil, keyError(tenant, fmt.Errorf("the key is missing: the object is encrypted under %.64q and this node has no key for the tenant; configure the %s that it was stored with", id, describe(id)))
	case k.fleet != nil && strings.HasPrefix(id, fleetKind):
		keys = k.fleetKeys(tenant)
	case id == "":
		return nil, keyError(tenant, wrongKey(id))
	}
	return keys.fetch(ctx, tenant, id)
}

func (t tenantKeys) fetch(ctx context.Context, tenant, id string) (*Key, error) {
	key, err := t.key(ctx, id)
	if err != nil && ctx.Err() != nil {
		return nil, ctx.Err()
	}
	if err != nil {
		return nil, keyError(tenant, err)
	}
	return key, nil
}

func wrongKey(id string) error {
	return fmt.Errorf("the key is wrong: the object is encrypted under another, %.64q; configure the %s that it was stored with", id, describe(id))
}

func describe(id string) string {
	if strings.HasPrefix(id, vaultKind) {
		return "Vault transit key"
	}
	if strings.HasPrefix(id, fleetKind) {
		return "fleet"
	}
	return "age identity"
}
