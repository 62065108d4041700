package node

import (
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/sandbox"
)

func (p *parts) openHost(u *undo.Stack, config Config) (err error) {
	p.host, err = microvm.OpenHost(microvm.HostConfig{
		VMM: config.VMM, Firecracker: config.Firecracker, CPUTemplate: config.CPUTemplate, Dir: config.DataDir, FirstUID: config.FirstUID,
	})
	if err != nil {
		return err
	}
	u.Push(p.host.Slots.Close)
	p.host.DiskLimit = sandbox.DiskLimit(config.Limits.resolve())
	return nil
}
