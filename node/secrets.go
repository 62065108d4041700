package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/textfile"
	"github.com/kilnvm/kiln/node/internal/secret"
)

// SecretsConfig says where secrets may come from.
type SecretsConfig struct {
	// An age identity that seals for tenants with no key. Empty means secrets.key in the data
	// folder, made when first needed.
	KeyFile string   `toml:"key_file"`
	CAFile  string   `toml:"ca_file"` // PEM roots for the servers that get a credential or a webhook, beside the system's.
	Refresh Duration `toml:"refresh"` // How long a value is used before its source is asked again. Zero means 30 s.

	Vault   *SecretsVaultConfig                `toml:"vault"`
	Tenants map[string]map[string]SecretConfig `toml:"tenants"` // By tenant, then by the secret's name.
}

// SecretsVaultConfig names a KV engine, in which each tenant has a folder.
type SecretsVaultConfig struct {
	Address   string `toml:"address"`    // Empty means VAULT_ADDR.
	TokenFile string `toml:"token_file"` // Read for each request, so Vault Agent can renew it. Empty means VAULT_TOKEN.
	Namespace string `toml:"namespace"`  // Empty means VAULT_NAMESPACE.
	CAFile    string `toml:"ca_file"`    // PEM roots for Vault. Empty means VAULT_CACERT.
	Mount     string `toml:"mount"`      // Empty means secret.
	Prefix    string `toml:"prefix"`     // A tenant's PATH is PREFIX/TENANT/PATH, and cannot lead out of that folder. Empty means kiln.
	KVVersion int    `toml:"kv_version"` // 1 or 2. Zero means 2.
}

// SecretConfig is a secret that the operator gives a tenant. Its value comes from exactly
// one of a file, a credential, a command and Vault.
type SecretConfig struct {
	Hosts      []string `toml:"hosts"`      // Where the value may be sent.
	Headers    []string `toml:"headers"`    // In which headers.
	Allow      []string `toml:"allow"`      // If there are any, the only requests that get it, as rules like "GET /repos/a/**".
	Deny       []string `toml:"deny"`       // Requests that never get it.
	File       string   `toml:"file"`       // A file with the value.
	Credential string   `toml:"credential"` // The name in a LoadCredential= or LoadCredentialEncrypted= line of the node's unit.
	// A program and its arguments. It has 10 s to print the value, and gets KILN_TENANT and
	// KILN_SECRET. Its standard error is discarded.
	Command    []string `toml:"command"`
	VaultPath  string   `toml:"vault_path"`  // A path below the mount.
	VaultField string   `toml:"vault_field"` // Empty means value.
}

func (p *parts) openSecrets(context.Context) error {
	settings, err := p.secretSettings()
	if err != nil {
		return err
	}
	if p.secrets, err = secret.Open(settings); err == nil {
		p.undo.Push(p.secrets.Close)
	}
	return err
}

func (p *parts) secretSettings() (settings secret.Config, err error) {
	c := p.config.Secrets
	settings = secret.Config{
		DB: p.db, Store: p.objects, Keys: p.keys, Log: p.log, Refresh: cmp.Or(c.Refresh.Duration, 30*time.Second),
		KeyFile: cmp.Or(c.KeyFile, p.path("secrets.key")), MakeKey: c.KeyFile == "", HoldNewFormats: p.holdNewFormats,
	}
	if settings.Refresh < time.Second {
		return settings, errors.New(`secrets.refresh must be at least "1s"`)
	}
	if p.shared != nil {
		settings.Doomed = func(tenant string) bool { return p.tenants.Record(tenant).Deleting }
		settings.Changed = func(ctx context.Context, tenant string) { p.shared.tell(ctx, secretsCall, tenant) }
	}
	if settings.Roots, err = textfile.Roots(c.CAFile); err != nil {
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
				Tenant: tenant, Name: name, Hosts: s.Hosts, Headers: s.Headers, Allow: s.Allow, Deny: s.Deny,
				File: s.File, Credential: s.Credential, Command: s.Command, Vault: api.VaultRef{Path: s.VaultPath, Field: s.VaultField},
			})
		}
	}
	return settings, nil
}
