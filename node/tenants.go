package node

import (
	"context"
	"log/slog"

	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// keepAccounts writes usage and finishes the deletion of tenants, until u is run.
func (p *parts) keepAccounts(u *undo.Stack, log *slog.Logger) {
	// The store comes last, when nothing is left that could write to it.
	purges := []tenancy.Purge{p.pools.Purge, p.sandboxes.Maintenance.Purge, p.purgeStore}
	if p.shared != nil {
		// The registry has one node of the fleet run purgeStore.
		purges = []tenancy.Purge{p.pools.Purge, p.sandboxes.Maintenance.Purge, p.catalog.Forget, p.secrets.Forget, p.keys.Forget}
	}
	background(u, p.usage.Run, func(ctx context.Context) { p.tenants.FinishDeletions(ctx, log, purges...) })
}

func (p *parts) purgeStore(ctx context.Context, tenant string) error {
	for _, purge := range []tenancy.Purge{p.catalog.Purge, p.secrets.Purge, p.keys.Forget, p.chunks.Purge} {
		if err := purge(ctx, tenant); err != nil {
			return err
		}
	}
	return nil
}
