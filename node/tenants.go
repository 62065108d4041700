package node

import (
	"context"

	"github.com/kilnvm/kiln/node/internal/tenancy"
	"github.com/kilnvm/kiln/node/internal/tenancy/usage"
)

// keepAccounts writes usage and finishes the deletion of tenants, until the node stops.
func (p *parts) keepAccounts() {
	// The store comes last, when nothing is left that could write to it.
	purges := []tenancy.Purge{p.pools.Purge, p.sandboxes.Maintenance.Purge, p.sandboxes.Volumes.Purge, p.recent.Builds.Purge, p.uploads.Purge, p.purgeStore}
	if p.shared != nil {
		// The registry has one node of the fleet run purgeStore.
		purges = []tenancy.Purge{p.pools.Purge, p.sandboxes.Maintenance.Purge, p.sandboxes.Volumes.Purge, p.recent.Builds.Purge, p.uploads.Purge, p.catalog.Forget, p.secrets.Forget, p.keys.Forget}
	}
	p.runJobs(p.usage.Run, func(ctx context.Context) { p.tenants.FinishDeletions(ctx, p.log, purges...) })
}

func (p *parts) purgeStore(ctx context.Context, tenant string) error {
	for _, purge := range []tenancy.Purge{p.catalog.Purge, p.secrets.Purge, p.keys.Forget, p.chunks.Purge} {
		if err := purge(ctx, tenant); err != nil {
			return err
		}
	}
	return nil
}

func (p *parts) openUsage(context.Context) error {
	p.usage = usage.New(p.db, p.objects, p.keys, p.log)
	return nil
}
