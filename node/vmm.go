package node

import (
	"context"
	"errors"
	"fmt"

	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/seam"
	"github.com/kilnvm/kiln/internal/vmm/firecracker"
	"github.com/kilnvm/kiln/node/internal/sandbox/access"
)

func (p *parts) openHost(ctx context.Context) (err error) {
	vmm, why := p.config.VMM, `vmm is "firecracker"`
	if exposed := p.config.whyNoFallback(); vmm == microvm.Auto && exposed != "" {
		vmm, why = firecracker.Name, exposed
	}
	p.host, err = seam.Or(ctx, microvm.OpenHost)(microvm.HostConfig{
		VMM: vmm, Firecracker: p.config.Firecracker, Earlier: p.config.EarlierFirecrackers, CPUTemplate: p.config.CPUTemplate, Dir: p.config.DataDir, FirstUID: p.config.FirstUID,
	})
	if errors.Is(err, microvm.ErrFirecracker) && !p.config.Appliance {
		return fmt.Errorf("%w. The node does not fall back to QEMU's emulator, which is no security boundary, because %s; "+
			"mend the cause, or, to run guests in the emulator all the same, set `vmm = \"qemu\"` at the top of the node's config", err, why)
	}
	if err != nil {
		return err
	}
	p.undo.Push(p.host.Close)
	p.host.DiskLimit = access.DiskLimit(p.config.Limits.resolve())
	return nil
}
