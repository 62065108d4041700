package microvm

import (
	"context"
	"errors"
	"fmt"
	"net"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/vmm"
)

// Load gives an empty bay the file that the VM's folder now has for it. That was made from origin, and
// if it is partial the pager serves it, until LeavePager.
func (vm *VM) Load(ctx context.Context, bay vmm.Drive, origin string) error {
	ctx, cancel := vm.callContext(ctx)
	defer cancel()
	tied := vm.Slot.Fetching()
	paged, err := vm.host.serve(vm.Slot, vm.Slot.MachineDir(), bay, origin)
	if err != nil {
		return err
	}
	if paged != nil {
		defer paged.Close()
		if !tied {
			vm.Slot.FollowPager()
		}
	}
	vm.Slot.DrivesChanged()
	return vm.Slot.Process.Explain(vm.controls.do(ctx, func(m vmm.Machine) error { return m.Load(ctx, bay, paged, vm.Shape().DiskLimit) }))
}

// Mount has the guest mount volumes, whose bays are loaded or whose servers can be reached.
func (vm *VM) Mount(ctx context.Context, request *guestv1.MountRequest) error {
	ctx, cancel := vm.callContext(ctx)
	defer cancel()
	return vm.Slot.Process.Explain(vm.ask(ctx, func(ctx context.Context) error {
		_, err := vm.control.Mount(ctx, connect.NewRequest(request))
		return asRefusal(err)
	}))
}

// ErrNoNamespace is why a host on QEMU's user networking cannot share volumes.
var ErrNoNamespace = errors.New("a guest on user networking cannot reach its node")

// DialShare connects to the server of the volume that the guest shares. The connection ends with the
// VM, and is behind its fence and within its bandwidth.
func (vm *VM) DialShare(ctx context.Context, readOnly bool) (net.Conn, error) {
	if vm.Slot.Net == nil {
		return nil, ErrNoNamespace
	}
	link, err := vm.openBy(ctx, func(ctx context.Context) (net.Conn, error) { return vm.Slot.Net.DialShare(ctx, readOnly) })
	if err != nil {
		return nil, fmt.Errorf("reach the volume's server: %w", err)
	}
	return vm.Ports.pace(link), nil
}
