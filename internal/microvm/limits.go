package microvm

import (
	"context"
	"fmt"

	"github.com/kilnvm/kiln/internal/vmm"
)

// LimitDisks changes the limit on the guest's disks. It does not trouble the VMM if
// the limit is known to hold already, as after a restore of a snapshot that had it. A sleeping
// guest gets it when it wakes.
// It must not be called concurrently with Capture, Resume or Stop.
func (vm *VM) LimitDisks(ctx context.Context, limit vmm.DiskLimit) error {
	if limit == vm.Shape().DiskLimit {
		return nil
	}
	ctx, cancel := vm.callContext(ctx)
	defer cancel()
	vm.reshape(func(s *vmm.Shape) { s.DiskLimit = vmm.DiskLimit{} }) // a failure may leave either, or one on each disk
	if err := vm.controls.do(ctx, func(m vmm.Machine) error { return m.LimitDisks(ctx, limit) }); unlessAsleep(err) != nil {
		return vm.Slot.Process.Explain(fmt.Errorf("limit the disks: %w", err))
	}
	vm.reshape(func(s *vmm.Shape) { s.DiskLimit = limit })
	return nil
}
