package qemu

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/kilnvm/kiln/internal/vmm"
)

// emptySize is what an empty bay claims to hold, though it keeps nothing. QEMU cannot tell a guest
// that a read-only drive has grown, so no volume is larger.
const emptySize = 2 * vmm.MaxDrive

// driveArguments describes a drive that has a file, or is an empty bay.
func driveArguments(d vmm.Drive, file string, limit vmm.DiskLimit) []string {
	// A throttle is no part of the saved state, so a restore is told of it anew.
	options := fmt.Sprintf("id=%s,node-name=%[1]s-raw,if=none,format=raw,throttling.bps-total=%d,throttling.iops-total=%d", d.ID, limit.BytesPerSecond, limit.OpsPerSecond)
	if d.ReadOnly {
		options += ",readonly=on,werror=report"
	} else {
		options += ",werror=enospc"
	}
	if file == "" {
		options += fmt.Sprintf(",file.driver=null-co,file.read-zeroes=on,file.size=%d", emptySize)
	} else {
		options += ",file.locking=off,file=" + file
	}
	return []string{"-drive", options, "-device", "virtio-blk-device,drive=" + d.ID}
}

func (m *machine) LimitDisks(ctx context.Context, limit vmm.DiskLimit) error {
	for _, d := range m.slot.Drives() {
		if err := m.limit(ctx, d, limit); err != nil {
			return err
		}
	}
	return nil
}

func (m *machine) limit(ctx context.Context, d vmm.Drive, limit vmm.DiskLimit) error {
	return m.monitor.call(ctx, "block_set_io_throttle", object{
		"device": d.ID, "bps": limit.BytesPerSecond, "iops": limit.OpsPerSecond,
		"bps_rd": 0, "bps_wr": 0, "iops_rd": 0, "iops_wr": 0, // all are required
	}, nil)
}

func (m *machine) Load(ctx context.Context, bay vmm.Drive, paged *os.File, limit vmm.DiskLimit) error {
	path := filepath.Join(m.slot.MachineDir(), bay.File)
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	if paged != nil {
		path = fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), paged.Fd())
	}
	file := object{"driver": "file", "node-name": bay.ID + "-file", "filename": path, "read-only": bay.ReadOnly, "locking": "off"}
	if err := m.monitor.call(ctx, "blockdev-add", file, nil); err != nil {
		return err
	}
	raw := object{"driver": "raw", "node-name": bay.ID + "-raw", "file": file["node-name"], "read-only": bay.ReadOnly, "size": info.Size()}
	if err := m.monitor.call(ctx, "blockdev-reopen", object{"options": []object{raw}}, nil); err != nil {
		return err
	}
	return m.limit(ctx, bay, limit)
}

func (m *machine) Regrown(ctx context.Context, size int64) error {
	return m.monitor.call(ctx, "block_resize", object{"device": vmm.PrivateDrive.ID, "size": size}, nil)
}
