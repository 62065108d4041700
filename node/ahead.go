package node

import (
	"context"
	"fmt"

	"github.com/kilnvm/kiln/api"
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

// workAhead keeps spare slots and pools filled, until the node stops.
func (p *parts) workAhead(context.Context) error {
	p.runJobs(func(ctx context.Context) {
		p.host.KeepSpares(ctx, p.config.Pool.Slots, func(err error) { p.log.Warn("cannot keep a spare slot", "error", err) })
	}, func(ctx context.Context) {
		p.pools.Shed(ctx)
		p.pools.Close()
	})
	return p.pools.Start(p.sandboxes.Maintenance.Held)
}
