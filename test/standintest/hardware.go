package standintest

import (
	"context"
	"errors"
	"os"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/vmm"
)

func (m *machine) Load(ctx context.Context, bay vmm.Drive, _ *os.File, _ vmm.DiskLimit) error {
	return m.call(ctx, func() error {
		for _, served := range m.driver.pager.take(m.vm.slot) {
			m.vm.devices[bay.File] = served
		}
		return errors.Join(vmm.Link(m.vm.dir, m.vm.slot.MachineDir(), bay.File), m.vm.devices.open(m.vm.dir))
	})
}

func (m *machine) Regrown(ctx context.Context, _ int64) error {
	return m.call(ctx, func() error { return nil })
}

// AddMemory is obeyed at once.
func (m *machine) AddMemory(ctx context.Context, bytes int64) error {
	return m.call(ctx, func() error {
		m.vm.memory.Added = bytes
		return nil
	})
}

func (m *machine) AddedMemory(ctx context.Context) (bytes int64, err error) {
	err = m.call(ctx, func() error {
		bytes = m.vm.memory.Added
		return nil
	})
	return bytes, err
}

func (a agent) SetSize(ctx context.Context, r *connect.Request[guestv1.SizeRequest]) (*connect.Response[guestv1.SizeResponse], error) {
	return connect.NewResponse(&guestv1.SizeResponse{}), a.serve(ctx, r.Header(), false, func() error {
		if r.Msg.AddedMemory > a.vm.memory.Added {
			return errors.New("the memory has not been added")
		}
		a.vm.memory.CPUs = int(r.Msg.Cpus)
		return nil
	})
}

// Mount knows no shared volumes, since it has no network.
func (a agent) Mount(ctx context.Context, r *connect.Request[guestv1.MountRequest]) (*connect.Response[guestv1.MountResponse], error) {
	return connect.NewResponse(&guestv1.MountResponse{}), a.serve(ctx, r.Header(), false, func() error {
		for _, v := range r.Msg.Volumes {
			file := vmm.Bays[v.Index].File
			if v.Shared || a.vm.devices[file] == nil {
				return errors.New("no such device")
			}
			if err := a.vm.wait(func() error { return a.vm.readHead(a.vm.life, file) }); err != nil {
				return err
			}
			a.vm.memory.Mounts[v.Path] = file
		}
		return nil
	})
}
