package node

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// TenantConfig is what the operator sets for one tenant.
type TenantConfig struct {
	Key KeyConfig `toml:"key"`
}

// KeyConfig names the key under which a tenant's data is stored.
type KeyConfig struct {
	AgeIdentity     string       `toml:"age_identity"` // A file from age-keygen. Its first identity writes, and all read.
	Vault           *VaultConfig `toml:"vault"`
	ReadUnencrypted bool         `toml:"read_unencrypted"` // Accept what was stored before the key was set.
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

// openKeyring takes the keys of tenants that are yet to be made too, so that none of
// their data is ever stored in the clear.
func openKeyring(config Config, tenants *tenancy.Registry, log *slog.Logger) (*keyring.Keyring, error) {
	keys := map[string]keyring.Config{}
	for _, name := range slices.Sorted(maps.Keys(config.Tenants)) {
		if err := tenancy.CheckName(name); err != nil {
			return nil, fmt.Errorf("[tenants.%s]: %w", name, err)
		}
		if tenants.Record(name).Name == "" && config.Cluster.Gossip == "" {
			log.Warn("a key is configured for a tenant that does not exist yet; if the name is mistyped, the real tenant's data is stored in the clear", "tenant", name)
		}
		key := config.Tenants[name].Key
		keys[name] = keyring.Config{AgeIdentity: key.AgeIdentity, Vault: (*keyring.VaultConfig)(key.Vault), ReadUnencrypted: key.ReadUnencrypted}
	}
	return keyring.New(keys)
}

// keepAccounts writes usage and finishes the deletion of tenants, until u is run.
func (p *parts) keepAccounts(u *undo.Stack, log *slog.Logger) {
	ctx, stop := context.WithCancel(context.Background())
	var work sync.WaitGroup
	work.Go(func() { p.usage.Run(ctx) })
	// The store comes last, when nothing is left that could write to it.
	purges := []tenancy.Purge{p.sandboxes.Pools.Purge, p.sandboxes.Purge, p.purgeStore}
	if p.shared != nil {
		// The registry has one node of the fleet run purgeStore.
		purges = []tenancy.Purge{p.sandboxes.Pools.Purge, p.sandboxes.Purge, p.catalog.Forget, p.secrets.Forget}
	}
	work.Go(func() { p.tenants.Reap(ctx, log, purges...) })
	u.Push(func() {
		stop()
		work.Wait()
	})
}

func (p *parts) purgeStore(ctx context.Context, tenant string) error {
	for _, purge := range []tenancy.Purge{p.catalog.Purge, p.secrets.Purge, p.archive.Purge} {
		if err := purge(ctx, tenant); err != nil {
			return err
		}
	}
	return nil
}
