package vmm

import "fmt"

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
		"pids.max":   shape.AllCPUs() + 128,
	} {
		if err := s.setLimit(file, value); err != nil {
			return err
		}
	}
	return nil
}

// limits are the values of a cgroup's files.
type limits map[string]any

// setLimit spares the write of a value that the file has. Those of the CPU take locks of the whole host.
func (s *Slot) setLimit(file string, value any) error {
	if s.limits[file] == value {
		return nil
	}
	if s.limits == nil {
		s.limits = limits{}
	}
	delete(s.limits, file)
	err := s.Cgroup.Set(file, value)
	if err == nil {
		s.limits[file] = value
	}
	return err
}

// Saving runs a Save of the slot's machine. Meanwhile the VMM has room to cache all that it
// writes, and is not taken for hung while it works.
func (s *Slot) Saving(save func() error) error {
	defer s.MaySave()()
	if s.allowance == 0 {
		return save()
	}
	if err := s.setLimit("memory.max", 2*s.allowance); err != nil {
		return err
	}
	// After a failure the VMM may still be writing, and the lower limit could kill it.
	if err := save(); err != nil {
		return err
	}
	return s.setLimit("memory.max", s.allowance)
}
