package standintest

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/vmm"
)

// Silence has the VMM and its guest answer nothing until end is called, while its one thread is
// in a state of vmm.Thread.
func (vm *VM) Silence(state byte) (end func()) {
	silence, end := context.WithCancel(vm.life)
	vm.mu.Lock()
	defer vm.mu.Unlock()
	vm.silence, vm.state = silence, state
	return end
}

// awaitVoice waits for the end of any Silence.
func (m *machine) awaitVoice(ctx context.Context) error {
	m.vm.mu.Lock()
	silence := m.vm.silence
	m.vm.mu.Unlock()
	if silence != nil {
		select {
		case <-silence.Done():
		case <-ctx.Done():
		case <-m.driver.life.Done():
		}
	}
	return errors.Join(ctx.Err(), context.Cause(m.driver.life))
}

func (m *machine) Ping(ctx context.Context) error {
	if err := m.awaitVoice(ctx); err != nil {
		return err
	}
	if err := m.enter(ctx); err != nil {
		return err
	}
	m.vm.leave()
	return nil
}

func (m *machine) Threads() []vmm.Thread {
	m.vm.mu.Lock()
	defer m.vm.mu.Unlock()
	if m.vm.silence == nil || m.vm.silence.Err() != nil {
		return []vmm.Thread{{State: 'S'}}
	}
	return []vmm.Thread{{State: m.vm.state}}
}

// Stalled is false, as on Firecracker.
func (*machine) Stalled() bool { return false }

// FailDisk has the VMM report an error of the host's disk to the node that holds it.
func (vm *VM) FailDisk(errno unix.Errno) {
	vm.mu.Lock()
	slot := vm.slot
	vm.mu.Unlock()
	slot.ReportDiskError(errno)
}
