package vmm

import (
	"cmp"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// Shape is a machine's size. A snapshot restores only into its own shape.
type Shape struct {
	CPUs   int   `json:"cpus"`
	Memory int64 `json:"memory"` // bytes, a multiple of 1 MiB
	// DiskLimit is zero if there is none, or if it is not known.
	DiskLimit DiskLimit `json:"disk_limit,omitzero"`
	Hardware  Hardware  `json:"hardware,omitzero"`
}

// Hardware is what a machine was given at its boot, and keeps through all its snapshots. The zero
// value is a machine that has its CPUs and its memory for good, and no bays.
type Hardware struct {
	// MaxCPUs are all there. The guest keeps those beyond its shape offline.
	MaxCPUs int `json:"max_cpus"`
	// Memory can be added to BootMemory, up to MaxMemory, and taken away again.
	BootMemory int64 `json:"boot_memory"`
	MaxMemory  int64 `json:"max_memory"`
	// Region is the size of the address range for that.
	Region int64 `json:"region,omitempty"`
	// OldDisk marks a private disk that was made for a fixed machine. Only a boot can grow it.
	OldDisk bool `json:"old_disk,omitempty"`
}

// DiskLimit bounds the reads and writes of one disk together. Zero is no bound.
type DiskLimit struct {
	BytesPerSecond int64 `json:"bytes_per_second"`
	OpsPerSecond   int64 `json:"ops_per_second"`
}

// Section is the piece in which Linux keeps track of memory.
const Section = 128 << 20

// Growing returns a machine that boots in a shape, and can grow to at least so much.
func Growing(cpus int, memory int64, maxCPUs int, maxMemory int64) Shape {
	h := Hardware{MaxCPUs: max(cpus, maxCPUs), BootMemory: memory, MaxMemory: max(memory, maxMemory)}
	h.Region = roundUp(h.MaxMemory-memory, Section)
	return Shape{CPUs: cpus, Memory: memory, Hardware: h}
}

// Fixed reports that the machine can neither change its size nor take volumes.
func (h Hardware) Fixed() bool { return h == Hardware{} }

// Holds reports that the machine can have so many CPUs and so much memory.
func (h Hardware) Holds(cpus int, memory int64) bool {
	return cpus <= h.MaxCPUs && h.BootMemory <= memory && memory <= h.MaxMemory
}

// Added is how much the machine must be given for it to have at least so much memory.
func (h Hardware) Added(memory int64) int64 { return roundUp(memory-h.BootMemory, protocol.MemoryStep) }

func roundUp(n, step int64) int64 { return (n + step - 1) / step * step }

// AllCPUs counts the offline ones too.
func (s Shape) AllCPUs() int { return cmp.Or(s.Hardware.MaxCPUs, s.CPUs) }

// BootMemory leaves out what has been added.
func (s Shape) BootMemory() int64 { return cmp.Or(s.Hardware.BootMemory, s.Memory) }

// Drives lists all that the machine has, in the order in which a VMM is to make them.
func (s Shape) Drives() []Drive {
	if s.Hardware.Fixed() {
		return allDrives[:2]
	}
	return allDrives
}
