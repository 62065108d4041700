package microvm

import (
	"context"
	"fmt"
	"net"
	"os"

	"github.com/kilnvm/kiln/internal/vmm"
)

// A lateMachine is a VMM that is yet to answer the node which adopts it. It may be waiting for a
// block, for as long as the store is down, and the node must not. Its calls wait for the answer.
type lateMachine struct {
	adopted chan struct{}
	machine vmm.Machine // set before adopted is closed
}

func (h *Host) adoptLater(_ context.Context, slot *vmm.Slot) (vmm.Machine, error) {
	m := &lateMachine{adopted: make(chan struct{})}
	held, letGo := slot.Process.Bind(context.Background())
	slot.Own(vmm.CloserFunc(letGo)) // which is thus closed before all that the adoption opens
	go func() {
		machine, err := h.adoptMachine(held, slot)
		if err == nil {
			m.machine = machine
			close(m.adopted)
		} else if held.Err() == nil {
			slot.Process.TerminateBecause(fmt.Sprint("the node could not take its VM over: ", err))
		}
	}()
	return m, nil
}

func late[T any](ctx context.Context, m *lateMachine, call func(vmm.Machine) (T, error)) (none T, err error) {
	select {
	case <-m.adopted:
		return call(m.machine)
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

func (m *lateMachine) do(ctx context.Context, call func(vmm.Machine, context.Context) error) error {
	_, err := late(ctx, m, func(machine vmm.Machine) (struct{}, error) { return struct{}{}, call(machine, ctx) })
	return err
}

func (m *lateMachine) isAdopted() bool {
	select {
	case <-m.adopted:
		return true
	default:
		return false
	}
}

func (m *lateMachine) Ping(ctx context.Context) error   { return m.do(ctx, vmm.Machine.Ping) }
func (m *lateMachine) Pause(ctx context.Context) error  { return m.do(ctx, vmm.Machine.Pause) }
func (m *lateMachine) Resume(ctx context.Context) error { return m.do(ctx, vmm.Machine.Resume) }
func (m *lateMachine) Stalled() bool                    { return m.isAdopted() && m.machine.Stalled() }

func (m *lateMachine) Dial(ctx context.Context) (net.Conn, error) {
	return late(ctx, m, func(machine vmm.Machine) (net.Conn, error) { return machine.Dial(ctx) })
}

func (m *lateMachine) Save(ctx context.Context, dir string) (vmm.Pages, error) {
	return late(ctx, m, func(machine vmm.Machine) (vmm.Pages, error) { return machine.Save(ctx, dir) })
}

func (m *lateMachine) LeavePager(ctx context.Context, dir string) (bool, error) {
	return late(ctx, m, func(machine vmm.Machine) (bool, error) { return machine.LeavePager(ctx, dir) })
}

func (m *lateMachine) LimitDisks(ctx context.Context, limit vmm.DiskLimit) error {
	return m.do(ctx, func(machine vmm.Machine, ctx context.Context) error { return machine.LimitDisks(ctx, limit) })
}

func (m *lateMachine) SaveSize(memory int64, usage vmm.Usage) vmm.SaveSize {
	if !m.isAdopted() {
		return vmm.SaveSize{Written: usage.Private}
	}
	return m.machine.SaveSize(memory, usage)
}

func (m *lateMachine) Load(ctx context.Context, bay vmm.Drive, paged *os.File, limit vmm.DiskLimit) error {
	return m.do(ctx, func(machine vmm.Machine, ctx context.Context) error { return machine.Load(ctx, bay, paged, limit) })
}

func (m *lateMachine) Regrown(ctx context.Context, size int64) error {
	return m.do(ctx, func(machine vmm.Machine, ctx context.Context) error { return machine.Regrown(ctx, size) })
}

func (m *lateMachine) AddMemory(ctx context.Context, bytes int64) error {
	return m.do(ctx, func(machine vmm.Machine, ctx context.Context) error { return machine.AddMemory(ctx, bytes) })
}

func (m *lateMachine) AddedMemory(ctx context.Context) (int64, error) {
	return late(ctx, m, func(machine vmm.Machine) (int64, error) { return machine.AddedMemory(ctx) })
}
