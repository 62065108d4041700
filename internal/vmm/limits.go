package vmm

import (
	"fmt"
)

// Allowance is the memory that a VM's cgroup gets, given its guest's and its VMM's overhead.
// The host's page tables and KVM's each take a 512th of what the guest touches, and as much
// again is left for the cache of its disk writes.
func Allowance(memory, overhead int64) int64 { return memory + memory/128 + overhead }

// Limit bounds the slot to a machine's shape plus what its VMM needs.
func (s *Slot) Limit(shape Shape, overhead int64) error {
	if s.Cgroup == "" {
		return nil
	}
	s.allowance = Allowance(shape.Memory, overhead)
	const period = 100_000 // microseconds
	for file, value := range map[string]any{
		"memory.max": s.allowance,
		// The extra CPU is for the VMM's device threads.
		"cpu.max":    fmt.Sprint((shape.CPUs+1)*period, " ", period),
		"cpu.weight": 100 * shape.CPUs,
		"pids.max":   shape.CPUs + 128,
	} {
		if err := s.Cgroup.Set(file, value); err != nil {
			return err
		}
	}
	return nil
}

// Saving runs a Save of the slot's machine. Meanwhile the VMM has room to cache all that it
// writes, and is not taken for hung while it works.
func (s *Slot) Saving(save func() error) error {
	s.saving.Store(true)
	defer s.saving.Store(false)
	if s.allowance == 0 {
		return save()
	}
	if err := s.Cgroup.Set("memory.max", 2*s.allowance); err != nil {
		return err
	}
	// After a failure the VMM may still be writing, and the lower limit could kill it.
	if err := save(); err != nil {
		return err
	}
	return s.Cgroup.Set("memory.max", s.allowance)
}
