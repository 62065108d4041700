package sandbox

import (
	"context"
	"errors"
	"fmt"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/template"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A source is what a VM starts from. It is only read.
type source struct {
	disks  string             // a snapshot's folder, or a failed sandbox's
	memory *snapshot.Snapshot // nil for a boot
	// poolable lets a pooled guest of memory stand in for a restore.
	poolable bool
}

// sourceOf never falls back to a boot unasked.
func sourceOf(s *snapshot.Snapshot, boot bool) (source, error) {
	if boot {
		return source{disks: s.Dir}, nil
	}
	if !s.HasMemory() {
		return source{}, api.Errorf(api.CodeNoMemory, `the snapshot is of the disk alone, so no process can go on; ask for a boot (--boot, or "boot": true)`)
	}
	return source{disks: s.Dir, memory: s}, nil
}

// open holds one of a sandbox's snapshots, fetching it from the store if need be.
func (m *Manager) open(ctx context.Context, record *state.Sandbox, s *state.Snapshot, memory bool) (*snapshot.Snapshot, func(), error) {
	return m.Snapshots.Open(ctx, snapshots.Want{Tenant: record.Tenant, ID: s.ID, Memory: memory, Uploaded: s.Uploaded, Like: record.BakeID})
}

// openSource is open for a VM to start from. It spares the download of a snapshot
// that could not be restored here.
func (m *Manager) openSource(ctx context.Context, record *state.Sandbox, s *state.Snapshot, boot bool) (source, func(), error) {
	if !boot && !s.DiskOnly {
		if _, err := m.Host.DriverFor(vmm.Platform(s.Platform)); err != nil {
			return source{}, nil, err
		}
	}
	opened, release, err := m.open(ctx, record, s, !boot)
	if err != nil {
		return source{}, nil, err
	}
	from, err := sourceOf(opened, boot)
	if err != nil {
		release()
	}
	return from, release, err
}

// launch gives record a VM on new disks, and makes record say so. Until the record
// is saved, u can take it all back.
func (m *Manager) launch(ctx context.Context, u *undo.Stack, record *state.Sandbox, from source) (vm *microvm.VM, err error) {
	if err := m.trust(ctx, record); err != nil {
		return nil, err
	}
	phase.End(ctx, "admit")
	if from.poolable {
		vm = m.takeFromPool(ctx, u, record, from)
	}
	if vm == nil {
		if vm, err = m.startVM(ctx, u, record, from); err != nil {
			return nil, err
		}
	}
	vm.SetFence(m.fence(record))
	if err := m.applyLimits(ctx, record, vm); err != nil {
		return nil, err
	}
	if from.memory == nil && record.Start != "" {
		m.runStartCommand(ctx, record, vm)
	}
	record.Pause, record.LostOn, record.Platform = nil, "", api.Platform(vm.Platform)
	m.enter(record, api.StateRunning)
	return vm, nil
}

// takeFromPool returns nil if there is no guest to be had, or it turns out to be dead.
func (m *Manager) takeFromPool(ctx context.Context, u *undo.Stack, record *state.Sandbox, from source) *microvm.VM {
	defer m.Host.Traffic.Begin()()
	guest := m.Pools.Take(from.memory)
	if guest == nil {
		return nil
	}
	err := m.connect(record, guest.VM.Slot)
	if phase.End(ctx, "pool"); err == nil {
		err = guest.VM.Assume(ctx, record.Identity)
	}
	if err != nil {
		if ctx.Err() == nil {
			m.Log.Warn("a pooled guest is of no use; restoring another", "error", err)
		}
		m.Pools.Discard(guest)
		return nil
	}
	u.Push(func() { m.Pools.Discard(guest) })
	record.Disks, record.StartedFrom = guest.Disks, api.StartedFromPool
	return guest.VM
}

func (m *Manager) startVM(ctx context.Context, u *undo.Stack, record *state.Sandbox, from source) (*microvm.VM, error) {
	name, flushed, err := m.Disks.Add(from.disks)
	if err != nil {
		return nil, err
	}
	u.Push(func() { m.Disks.Remove(name) })
	crashpoint.Reach(crashpoint.CreateDisks)
	phase.End(ctx, "disks")

	record.Disks, record.StartedFrom = name, api.StartedFromSnapshot
	if from.memory == nil {
		record.StartedFrom, record.Identity.BootID = api.StartedFromBoot, microvm.NewBootID()
	}
	vm, err := m.Host.Start(ctx, microvm.Spec{
		Shape: shapeOf(record), Dir: m.Disks.Dir(name), Snapshot: from.memory, Identity: record.Identity, Timeout: m.StartTimeout,
		Prepare: func(slot *vmm.Slot) error { return m.connect(record, slot) },
	})
	flushErr := flushed()
	if err != nil {
		return nil, problem.From(fmt.Errorf("start the VM: %w", err), api.CodeStartFailed)
	}
	u.Push(func() { m.stop(vm) })
	return vm, flushErr
}

// runStartCommand brings back a template's workload after a boot. If it cannot, the
// sandbox is still worth having for its disk.
func (m *Manager) runStartCommand(ctx context.Context, record *state.Sandbox, vm *microvm.VM) {
	ctx, cancel := context.WithTimeout(ctx, m.StartTimeout)
	defer cancel()
	stream, err := vm.Exec.Start(ctx, connect.NewRequest(&guestv1.StartRequest{
		Id: "start", Command: &guestv1.Command{Argv: template.Argv(record.Start)},
	}))
	if err == nil {
		stream.Receive()
		err = errors.Join(stream.Err(), stream.Close())
	}
	if err != nil {
		m.Log.Warn("the start command did not run", "sandbox", record.ID, "error", err)
	}
}

func shapeOf(record *state.Sandbox) vmm.Shape {
	return vmm.Shape{CPUs: record.CPUs, Memory: record.MemoryBytes}
}

// relaunch gives an existing sandbox a new VM, in place of any that it has.
func (m *Manager) relaunch(ctx context.Context, sb *sandbox, from source, started crashpoint.Point, c change) (err error) {
	var u undo.Stack
	defer u.Run()
	if record := sb.get(); record.State != api.StateRunning {
		if err := m.admit(&u, record, 1); err != nil {
			return err
		}
	}
	if sb.get().Recover {
		if _, err := m.needLease(ctx); err != nil {
			return err
		}
	}
	if err := m.claim(ctx, sb); err != nil {
		return err
	}
	if err := m.affirm(ctx, sb); err != nil {
		return err
	}
	crashpoint.Reach(crashpoint.ResumeClaimed)
	phase.End(ctx, "claim")
	c.record = sb.get().Clone()
	if c.amend != nil {
		c.amend(c.record)
	}
	if c.vm, err = m.launch(ctx, &u, c.record, from); err != nil {
		return err
	}
	crashpoint.Reach(started)
	if err := m.commit(sb, c); err != nil {
		return err
	}
	u.Keep()
	phase.End(ctx, "commit")
	return nil
}

// forkSource opens what copies of a sandbox start from, for as long as scratch is not run.
func (m *Manager) forkSource(ctx context.Context, scratch *undo.Stack, sb *sandbox, boot bool) (source, error) {
	switch record := sb.get(); record.State {
	case api.StateRunning:
		s, _, err := m.capture(ctx, scratch, sb, capture{diskOnly: boot, captured: crashpoint.ForkCaptured})
		if err != nil {
			return source{}, err
		}
		return sourceOf(s, boot)
	case api.StatePaused:
		from, release, err := m.openSource(ctx, record, record.Pause, boot)
		if err == nil {
			scratch.Push(release)
		}
		return from, err
	default:
		return source{}, notRunning(record)
	}
}
