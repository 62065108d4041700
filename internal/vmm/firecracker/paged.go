package firecracker

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/kilnvm/kiln/internal/vmm"
)

// pagedMark is in the slot for as long as the VMM has the file of that name from the pager.
func (m *machine) pagedMark(name string) string { return filepath.Join(m.slot.Dir, "paged-"+name) }

func (m *machine) isPaged(name string) bool {
	_, err := os.Stat(m.pagedMark(name))
	return err == nil
}

func (m *machine) mountPaged(mounts map[string]*os.File) (err error) {
	for name := range mounts {
		err = errors.Join(err, os.WriteFile(m.pagedMark(name), nil, 0o600))
	}
	return errors.Join(err, m.slot.Process.MountInJail(mounts))
}

// LeavePager swaps the disks. Memory stays mapped from the file that it was loaded from.
func (m *machine) LeavePager(ctx context.Context, dir string) (bool, error) {
	defer m.api.Close()
	for _, d := range vmm.DrivesIn(dir) {
		name := d.File
		if !m.isPaged(name) {
			continue
		}
		// To remove the name takes the mount off it.
		if err := errors.Join(os.RemoveAll(filepath.Join(m.jail, name)), vmm.Link(m.jail, dir, name)); err != nil {
			return false, err
		}
		if err := m.api.updateDrive(ctx, d.ID, name, nil); err != nil {
			return false, err
		}
		if err := os.Remove(m.pagedMark(name)); err != nil {
			return false, err
		}
	}
	return !m.isPaged(vmm.MemoryFile), nil
}
