package sandbox

import (
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/size"
)

// guardMemory empties the pools when the host runs short of memory, and kills the largest VM
// when it is about to run out. The kernel would too, but only after minutes of evicting and
// rereading the pages of every program, the node's included.
func (k *housekeeper) guardMemory() {
	for retry.Sleep(k.steps.tasks.life, tick) == nil {
		if k.steps.launcher.Pools.Shed() || !k.steps.room.gate.Starved() {
			continue
		}
		var largest *microvm.VM
		var most int64
		for _, sb := range k.steps.table.all() {
			if _, vm := sb.current(); vm != nil {
				if private := vm.Usage().Private; private > most {
					largest, most = vm, private
				}
			}
		}
		if largest != nil {
			largest.Slot.Process.KillBecause("the host ran out of memory, and the node killed this VM, its largest, which held " + size.Format(most))
		}
	}
}
