package node

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/vmm/firecracker"
	"github.com/kilnvm/kiln/node/internal/sentinel"
	"github.com/kilnvm/kiln/node/internal/vmmstore"
)

// exchangeVMMsEvery is how soon a node learns of an earlier Firecracker that another has brought.
const exchangeVMMsEvery = time.Minute

// openPlatform finds out what the node restores beside its own snapshots. It starts guests, so it
// comes after the adoption of those that run. But it comes before any that is restored.
func (p *parts) openPlatform(ctx context.Context) error {
	if p.host.Releases == nil {
		return nil
	}
	p.exchangeVMMs(ctx)
	p.sentinel = &sentinel.Keeper{
		Dir: p.path("sentinels"), WorkDir: p.path("builds"), Host: p.host,
		WriteBootFiles: p.catalog.Builder.BootFiles.Write, Timeout: p.config.Sandbox.StartTimeout.Duration,
	}
	if p.sentinel.Try(ctx); p.appliance != nil {
		p.appliance.Sentinel, p.appliance.EarlierKernels = p.sentinel, func() []string { return p.host.Restorable().HostKernels }
	}
	if p.config.CPUTemplate == "" {
		return nil
	}
	// Without a kernel to boot, that is for the first build to report.
	if err := p.sentinel.Boots(ctx); errors.Is(err, sentinel.ErrNoBoot) {
		return fmt.Errorf("%w. Firecracker's static templates suit only Skylake, Cascade Lake, Ice Lake and Milan; "+
			"remove the key, or name a file that `kiln cluster cpu-template` has written. With %s, %w", firecracker.ErrCPUTemplate, p.config.CPUTemplate, err)
	}
	return nil
}

// exchangeVMMs needs a secret, by which to know what the store gives.
func (p *parts) exchangeVMMs(ctx context.Context) {
	if p.fleetKey == nil {
		return
	}
	exchange := vmmstore.Exchange{Store: p.objects, Keys: p.fleetKey.Keys, Releases: p.host.Releases, WorkDir: p.path("builds")}
	first := make(chan struct{})
	p.runJobs(func(ctx context.Context) {
		err, complained := exchange.Sync(ctx), ""
		for close(first); ; err = exchange.Sync(ctx) {
			if err != nil && ctx.Err() == nil && err.Error() != complained {
				complained = err.Error()
				p.log.Warn("cannot exchange releases of Firecracker with the store; trying again", "error", err)
			}
			if retry.Sleep(ctx, exchangeVMMsEvery) != nil {
				return
			}
		}
	})
	select {
	case <-first:
	case <-ctx.Done():
	case <-time.After(outagePatience):
	}
}

// renewSentinel is for a boot that is known to be good.
func (p *parts) renewSentinel(ctx context.Context) {
	if p.sentinel == nil || !p.config.Sentinel {
		return
	}
	if err := p.sentinel.Renew(ctx); err != nil && ctx.Err() == nil {
		p.log.Error("cannot make a sentinel, so the next kernel will not be tried on one", "error", err)
	}
}
