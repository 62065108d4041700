package node

import (
	"context"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/hardware"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/vmm/firecracker"
)

const readHardwareEvery = 15 * time.Second

// watchHardware reads in the background, since a failing drive is slow to answer. It leaves
// alone a host that only emulates its guests, which is somebody's workstation.
func (p *parts) watchHardware() {
	p.hardware.Store(&api.Hardware{})
	if p.host.Driver.Platform().VMM != firecracker.Name {
		return
	}
	ctx, stop := context.WithCancel(context.Background())
	p.undo.Push(stop) // and does not wait, for the same reason
	go func() {
		for ok := true; ok; ok = retry.Sleep(ctx, readHardwareEvery) == nil {
			p.hardware.Store(new(p.appliance.WithMirrors(hardware.Read())))
		}
	}()
}
