package node

import (
	"context"
	"fmt"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/sandbox/pool"
	"github.com/kilnvm/kiln/node/internal/state"
)

// PoolConfig says what the node makes ahead of the creates and resumes that will need it.
type PoolConfig struct {
	Slots   int      `toml:"slots"`    // How many places for a VM are kept prepared. From 32 CPUs on, demand can raise that: to this many for each 16 CPUs.
	BaseMin int      `toml:"base_min"` // The least in the warm pool of base, until `kiln pool` sets it.
	BaseMax int      `toml:"base_max"` // The most in that pool.
	Standby Duration `toml:"standby"`  // How long a paused sandbox's VM is kept halted for a quick resume, if there is room. From 0s to 10s.
}

var defaultPool = PoolConfig{Slots: 64, BaseMin: 1, BaseMax: 4, Standby: Duration{pool.MaxStandby}}

func (c PoolConfig) check() error {
	if min(c.Slots, c.BaseMin, c.BaseMax-c.BaseMin) < 0 || max(c.Slots, c.BaseMax) > api.MaxPool {
		return fmt.Errorf("pool.slots, pool.base_min and pool.base_max are from 0 to %d, and base_min is at most base_max", api.MaxPool)
	}
	if c.Standby.Duration < 0 || c.Standby.Duration > pool.MaxStandby {
		return fmt.Errorf("pool.standby is from 0s to %v", pool.MaxStandby)
	}
	return nil
}

func (c PoolConfig) base() state.Pool {
	return state.Pool{Tenant: state.DefaultTenant, PoolRequest: api.PoolRequest{Template: api.DefaultTemplate, Min: c.BaseMin, Max: c.BaseMax}}
}

// workAhead keeps spare slots and pools filled, until the node stops.
func (p *parts) workAhead(context.Context) error {
	p.runJobs(p.host.KeepSpares(p.config.Pool.Slots, func(err error) { p.log.Warn("cannot keep a spare slot", "error", err) }), p.pools.Shed)
	return p.pools.Start(p.sandboxes.Maintenance.Held)
}
