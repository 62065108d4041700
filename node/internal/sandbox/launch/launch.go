// Package launch starts the VMs of sandboxes, and adopts them after a restart. It changes only the
// record that it is given, and saves nothing: each step comes with its reversal, for the
// caller to run if the record is not saved.
package launch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"time"

	"connectrpc.com/connect"
	"github.com/google/uuid"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/template"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/sandbox/access"
	"github.com/kilnvm/kiln/node/internal/sandbox/disks"
	"github.com/kilnvm/kiln/node/internal/sandbox/pool"
	"github.com/kilnvm/kiln/node/internal/sandbox/share"
	"github.com/kilnvm/kiln/node/internal/sandbox/teardown"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates"
	"github.com/kilnvm/kiln/node/internal/volume"
)

// A Launcher is safe for concurrent use.
type Launcher struct {
	Host      *microvm.Host
	Snapshots *snapshots.Cache
	// Disks has those of each running or failed sandbox.
	Disks     *disks.Set
	Teardown  *teardown.Queue
	Pools     *pool.Set
	Access    *access.Control
	Volumes   *volume.Service
	Shares    *share.Relay
	BootFiles *templates.BootFiles
	// Maximum is for a machine that had none.
	Maximum api.Maximum
	// Timeout bounds a boot or a restore.
	Timeout time.Duration
	Log     *slog.Logger
}

// Start gives a sandbox a VM on new disks, and names them in g.Record.
func (l *Launcher) Start(ctx context.Context, u *undo.Stack, g access.Guest, from Source) (vm *microvm.VM, err error) {
	record := g.Record
	if err := l.Access.TrustCA(ctx, record); err != nil {
		return nil, err
	}
	phase.End(ctx, "admit")
	if vm = l.takeHalted(ctx, u, g, from); vm == nil {
		if vm, err = l.startVM(ctx, u, g, from); err != nil {
			return nil, err
		}
	}
	vm.SetFence(g.Fence)
	if err := l.Access.ApplyLimits(ctx, record, vm); err != nil {
		return nil, err
	}
	if err = vm.Fit(ctx, record.Size, from.Memory == nil); err == nil {
		err = l.mount(ctx, record, vm, from)
	}
	if err != nil {
		return nil, problem.From(err, api.CodeStartFailed)
	}
	l.Disks.Follow(record.Disks, vm)
	if record.Google != nil && !from.Resumes {
		l.writeGoogleLogin(ctx, record, vm)
	}
	if from.Memory == nil && record.Start != "" {
		l.runStartCommand(ctx, record, vm)
	}
	record.Platform, record.Hardware = api.Platform(vm.Platform), vm.Shape().Hardware
	return vm, nil
}

// takeHalted returns nil if there is no guest to be had, or it turns out to be dead.
func (l *Launcher) takeHalted(ctx context.Context, u *undo.Stack, g access.Guest, from Source) *microvm.VM {
	var halted *pool.Guest
	startedFrom := api.StartedFromSnapshot
	if from.Poolable {
		halted, startedFrom = l.Pools.Take(from.Memory, g.Record.Size), api.StartedFromPool
	} else if from.Resumes {
		halted = l.Pools.Standbys.Take(ctx, from.Memory)
	}
	if l.Pools.Standbys.MakeRoom(); halted == nil {
		return nil
	}
	defer l.Host.Traffic.Begin()()
	err := l.connect(g, halted.VM.Slot)
	if phase.End(ctx, "pool"); err == nil {
		err = halted.VM.Assume(ctx, g.Record.Identity)
	}
	if err != nil {
		if ctx.Err() == nil {
			l.Log.Warn("a halted guest is of no use; restoring another", "error", err)
		}
		halted.Discard()
		return nil
	}
	u.Push(halted.Discard)
	g.Record.Disks, g.Record.StartedFrom = halted.Disks, startedFrom
	return halted.VM
}

// LoadAhead has the VM of a resume loaded while the sandbox is not yet known to be this node's.
// It runs only once Start has taken it. u drops it otherwise.
func (l *Launcher) LoadAhead(u *undo.Stack, tenant string, from Source) {
	if from.Resumes && from.Partial == nil {
		u.Push(l.Pools.Standbys.Load(from.Memory, tenant))
	}
}

