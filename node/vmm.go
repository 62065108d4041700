package node

import (
	"context"
	"errors"
	"fmt"

	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/seam"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/internal/vmm/firecracker"
	"github.com/kilnvm/kiln/node/internal/sandbox/access"
)

func (p *parts) openHost(ctx context.Context, u *undo.Stack, config Config) (err error) {
	vmm, why := config.VMM, `vmm is "firecracker"`
	if exposed := config.whyNoFallback(); vmm == microvm.Auto && exposed != "" {
		vmm, why = firecracker.Name, exposed
	}
	p.host, err = seam.Or(ctx, microvm.OpenHost)(microvm.HostConfig{
		VMM: vmm, Firecracker: config.Firecracker, CPUTemplate: config.CPUTemplate, Dir: config.DataDir, FirstUID: config.FirstUID,
	})
	if errors.Is(err, microvm.ErrFirecracker) && !config.Appliance {
		return fmt.Errorf("%w. The node does not fall back to QEMU's emulator, which is no security boundary, because %s; "+
			"mend the cause, or, to run guests in the emulator all the same, set `vmm = \"qemu\"` at the top of the node's config", err, why)
	}
	if err != nil {
		return err
	}
	u.Push(p.host.Slots.Close)
	p.host.DiskLimit = access.DiskLimit(config.Limits.resolve())
	return nil
}
