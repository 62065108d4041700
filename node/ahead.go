package node

import (
	"context"
	"fmt"
	"log/slog"
	"sync"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/state"
)

// PoolConfig says what the node makes ahead of the creates that will need it.
type PoolConfig struct {
	Slots   int `toml:"slots"`    // How many places for a VM are kept prepared.
	BaseMin int `toml:"base_min"` // The least in the warm pool of base, until `kiln pool` sets it.
	BaseMax int `toml:"base_max"` // The most in that pool.
}

func (c PoolConfig) check() error {
	if min(c.Slots, c.BaseMin, c.BaseMax-c.BaseMin) < 0 || max(c.Slots, c.BaseMax) > api.MaxPool {
		return fmt.Errorf("pool.slots, pool.base_min and pool.base_max are from 0 to %d, and base_min is at most base_max", api.MaxPool)
	}
	return nil
}

func (c PoolConfig) base() state.Pool {
	return state.Pool{Tenant: state.DefaultTenant, PoolRequest: api.PoolRequest{Template: api.DefaultTemplate, Min: c.BaseMin, Max: c.BaseMax}}
}

// workAhead keeps spare slots and pools filled, until u is run.
func (p *parts) workAhead(u *undo.Stack, config PoolConfig, log *slog.Logger) error {
	ctx, stop := context.WithCancel(context.Background())
	var work sync.WaitGroup
	p.slots = config.Slots
	work.Go(func() {
		p.host.KeepSpares(ctx, config.Slots, func(err error) { log.Warn("cannot keep a spare slot", "error", err) })
	})
	u.Push(func() {
		stop()
		p.pools.Close()
		work.Wait()
	})
	return p.pools.Start(p.sandboxes.Maintenance.Held)
}
