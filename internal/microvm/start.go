package microvm

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
)

// DefaultStartTimeout is ample for a cold boot under emulation on a busy host.
const DefaultStartTimeout = 2 * time.Minute

// Spec says which guest to start.
type Spec struct {
	vmm.Shape
	// Dir holds the machine's disks, kernel and initramfs.
	Dir string
	// Snapshot has the memory to restore. Nil means a cold boot.
	Snapshot *snapshot.Snapshot
	Identity Identity
	// Timeout bounds the start. Zero means DefaultStartTimeout.
	Timeout time.Duration
	// Prepare, if set, is given the slot before anything runs in it.
	Prepare func(*vmm.Slot) error
}

// Start boots or restores a guest and returns once it can run a command. A
// failure leaves nothing behind but spec.Dir.
func (h *Host) Start(ctx context.Context, spec Spec) (*VM, error) {
	if spec.Timeout == 0 {
		spec.Timeout = DefaultStartTimeout
	}
	slot, err := h.Slots.Take()
	if err != nil {
		return nil, err
	}
	limited, cancel := context.WithTimeout(ctx, spec.Timeout)
	defer cancel()
	vm, err := h.start(limited, slot, spec)
	if err == nil {
		return vm, nil
	}
	if slot.Process != nil && ctx.Err() == nil {
		err = diagnose(err, slot.Process, limited.Err() != nil, spec.Timeout)
	}
	return nil, errors.Join(err, slot.Release())
}

func (h *Host) start(ctx context.Context, slot *vmm.Slot, spec Spec) (*VM, error) {
	if spec.Prepare != nil {
		if err := spec.Prepare(slot); err != nil {
			return nil, err
		}
	}
	machineSpec := vmm.Spec{Shape: spec.Shape, Dir: spec.Dir}
	machineSpec.DiskLimit = h.DiskLimit
	driver := h.Driver
	var token string // a booted agent has none
	if spec.Snapshot != nil {
		var err error
		if driver, err = h.DriverFor(spec.Snapshot.Platform); err != nil {
			return nil, err
		}
		machineSpec.Snapshot, token = spec.Snapshot.Dir, spec.Snapshot.Token
		machineSpec.DiskLimit = spec.Snapshot.Shape.DiskLimit
	}
	machine, err := driver.Start(ctx, slot, machineSpec)
	if err != nil {
		return nil, err
	}
	vm := newVM(slot, machine, driver.Platform(), machineSpec.Shape, spec.Identity)
	ctx, cancel := slot.Process.Bind(ctx)
	defer cancel()
	if spec.Snapshot == nil {
		if err := slot.Process.Console.Await(ctx, protocol.ReadyLine); err != nil {
			return nil, slot.Process.Explain(err)
		}
	}
	if err := vm.wake(ctx, token, spec.Snapshot != nil); err != nil {
		return nil, slot.Process.Explain(err)
	}
	return vm, nil
}

// diagnose finds the most telling account of a failed start.
func diagnose(err error, process *vmm.Process, timedOut bool, limit time.Duration) error {
	if _, rest, found := strings.Cut(process.Console.String(), protocol.FatalPrefix); found {
		reason, _, _ := strings.Cut(rest, "\n")
		return fmt.Errorf("the guest agent gave up: %.1000s", reason)
	}
	if timedOut {
		return &vmm.ExitError{Reason: fmt.Sprintf("the guest did not answer within %v", limit), Console: process.Console.Tail(20)}
	}
	return err
}
