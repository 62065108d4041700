package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/secret"
)

// SecretsConfig says where secrets may come from. docs/secrets.md describes each key.
type SecretsConfig struct {
	// KeyFile is an age identity that seals for tenants with no key. Empty means
	// one that the node makes in its data folder.
	KeyFile string `toml:"key_file"`
	// CAFile holds roots that servers may use, beside the system's.
	CAFile string `toml:"ca_file"`
	// Refresh is how long a value is used before its source is asked again.
	Refresh Duration `toml:"refresh"`

	Vault   *SecretsVaultConfig                `toml:"vault"`
	Tenants map[string]map[string]SecretConfig `toml:"tenants"` // by tenant, then by name
}

// SecretsVaultConfig names a KV engine, in which each tenant has the folder Prefix/TENANT.
type SecretsVaultConfig struct {
	Address   string `toml:"address"`
	TokenFile string `toml:"token_file"`
	Namespace string `toml:"namespace"`
	CAFile    string `toml:"ca_file"`
	Mount     string `toml:"mount"`
	Prefix    string `toml:"prefix"`
	KVVersion int    `toml:"kv_version"`
}

// SecretConfig is a secret that the operator gives a tenant. It has exactly one of
// File, Credential, Command and VaultPath.
type SecretConfig struct {
	Hosts      []string `toml:"hosts"`
	Headers    []string `toml:"headers"`
	File       string   `toml:"file"`
	Credential string   `toml:"credential"` // of systemd's
	Command    []string `toml:"command"`
	VaultPath  string   `toml:"vault_path"` // below the mount
	VaultField string   `toml:"vault_field"`
}

func openSecrets(u *undo.Stack, config Config, p *parts, log *slog.Logger) (*secret.Service, error) {
	settings, err := secretSettings(config, p, log)
	if err != nil {
		return nil, err
	}
	service, err := secret.Open(settings)
	if err == nil {
		u.Push(service.Close)
	}
	return service, err
}

func secretSettings(config Config, p *parts, log *slog.Logger) (settings secret.Config, err error) {
	c := config.Secrets
	settings = secret.Config{
		DB: p.db, Store: p.objects, Keys: p.keys, Log: log, Refresh: cmp.Or(c.Refresh.Duration, 30*time.Second),
		KeyFile: cmp.Or(c.KeyFile, filepath.Join(config.DataDir, "secrets.key")), MakeKey: c.KeyFile == "",
	}
	if settings.Refresh < time.Second {
		return settings, errors.New(`secrets.refresh must be at least "1s"`)
	}
	if p.shared != nil {
		settings.Doomed = func(tenant string) bool { return p.tenants.Record(tenant).Deleting }
		settings.Changed = func(ctx context.Context, tenant string) { p.shared.tell(ctx, secretsCall, tenant) }
	}
	if settings.Roots, err = keyring.Roots(c.CAFile); err != nil {
		return settings, fmt.Errorf("secrets.ca_file: %w", err)
	}
	if v := c.Vault; v != nil {
		server := keyring.VaultConfig{Address: v.Address, TokenFile: v.TokenFile, Namespace: v.Namespace, CAFile: v.CAFile, Mount: v.Mount}
		if settings.Vault, err = secret.NewVault(server, v.Prefix, v.KVVersion); err != nil {
			return settings, fmt.Errorf("[secrets.vault]: %w", err)
		}
	}
	for tenant, secrets := range c.Tenants {
		for name, s := range secrets {
			settings.Definitions = append(settings.Definitions, secret.Definition{
				Tenant: tenant, Name: name, Hosts: s.Hosts, Headers: s.Headers,
				File: s.File, Credential: s.Credential, Command: s.Command, Vault: api.VaultRef{Path: s.VaultPath, Field: s.VaultField},
			})
		}
	}
	return settings, nil
}
