package microvm

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/kilnvm/kiln/internal/vmm"
)

// ErrHalted ends a call that needs the guest to answer, once its CPUs are stopped.
var ErrHalted = errors.New("the guest is halted")

// A controls is a VM's machine, and what is known of its CPUs. No guest can keep a caller
// waiting here, since the turn is never held during a call to the guest.
type controls struct {
	turn    *semaphore.Weighted
	retired atomic.Bool // by handOver

	mu      sync.Mutex
	present vmm.Machine     // nil while the guest sleeps
	running context.Context // ends when the CPUs stop
	stop    context.CancelFunc
}

func newControls(machine vmm.Machine) *controls {
	c := &controls{present: machine, turn: semaphore.NewWeighted(1)}
	c.running, c.stop = context.WithCancel(context.Background())
	return c
}

// do runs f as the only call to the machine.
func (c *controls) do(ctx context.Context, f func(vmm.Machine) error) error {
	if err := c.turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.turn.Release(1)
	if c.retired.Load() {
		return net.ErrClosed
	}
	if m := c.machine(); m != nil {
		return f(m)
	}
	return errAsleep
}

func (c *controls) machine() vmm.Machine {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.present
}

func (c *controls) setMachine(m vmm.Machine) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.present = m
}

func (c *controls) dial(ctx context.Context) (net.Conn, error) {
	if m := c.machine(); m != nil {
		return m.Dial(ctx)
	}
	return nil, errAsleep
}

// unlessAsleep is for a call that a sleeping guest has no need of.
func unlessAsleep(err error) error {
	if errors.Is(err, errAsleep) {
		return nil
	}
	return err
}

// handOver returns new controls of a halted machine, so that no late call to c can stop it again.
func (c *controls) handOver() *controls {
	c.retired.Store(true)
	next := newControls(c.machine())
	next.turn = c.turn
	next.setHalted(true)
	return next
}

func (c *controls) setHalted(halted bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if halted {
		c.stop()
	} else if c.running.Err() != nil {
		c.running, c.stop = context.WithCancel(context.Background())
	}
}

func (c *controls) current() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.running
}

// Halted reports that the guest's CPUs have been stopped, by Halt, by a Capture, by Sleep, or by
// a VMM that waits for room on the disk.
func (vm *VM) Halted() bool {
	m := vm.controls.machine()
	return m == nil || vm.controls.current().Err() != nil || m.Stalled()
}

// Halt stops the guest's CPUs, and its disks with them, until Resume. It may be called at
// any time, and needs nothing of the guest.
func (vm *VM) Halt(ctx context.Context) error {
	ctx, cancel := vm.callContext(ctx)
	defer cancel()
	return vm.Slot.Process.Explain(unlessAsleep(vm.controls.do(ctx, func(m vmm.Machine) error {
		err := m.Pause(ctx)
		if err == nil {
			vm.controls.setHalted(true)
		}
		return err
	})))
}

// unhalt starts the guest's CPUs.
func (vm *VM) unhalt(ctx context.Context) error {
	return vm.controls.do(ctx, func(m vmm.Machine) error {
		err := m.Resume(ctx)
		if err == nil {
			vm.controls.setHalted(false)
		}
		return err
	})
}

// ask runs a call to the guest, which fails with ErrHalted if the guest is or becomes so.
func (vm *VM) ask(ctx context.Context, call func(context.Context) error) error {
	running := vm.controls.current()
	if running.Err() != nil {
		return ErrHalted
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(running, cancel)()
	err := call(ctx)
	if err != nil && running.Err() != nil {
		return ErrHalted
	}
	return err
}

// askAside is ask for a guest whose other calls must wait, because of its sleep.
func (vm *VM) askAside(ctx context.Context, call func(ctx context.Context, aside *Agent) error) error {
	dial := vm.controls.dial
	if vm.Slot.Net != nil {
		dial = vm.Slot.Net.DialPastHold
	}
	aside := newAgent(dial, vm.identity.Token)
	defer aside.Close()
	defer aside.transport.CloseIdleConnections() // which is done by the time that it returns
	return vm.ask(ctx, func(ctx context.Context) error { return call(ctx, aside) })
}
