package microvm

import (
	"context"
	"fmt"
	"time"

	"github.com/kilnvm/kiln/internal/vmm"
)

// EndIfHung asks the VMM for a sign of life, and waits for that. If the VMM is hung, as
// vmm.Slot.Hangs has it, it is ended and says so like any that dies. It may be called at any time.
func (vm *VM) EndIfHung(ctx context.Context, patience time.Duration) {
	machine := vm.controls.machine()
	if machine == nil {
		return
	}
	vm.transport.CloseIdleConnections() // lest each of thousands of guests hold some
	// Any failure is the node's own, or a death that needs no help.
	endIfHung(ctx, vm.Slot, patience, func(ctx context.Context) { _ = machine.Ping(ctx) })
}

func endIfHung(ctx context.Context, slot *vmm.Slot, patience time.Duration, call func(context.Context)) {
	if slot.Hangs(ctx, patience, call) {
		slot.Process.TerminateBecause(fmt.Sprintf("its VMM hung, and the node ended it after %.0f s or more with no answer", patience.Seconds()))
	}
}

// adoptMachine keeps a hung VMM from holding up a node's start. Any may still be writing the last
// node's capture.
func (h *Host) adoptMachine(ctx context.Context, slot *vmm.Slot) (vmm.Machine, error) {
	defer slot.MaySave()()
	watching, stop := context.WithCancel(ctx)
	defer stop()
	go endIfHung(watching, slot, vmm.HangPatience, func(ctx context.Context) { <-ctx.Done() })
	return h.Driver.Adopt(ctx, slot)
}
