package sandbox

import (
	"time"

	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/vmm"
)

const (
	// pingEvery comes to 200 pings a second for 3,000 VMs.
	pingEvery = 15 * time.Second
	// followClockEvery lets a guest whose clock is off by 50 in a million drift by 15 ms.
	followClockEvery = 5 * time.Minute
	// clockStep is the least change of the host's clock that is passed on with the next ping.
	clockStep = 100 * time.Millisecond
)

// awaitDeath returns when vm or its sandbox has ended. It ends a VMM that hangs, which thus fails
// like one that has died. Meanwhile it keeps the guest's clock to the host's.
func awaitDeath(sb *sandbox, vm *microvm.VM) {
	life, cancel := vm.Bind(sb.life)
	defer cancel()
	var followed time.Time
	// VMs that were adopted together must not be pinged together.
	for wait := pingEvery - time.Duration(vm.Slot.Index)*37*time.Millisecond%pingEvery; retry.Sleep(life, wait) == nil; wait = pingEvery {
		vm.EndIfHung(life, vmm.HangPatience)
		// Without its monotonic reading, a time is compared by the clock that can be set.
		now := time.Now()
		passed, shown := now.Sub(followed), now.Round(0).Sub(followed)
		if (passed >= followClockEvery || (shown-passed).Abs() > clockStep) && vm.FollowClock(life) == nil {
			followed = now
		}
	}
}