func (l *Launcher) startVM(ctx context.Context, u *undo.Stack, g access.Guest, from Source) (*microvm.VM, error) {
	name, flushed, err := l.addDisks(from)
	if err != nil {
		return nil, err
	}
	var vm *microvm.VM
	u.Push(func() { l.Teardown.Add(vm, name) })
	crashpoint.Reach(crashpoint.CreateDisks)
	phase.End(ctx, "disks")

	record := g.Record
	record.Disks, record.StartedFrom = name, api.StartedFromSnapshot
	var shape vmm.Shape
	if from.Memory != nil {
		shape = from.Memory.Shape
	} else {
		record.StartedFrom, record.Identity.BootID = api.StartedFromBoot, uuid.NewString()
		if shape, err = l.prepareBoot(ctx, record, &from); err != nil {
			return nil, errors.Join(err, flushed())
		}
	}
	starting, done := l.Disks.UnlessLost(ctx, name)
	defer done()
	vm, err = l.Host.Start(starting, microvm.Spec{
		Shape: shape, Dir: l.Disks.Dir(name), Snapshot: from.Memory, Partial: from.Partial, Identity: record.Identity, Tenant: record.Tenant, Timeout: l.Timeout,
		Prepare: func(slot *vmm.Slot) error { return l.connect(g, slot) },
	})
	flushErr := flushed()
	if err != nil {
		// A guest that was waiting for a block has either been given up, or run out of time.
		exit, _ := errors.AsType[*vmm.ExitError](err)
		waited := starting.Err() != nil || exit != nil && exit.Silent
		if _, _, cause := l.Disks.Progress(name); cause != nil && waited && ctx.Err() == nil {
			err = cause
		}
		return nil, problem.From(fmt.Errorf("start the VM: %w", err), api.CodeStartFailed)
	}
	return vm, flushErr
}

// connect opens a slot's ways out: to the world, and to the guest's shared volumes.
func (l *Launcher) connect(g access.Guest, slot *vmm.Slot) error {
	return errors.Join(l.Access.Connect(g, slot), l.Shares.Connect(g, slot))
}

func (l *Launcher) addDisks(from Source) (name string, flushed func() error, err error) {
	if from.Partial != nil {
		return l.Disks.AddPartial(from.Partial, from.Memory != nil)
	}
	return l.Disks.Add(from.Disks)
}

// writeGoogleLogin does not fail, since no guest may keep itself from a start.
func (l *Launcher) writeGoogleLogin(ctx context.Context, record *state.Sandbox, vm *microvm.VM) {
	ctx, cancel := context.WithTimeout(ctx, l.Timeout)
	defer cancel()
	if err := access.WriteGoogleLogin(ctx, vm); err != nil {
		l.Log.Warn("Google's libraries will find no login in the guest", "sandbox", record.ID, "error", err)
	}
}

// runStartCommand brings back a template's workload after a boot. If it cannot, the
// sandbox is still worth having for its disk.
func (l *Launcher) runStartCommand(ctx context.Context, record *state.Sandbox, vm *microvm.VM) {
	waiting, cancel := context.WithTimeout(ctx, l.Timeout)
	defer cancel()
	if _, err := vm.AwaitServices(waiting, io.Discard); err != nil {
		l.Log.Warn("the services may not have started", "sandbox", record.ID, "error", err)
	}
	ctx, cancel = context.WithTimeout(ctx, l.Timeout)
	defer cancel()
	stream, err := vm.Exec.Start(ctx, connect.NewRequest(&guestv1.StartRequest{
		Id: api.StartProcessID, Command: &guestv1.Command{Argv: template.Argv(record.Start)},
	}))
	if err == nil {
		stream.Receive()
		err = errors.Join(stream.Err(), stream.Close())
	}
	if err != nil {
		l.Log.Warn("the start command did not run", "sandbox", record.ID, "error", err)
	}
}

func shapeOf(record *state.Sandbox) vmm.Shape {
	return vmm.Shape{CPUs: record.CPUs, Memory: record.MemoryBytes, Hardware: record.Hardware}
}
