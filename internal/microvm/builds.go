package microvm

import (
	"maps"
	"sync"

	"github.com/kilnvm/kiln/internal/vmm"
)

// builds are the VMs that were started with Spec.Build, each with its tenant.
type builds struct {
	mu  sync.Mutex
	vms map[*VM]string
}

func (b *builds) add(vm *VM, tenant string) {
	b.mu.Lock()
	b.vms[vm] = tenant
	b.mu.Unlock()
	vm.Slot.Own(vmm.CloserFunc(func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.vms, vm)
	}))
}

// Builds returns the VMs of the builds under way, each with its tenant.
func (h *Host) Builds() map[*VM]string {
	h.builds.mu.Lock()
	defer h.builds.mu.Unlock()
	return maps.Clone(h.builds.vms)
}
