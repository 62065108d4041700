package node

import (
	"context"
	"log/slog"
	"sync"

	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// keepAccounts writes usage and finishes the deletion of tenants, until u is run.
func (p *parts) keepAccounts(u *undo.Stack, log *slog.Logger) {
	ctx, stop := context.WithCancel(context.Background())
	var work sync.WaitGroup
	work.Go(func() { p.usage.Run(ctx) })
	// The store comes last, when nothing is left that could write to it.
	purges := []tenancy.Purge{p.sandboxes.Pools.Purge, p.sandboxes.Purge, p.purgeStore}
	if p.shared != nil {
		// The registry has one node of the fleet run purgeStore.
		purges = []tenancy.Purge{p.sandboxes.Pools.Purge, p.sandboxes.Purge, p.catalog.Forget, p.secrets.Forget, p.keys.Forget}
	}
	work.Go(func() { p.tenants.FinishDeletions(ctx, log, purges...) })
	u.Push(func() {
		stop()
		work.Wait()
	})
}

func (p *parts) purgeStore(ctx context.Context, tenant string) error {
	for _, purge := range []tenancy.Purge{p.catalog.Purge, p.secrets.Purge, p.keys.Forget, p.archive.Purge} {
		if err := purge(ctx, tenant); err != nil {
			return err
		}
	}
	return nil
}
