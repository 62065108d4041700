package microvm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
)

// DefaultStartTimeout is ample for a cold boot under emulation on a busy host.
const DefaultStartTimeout = 2 * time.Minute

// Spec says which guest to start.
type Spec struct {
	vmm.Shape
	// Dir holds the VM's disks, kernel and initramfs.
	Dir string
	// Snapshot has the memory to restore. Nil means a cold boot.
	Snapshot *snapshot.Snapshot
	// Partial, if set, is the partial snapshot that Dir was made from, and Snapshot if there is one.
	// The pager serves what it lacks, until VM.LeavePager.
	Partial  *snapshot.Snapshot
	Identity Identity
	// Tenant is whose turn a restore waits for. Empty means the node's own.
	Tenant string
	// Build marks a guest whose work can be repeated, and that no sandbox's record names.
	Build bool
	// Timeout bounds the start. Zero means DefaultStartTimeout.
	Timeout time.Duration
	// Prepare, if set, is given the slot before any guest runs in it.
	Prepare func(*vmm.Slot) error
	// Background marks a start that nobody is waiting for. It leaves the spare slots
	// to those that somebody is.
	Background bool
	// Halted has a restore return before the guest has run at all, with no Identity. Assume follows.
	Halted bool

	asleep time.Time // as in vmm.Spec
}

// Start boots or restores a guest and returns once it can run a command. A
// failure leaves nothing behind but spec.Dir.
func (h *Host) Start(ctx context.Context, spec Spec) (_ *VM, err error) {
	spec.Timeout = cmp.Or(spec.Timeout, DefaultStartTimeout)
	if !spec.Background {
		defer h.Traffic.Begin()()
	}
	driver := h.Driver
	if spec.Snapshot != nil {
		if driver, err = h.DriverFor(spec.Snapshot.Platform); err != nil {
			return nil, err
		}
		done, err := h.awaitRestore(ctx, spec)
		if err != nil {
			return nil, err
		}
		defer done()
	}
	limited, cancel := context.WithTimeout(ctx, spec.Timeout)
	defer cancel()
	var place *prepared
	if driver == h.Driver && !spec.Background {
		place = h.spares.take(spec.Shape)
	}
	if place == nil {
		if place, err = h.prepare(limited, driver); err != nil {
			return nil, err
		}
	}
	vm, err := h.start(limited, place, driver, spec)
	if err == nil {
		if spec.Build {
			h.builds.add(vm, spec.Tenant)
		}
		return vm, nil
	}
	if process := place.slot.Process; process != nil && ctx.Err() == nil {
		err = diagnose(err, process, limited.Err() != nil, spec.Timeout)
	}
	return nil, errors.Join(err, place.slot.Release())
}

// awaitRestore waits for a restore's turn, and has its memory read ahead.
func (h *Host) awaitRestore(ctx context.Context, spec Spec) (done func(), err error) {
	if done, err = h.Traffic.awaitTurn(ctx, spec.Tenant); err != nil {
		return nil, err
	}
	phase.End(ctx, "queue")
	if spec.Partial == nil {
		spec.Snapshot.Prefetch()
	}
	phase.End(ctx, "prefetch")
	return done, nil
}

// load gives a prepared slot its machine, and returns the shape that this has.
func (h *Host) load(ctx context.Context, place *prepared, driver vmm.Driver, spec Spec) (machine vmm.Machine, _ vmm.Shape, err error) {
	slot := place.slot
	machineSpec := vmm.Spec{Shape: spec.Shape, Dir: spec.Dir, Halted: spec.Halted, Asleep: spec.asleep}
	machineSpec.DiskLimit = h.DiskLimit
	if s := spec.Snapshot; s != nil {
		machineSpec.Snapshot, machineSpec.DiskLimit = s.Dir, s.Shape.DiskLimit
		// With this, a capture passes the working set on, even under a later node.
		err = s.LinkManifest(slot.Dir)
	}
	if err == nil {
		err = slot.Limit(spec.Shape, driver.Overhead())
	}
	if err == nil {
		slot.Place(spec.Shape)
		phase.End(ctx, "slot")
		machine, err = h.startMachine(ctx, place, spec, machineSpec)
	}
	return machine, machineSpec.Shape, err
}

func (h *Host) start(ctx context.Context, place *prepared, driver vmm.Driver, spec Spec) (*VM, error) {
	slot, began := place.slot, time.Now()
	if spec.Prepare != nil {
		if err := spec.Prepare(slot); err != nil {
			return nil, err
		}
	}
	machine, shape, err := h.load(ctx, place, driver, spec)
	if err != nil {
		return nil, err
	}
	phase.End(ctx, "vmm")
	token, platform := "", driver.Platform() // a booted agent has no token
	if s := spec.Snapshot; s != nil {
		token, platform = s.Token, restoredPlatform(driver, s.Platform)
	}
	vm := h.newVM(slot, newControls(machine), platform, shape, spec.Identity)
	if vm.cutOff = spec.Snapshot != nil; spec.Halted {
		vm.identity.Token = token
		vm.controls.setHalted(true)
		return vm, nil
	}
	ctx, cancel := slot.Process.Bind(ctx)
	defer cancel()
	if spec.Snapshot == nil {
		if err := slot.Process.Console.Await(ctx, protocol.ReadyLine); err != nil {
			return nil, slot.Process.Explain(err)
		}
		phase.End(ctx, "boot")
	}
	if err := vm.greet(ctx, token); err != nil {
		return nil, slot.Process.Explain(err)
	}
	if spec.Snapshot != nil {
		h.Traffic.scaleLinger(time.Since(began))
	} else if !vm.takesMemory {
		vm.reshape(func(s *vmm.Shape) { s.Hardware.MaxMemory = s.Hardware.BootMemory })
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
		return &vmm.ExitError{Reason: fmt.Sprintf("the guest did not answer within %v", limit), Console: process.Console.Tail(20), Silent: true}
	}
	return err
}
