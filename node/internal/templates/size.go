package templates

import (
	"cmp"
	"fmt"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/state"
)

// The bounds of a sandbox's size.
const (
	minMemory, maxMemory = 128 << 20, 1 << 40
	minDisk, maxDisk     = 64 << 20, vmm.MaxDrive
	maxCPUs              = 32
	// maxAdded fits the addresses that Firecracker has for added memory.
	maxAdded = 256 << 30
)

// CheckSize says what is wrong with a size, if anything.
func CheckSize(s api.Size) error {
	switch {
	case s.CPUs < 1 || s.CPUs > maxCPUs:
		return fmt.Errorf("a sandbox has 1 to %d CPUs, not %d", maxCPUs, s.CPUs)
	case s.MemoryBytes < minMemory || s.MemoryBytes > maxMemory:
		return fmt.Errorf("a sandbox has %s to %s of memory, not %s", size.Format(minMemory), size.Format(maxMemory), size.Format(s.MemoryBytes))
	case s.DiskBytes < minDisk || s.DiskBytes > maxDisk:
		return fmt.Errorf("a sandbox has %s to %s of disk, not %s", size.Format(minDisk), size.Format(maxDisk), size.Format(s.DiskBytes))
	}
	return nil
}

// CheckMaximum says what is wrong with the maximum of a template of some size. Zero fields pass.
func CheckMaximum(m api.Maximum, s api.Size) error {
	switch {
	case m.MaxCPUs != 0 && (m.MaxCPUs < s.CPUs || m.MaxCPUs > maxCPUs):
		return fmt.Errorf("the maximum of CPUs is from the template's own %d to %d, not %d", s.CPUs, maxCPUs, m.MaxCPUs)
	case m.MaxMemoryBytes != 0 && (m.MaxMemoryBytes < s.MemoryBytes || m.MaxMemoryBytes > s.MemoryBytes+maxAdded):
		return fmt.Errorf("the maximum of memory is from the template's own %s to %s more, not %s", size.Format(s.MemoryBytes), size.Format(maxAdded), size.Format(m.MaxMemoryBytes))
	}
	return nil
}

// roundSize rounds up, since memory comes in whole huge pages.
func roundSize(s api.Size) api.Size {
	const step = 2 << 20
	s.MemoryBytes, s.DiskBytes = (s.MemoryBytes+step-1)/step*step, (s.DiskBytes+step-1)/step*step
	return s
}

// SizeOver returns the size that a request asks for, whose zero fields stand for those of own.
func SizeOver(asked, own api.Size) (api.Size, error) {
	s := asked.Over(own)
	if err := CheckSize(s); err != nil {
		return s, api.Errorf(api.CodeInvalidRequest, "%v", err)
	}
	return roundSize(s), nil
}

// holdsFormats reports that only what release 1 can restore may be baked.
func (c *Catalog) holdsFormats() bool { return c.HoldNewFormats != nil && c.HoldNewFormats() != nil }

// shapeOf is the machine on which a build is baked. fixed asks for one that release 1 can restore.
func (r *Builder) shapeOf(t *state.Build, fixed bool) vmm.Shape {
	if fixed || r.catalog.holdsFormats() {
		return vmm.Shape{CPUs: t.CPUs, Memory: t.MemoryBytes}
	}
	most := cmp.Or(t.MaxMemoryBytes, r.DefaultMaximum.MaxMemoryBytes)
	return vmm.Growing(t.CPUs, t.MemoryBytes, cmp.Or(t.MaxCPUs, r.DefaultMaximum.MaxCPUs), min(most, t.MemoryBytes+maxAdded))
}

// SizeOf is the size that a snapshot's guest had.
func SizeOf(s *snapshot.Snapshot) api.Size {
	return api.Size{CPUs: s.Shape.CPUs, MemoryBytes: s.Shape.Memory, DiskBytes: s.Sizes[vmm.DiskFile]}
}
