package firecracker

import (
	"context"
	"errors"
	"os"

	"github.com/kilnvm/kiln/internal/vmm"
)

// EmptyFile is in each jail, and behind all empty bays. Firecracker refuses a request that goes past a
// file's end, so no guest can write to it.
const EmptyFile = "empty"

// allowWrites is for the only ones of a machine's files that the VMM's user may write.
func (m *machine) allowWrites(drives ...vmm.Drive) (err error) {
	for _, path := range vmm.WritableFiles(m.slot.MachineDir(), drives) {
		err = errors.Join(err, os.Chown(path, m.slot.UID, m.slot.UID))
	}
	return err
}

func (m *machine) LimitDisks(ctx context.Context, limit vmm.DiskLimit) error {
	for _, d := range m.slot.Drives() {
		if err := m.api.updateDrive(ctx, d.ID, "", &limit); err != nil {
			return err
		}
	}
	return nil
}

func (m *machine) Load(ctx context.Context, bay vmm.Drive, paged *os.File, limit vmm.DiskLimit) error {
	defer m.api.Close()
	err := errors.Join(vmm.Link(m.jail, m.slot.MachineDir(), bay.File), m.allowWrites(bay))
	if err == nil && paged != nil {
		err = m.mountPaged(map[string]*os.File{bay.File: paged})
	}
	if err != nil {
		return err
	}
	return m.api.updateDrive(ctx, bay.ID, bay.File, &limit)
}

func (m *machine) Regrown(ctx context.Context, _ int64) error {
	defer m.api.Close()
	return m.api.updateDrive(ctx, vmm.PrivateDrive.ID, vmm.DiskFile, nil)
}
