package launch

import (
	"context"
	"errors"
	"path/filepath"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/state"
)

// prepareBoot returns the machine that a sandbox's new disks are to boot on. One that was fixed stays
// so until its size changes. It then gets today's kernel and agent, for which from must be whole.
func (l *Launcher) prepareBoot(ctx context.Context, record *state.Sandbox, from *Source) (shape vmm.Shape, err error) {
	h, dir := from.Hardware, l.Disks.Dir(record.Disks)
	if h.Fixed() && record.Size == from.Size {
		return vmm.Shape{CPUs: record.CPUs, Memory: record.MemoryBytes}, nil
	}
	if h.Fixed() {
		if err := l.Disks.Settle(ctx, record.Disks); err != nil {
			return shape, err
		}
		if record.Kernel, err = l.BootFiles.Renew(ctx, dir); err != nil {
			return shape, err
		}
		h, from.Partial = vmm.Hardware{MaxCPUs: l.Maximum.MaxCPUs, MaxMemory: l.Maximum.MaxMemoryBytes, OldDisk: true}, nil
	}
	shape = vmm.Growing(record.CPUs, record.MemoryBytes, h.MaxCPUs, h.MaxMemory)
	if shape.Hardware.OldDisk = h.OldDisk; h.OldDisk {
		err = microvm.GrowDisk(dir, record.DiskBytes) // which the agent fills before it mounts it
	}
	return shape, err
}

// mount loads the volumes that a guest does not have yet, and has it mount them. After a boot it
// mounts them all.
func (l *Launcher) mount(ctx context.Context, record *state.Sandbox, vm *microvm.VM, from Source) error {
	if len(record.Mounts) == 0 || from.Memory != nil && !from.Unmounted {
		return nil
	}
	defer phase.End(ctx, "mount")
	flushed, err := l.Disks.AddVolumes(record.Disks, from.Volumes)
	if err != nil {
		return err
	}
	for _, v := range from.Volumes {
		if err == nil {
			err = vm.Load(ctx, v.Bay, filepath.Join(v.Content.Dir, vmm.DiskFile))
		}
	}
	request := &guestv1.MountRequest{Enter: record.Serves, Share: record.Shares}
	for _, m := range record.Mounts {
		request.Volumes = append(request.Volumes, &guestv1.Volume{Path: m.Path, ReadOnly: m.ReadOnly, Shared: m.Shared, Index: uint32(m.Index)})
	}
	if err == nil {
		err = vm.Mount(ctx, request)
	}
	if refusal, ok := errors.AsType[microvm.GuestRefusal](err); ok {
		err = api.Errorf(api.CodeGuestError, "the guest cannot %v", refusal)
	}
	return errors.Join(err, flushed())
}

// ServerDisk is the size of the private disk of a volume's server.
const ServerDisk = 64 << 20

// OpenServer returns what a volume's server boots from.
func (l *Launcher) OpenServer(ctx context.Context) (Source, error) {
	dir, err := l.BootFiles.Empty(ctx, ServerDisk)
	return Source{Disks: dir, Hardware: vmm.Hardware{MaxCPUs: 1}}, err
}
