package keyring

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
)

const (
	vaultKind = "vault"
	// vaultLease is how long a key from Vault is used without asking again, and so
	// how long a revocation or rotation there takes to reach a node.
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

// A vault derives a tenant's key from transit's HMAC of the tenant's name. Every
// node gets the same key from that one call, and Vault's own never leaves it.
type vault struct {
	VaultConfig
	tenant string
	client *VaultClient
	now    func() time.Time
	flight singleflight.Group
	leases sync.Map // transit key version, or 0 for the latest → lease
}

type lease struct {
	key     *Key
	expires time.Time
}

func newVault(tenant string, config VaultConfig) (*vault, error) {
	config.Mount = cmp.Or(config.Mount, "transit")
	client, err := NewVaultClient(config)
	if config.Key == "" {
		err = errors.Join(err, errors.New("set vault.key to the name of a transit key"))
	}
	if err != nil {
		return nil, err
	}
	return &vault{VaultConfig: client.config, tenant: tenant, client: client, now: time.Now}, nil
}

// parseVersion splits "vault:v3:rest", the form of both Vault's HMACs and our IDs.
func parseVersion(s string) (version int, rest string, ok bool) {
	s, ok = strings.CutPrefix(s, vaultKind+":v")
	number, rest, _ := strings.Cut(s, ":")
	version, err := strconv.Atoi(number)
	return version, rest, ok && err == nil && version > 0
}

func (v *vault) key(ctx context.Context, id string) (*Key, error) {
	if id == "" {
		return v.leased(ctx, 0)
	}
	version, _, ok := parseVersion(id)
	if !ok {
		return nil, wrongKey(id)
	}
	key, err := v.leased(ctx, version)
	if err == nil && key.id != id {
		return nil, wrongKey(id)
	}
	return key, err
}

func (v *vault) leased(ctx context.Context, version int) (*Key, error) {
	answer := v.flight.DoChan(strconv.Itoa(version), func() (any, error) {
		asked := v.now()
		if held, ok := v.leases.Load(version); ok && asked.Before(held.(lease).expires) {
			return held.(lease).key, nil
		}
		v.leases.Delete(version)
		// Others may be waiting for this answer, so one caller cannot cancel it.
		key, actual, err := v.ask(context.WithoutCancel(ctx), version)
		if err == nil {
			v.leases.Store(version, lease{key, asked.Add(vaultLease)})
			v.leases.Store(actual, lease{key, asked.Add(vaultLease)})
		}
		return key, err
	})
	select {
	case result := <-answer:
		return result.Val.(*Key), result.Err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (v *vault) ask(ctx context.Context, version int) (key *Key, actual int, err error) {
	body, err := json.Marshal(map[string]any{"input": []byte("kiln store 1 " + v.tenant), "key_version": version})
	if err != nil {
		return nil, 0, err
	}
	response, err := v.client.Do(ctx, http.MethodPost, path.Join(v.Mount, "hmac", v.Key, "sha2-256"), body)
	if err != nil {
		return nil, 0, fmt.Errorf("the key is unreachable: %w", err)
	}
	defer response.Body.Close()
	var reply struct {
		Errors []string
		Data   struct{ HMAC string }
	}
	err = json.NewDecoder(io.LimitReader(response.Body, 1<<16)).Decode(&reply)
	if response.StatusCode != http.StatusOK {
		return nil, 0, v.refusal(response, reply.Errors)
	}
	actual, encoded, ok := parseVersion(reply.Data.HMAC)
	secret, decodeErr := base64.StdEncoding.DecodeString(encoded)
	if err != nil || decodeErr != nil || !ok || len(secret) < 32 {
		return nil, 0, fmt.Errorf("the key is unreachable: %s did not answer as Vault does; check vault.address", v.Address)
	}
	return newKey(fmt.Sprintf("%s:v%d", vaultKind, actual), v.tenant, secret), actual, nil
}

func (v *vault) refusal(response *http.Response, reasons []string) error {
	said := fmt.Sprintf("Vault at %s answered %s (%s)", v.Address, response.Status, strings.Join(strings.Fields(strings.Join(reasons, "; ")), " "))
	switch response.StatusCode {
	case http.StatusForbidden:
		return fmt.Errorf("the key is refused: %s; the token must be valid and allowed to update %s/hmac/%s/sha2-256", said, v.Mount, v.Key)
	case http.StatusBadRequest, http.StatusNotFound:
		return fmt.Errorf("the key is missing: %s; %s/keys/%s must exist and still allow the version in use", said, v.Mount, v.Key)
	}
	return fmt.Errorf("the key is unreachable: %s; check that Vault is up and unsealed", said)
}
