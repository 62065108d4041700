package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/kms"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
	"github.com/kilnvm/kiln/node/internal/tenancy/encryption"
)

// TenantConfig is what the operator sets for one tenant.
type TenantConfig struct {
	Key KeyConfig `toml:"key"`
}

// KeyConfig names the key under which a tenant's data is stored.
type KeyConfig struct {
	AgeIdentity     string       `toml:"age_identity"` // A file from age-keygen. Its first identity writes, and all read.
	KMS             string       `toml:"kms"`          // A key in a cloud, as a URL that starts with awskms://, gcpkms:// or azurekeyvault://.
	Vault           *VaultConfig `toml:"vault"`
	ReadUnencrypted bool         `toml:"read_unencrypted"` // Accept what was stored before there was a key, and encrypt it.
}

// VaultConfig names a key of Vault's transit engine.
type VaultConfig struct {
	Address   string `toml:"address"`    // Empty means VAULT_ADDR.
	Mount     string `toml:"mount"`      // Empty means transit.
	Key       string `toml:"key"`        // The key's name.
	TokenFile string `toml:"token_file"` // Read for each request. Empty means VAULT_TOKEN.
	Namespace string `toml:"namespace"`  // Empty means VAULT_NAMESPACE.
	CAFile    string `toml:"ca_file"`    // PEM roots for Vault. Empty means VAULT_CACERT.
}

// hasFleetKey reports that the node encrypts for every tenant, in a fleet or alone.
func (c Config) hasFleetKey() bool {
	hasSecret := c.Cluster.Secret != "" || c.Cluster.SecretFile != ""
	return c.Cluster.Gossip != "" || hasSecret && !c.hasPrivateStore() && !c.UnencryptedStore
}

// checkEncrypted is not among CheckConfig's checks, since the environment may have the secret.
func (c Config) checkEncrypted() error {
	if c.hasFleetKey() || c.UnencryptedStore || !strings.HasPrefix(strings.TrimSpace(c.Store), "s3://") {
		return nil
	}
	return errors.New("an S3 store needs a secret, which encrypts all that goes there. Make one with `openssl rand -hex 32 > /etc/kiln/secret`, keep a copy off this host, " +
		"and add `secret_file = \"/etc/kiln/secret\"` under [cluster], or set KILN_CLUSTER_SECRET. To store in the clear, add `unencrypted_store = true` at the top of the configuration")
}

// openKeyring takes the keys of tenants that are yet to be made too, so that none of
// their data is ever stored in the clear.
func openKeyring(config Config, tenants *tenancy.Registry, home *keyring.Home, log *slog.Logger) (*keyring.Keyring, error) {
	keys := map[string]keyring.Config{}
	for _, name := range slices.Sorted(maps.Keys(config.Tenants)) {
		if err := tenancy.CheckName(name); err != nil {
			return nil, fmt.Errorf("[tenants.%s]: %w", name, err)
		}
		if tenants.Record(name).Name == "" && config.Cluster.Gossip == "" {
			log.Warn("a key is configured for a tenant that does not exist yet; if the name is mistyped, the real tenant's data is not under it", "tenant", name)
		}
		key := config.Tenants[name].Key
		source := keyring.Config{AgeIdentity: key.AgeIdentity, Vault: (*keyring.VaultConfig)(key.Vault), Home: home, ReadUnencrypted: key.ReadUnencrypted}
		if key.KMS != "" {
			var err error
			if source.Cloud, err = kms.Open(key.KMS, nil); err != nil {
				return nil, fmt.Errorf("[tenants.%s.key] kms: %w", name, err)
			}
		}
		keys[name] = source
	}
	return keyring.New(keys)
}

func sealingKeys(secrets []string) ([][]byte, error) { return cluster.Keys(secrets, "the fleet's key") }

// openKeys leaves it to openShared to take the key of a node in a fleet.
func (p *parts) openKeys(ctx context.Context) (err error) {
	home := &keyring.Home{Store: p.objects, Copies: encryption.Copies{DB: p.db}, Hold: p.holdNewFormats}
	if p.keys, err = openKeyring(p.config, p.tenants, home, p.log); err != nil || !p.config.hasFleetKey() {
		return err
	}
	secrets, err := p.config.Cluster.secrets()
	if err != nil {
		return err
	}
	sealing, err := sealingKeys(secrets)
	if err != nil {
		return err
	}
	kept, err := p.db.ReadCopy(membership)
	if err != nil {
		return err
	}
	settings := encryption.FleetKeyConfig{DB: p.db, Store: p.objects, Log: p.log, Member: kept[keptStore] != nil, Hold: func() error { return nil }}
	if p.cluster == nil {
		records, err := p.db.Sandboxes()
		if err != nil {
			return err
		}
		settings.Hold = p.holdNewFormats
		settings.StoredAlone = slices.ContainsFunc(records, func(s *state.Sandbox) bool { return s.Store.Begun })
	}
	p.fleetKey = encryption.NewFleetKey(settings, sealing)
	if p.keys.JoinFleet(p.fleetKey); p.cluster != nil {
		return nil
	}
	brief, cancel := context.WithTimeout(ctx, outagePatience)
	defer cancel()
	if err = p.fleetKey.AgreeWithStore(brief, nil); isOutage(err) || errors.Is(err, errHeld) {
		return p.fleetKey.LoadCopy()
	}
	return err
}

func isOutage(err error) bool {
	return errors.Is(err, store.ErrUnavailable) || errors.Is(err, context.DeadlineExceeded)
}

// keepKeys follows changes of secrets and keys, until the node stops.
func (p *parts) keepKeys() {
	p.upkeep = &encryption.Upkeep{
		Keys: p.keys, Chunks: p.chunks, Log: p.log, FleetKey: p.fleetKey, SecretKeys: p.secrets.KeysInUse, Held: p.sandboxes.Maintenance.Held,
		Scratch: filepath.Join(p.config.DataDir, "builds", "encrypting"),
		Prepare: func(ctx context.Context, tenant string) error {
			_, err := p.secrets.Prepare(ctx, tenant, nil)
			return err
		},
		Room: func() error {
			if p.gate.DiskIsLow() {
				return errors.New("free some space in the data folder, so that it can be encrypted")
			}
			return nil
		},
		Exists: func(tenant string) bool {
			record := p.tenants.Record(tenant)
			return record.Name != "" && !record.Deleting
		},
	}
	for name, tenant := range p.config.Tenants {
		if tenant.Key.ReadUnencrypted {
			p.upkeep.Unencrypted = append(p.upkeep.Unencrypted, name)
		}
	}
	p.runJobs(p.upkeep.Run)
	if p.fleetKey != nil {
		p.runJobs(p.fleetKey.Run, p.followSecrets)
	}
}

// followSecrets takes up changes to the file of secrets.
func (p *parts) followSecrets(ctx context.Context) {
	var last []string
	for complained := ""; retry.Sleep(ctx, time.Second) == nil; {
		secrets, err := p.config.Cluster.secrets()
		if err == nil && slices.Equal(secrets, last) { // so not a file that is half written
			err = p.setSecrets(secrets)
		}
		if err != nil && err.Error() != complained {
			p.log.Warn("keeping the fleet's secrets as they were", "error", err)
		}
		last, complained = secrets, fmt.Sprint(err)
	}
}

func (p *parts) setSecrets(secrets []string) error {
	sealing, err := sealingKeys(secrets)
	if err == nil && p.cluster != nil {
		err = p.cluster.SetSecrets(secrets)
	}
	if err == nil {
		p.fleetKey.SetSecrets(sealing)
	}
	return err
}
