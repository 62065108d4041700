package sandbox

import (
	"time"

	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/vmm"
)

// pingEvery comes to 200 pings a second for 3,000 VMs.
const pingEvery = 15 * time.Second

// awaitDeath returns when vm or its sandbox has ended. It ends a VMM that hangs, which thus fails
// like one that has died.
func awaitDeath(sb *sandbox, vm *microvm.VM) {
	life, cancel := vm.Bind(sb.life)
	defer cancel()
	// VMs that were adopted together must not be pinged together.
	for wait := pingEvery - time.Duration(vm.Slot.Index)*37*time.Millisecond%pingEvery; retry.Sleep(life, wait) == nil; wait = pingEvery {
		vm.EndIfHung(life, vmm.HangPatience)
	}
}
