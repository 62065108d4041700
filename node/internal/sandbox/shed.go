package sandbox

import (
	"time"

	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/size"
)

// guardMemory empties the pools when the host runs short of memory, and kills the
// largest VM when it is about to run out.
// The kernel would too, but only after minutes of evicting and rereading the pages of
// every program, the node's included.
func (m *Manager) guardMemory() {
	for {
		select {
		case <-time.After(tick):
		case <-m.life.Done():
			return
		}
		if m.Pools.Shed() || !m.Gate.Starved() {
			continue
		}
		var largest *microvm.VM
		var most int64
		for _, sb := range m.all() {
			if _, vm := sb.current(); vm != nil {
				if private := vm.Slot.Process.PrivateMemory(); private > most {
					largest, most = vm, private
				}
			}
		}
		if largest != nil {
			largest.Slot.Process.KillBecause("the host ran out of memory, and the node killed this VM, its largest, which held " + size.Format(most))
		}
	}
}
