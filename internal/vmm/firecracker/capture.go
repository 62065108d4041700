package firecracker

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
)

// diffBase, in the slot and outside the jail, is a hard link to the memory as it
// was when the dirty bitmap was last cleared: the last capture, else the file
// that the VM was loaded from. A capture writes the dirty pages onto a clone of
// it. The link exists only while that is true, so after a failed capture, or a
// crash of the node in mid-capture, the next one is a full capture.
const diffBase = "diff-base"

// maxExtents is where a diff base is rewritten instead of cloned. Each scattered
// diff fragments the file, and a clone's cost follows the number of extents.
const maxExtents = 16384

// The files in the jail that Firecracker captures into.
const (
	capturedMemory = "captured-memory"
	capturedState  = "captured-state"
)

func (m *machine) firstDiffBase(spec vmm.Spec) error {
	base := filepath.Join(m.slot.Dir, diffBase)
	if spec.Snapshot != "" {
		return os.Link(filepath.Join(spec.Snapshot, vmm.MemoryFile), base)
	}
	if err := os.WriteFile(base, nil, 0o644); err != nil {
		return err
	}
	return os.Truncate(base, spec.Memory)
}

func (m *machine) Save(ctx context.Context, dir string) error {
	if err := m.Pause(ctx); err != nil {
		return err
	}
	memory, err := m.createInJail(capturedMemory)
	if err != nil {
		return err
	}
	defer discard(memory)
	state, err := m.createInJail(capturedState)
	if err != nil {
		return err
	}
	defer discard(state)

	base := filepath.Join(m.slot.Dir, diffBase)
	kind := "Diff"
	if err := cloneBase(memory, base); errors.Is(err, fs.ErrNotExist) {
		kind = "Full"
	} else if err != nil {
		return err
	}
	if err := os.RemoveAll(base); err != nil {
		return err
	}
	if err := m.api.snapshot(ctx, kind, capturedMemory, capturedState); err != nil {
		return err
	}
	// What is published is a new inode, which the VMM has never held.
	published := filepath.Join(dir, vmm.MemoryFile)
	if err := errors.Join(clone.To(published, memory), clone.To(filepath.Join(dir, vmm.StateFile), state)); err != nil {
		return err
	}
	return os.Link(published, base)
}

// SaveSize goes by faults, since a page that the guest has given back stays dirty.
func (m *machine) SaveSize(memory int64, usage vmm.Usage) vmm.SaveSize {
	base := filepath.Join(m.slot.Dir, diffBase)
	if _, err := os.Stat(base); err != nil {
		return vmm.SaveSize{Written: memory + vmm.StateSize}
	}
	return vmm.SaveSize{Written: min(max(usage.Private, usage.Faulted), memory) + vmm.StateSize, Cloned: sparse.Allocated(base)}
}

func cloneBase(dst *os.File, path string) error {
	base, err := os.Open(path)
	if err != nil {
		return err
	}
	defer base.Close()
	if clone.Extents(base) > maxExtents {
		return clone.Rewrite(dst, base)
	}
	return clone.File(dst, base)
}

// createInJail makes an empty file for the VMM to write. The node goes on using
// the descriptor, because the VMM could point the name elsewhere.
func (m *machine) createInJail(name string) (*os.File, error) {
	path := filepath.Join(m.jail, name)
	if err := os.RemoveAll(path); err != nil {
		return nil, err
	}
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	if err := f.Chown(m.slot.UID, m.slot.UID); err != nil {
		discard(f)
		return nil, err
	}
	return f, nil
}

func discard(f *os.File) {
	_ = os.Remove(f.Name())
	_ = f.Close()
}
