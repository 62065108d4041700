package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A running guest is stopped for a capture, behind a shut fence, and by the guard. The
// caller of these steps holds sb.operating.

// A capture is a request for a snapshot of a running sandbox.
type capture struct {
	diskOnly, volumesOnly bool
	scratch               bool // no record will name it
	// last, for a pause, leaves the guest frozen, so that it does nothing that the snapshot
	// lacks. It gets the claim of room, which must outlast the commit: on a short disk, that
	// waits until the VM's own files are gone.
	last     *undo.Stack
	patience time.Duration // see microvm.CaptureOptions
	captured crashpoint.Point
}

// capture takes a snapshot, and puts what else belongs to that instant in next. u removes
// the snapshot again, and thaws the guest.
func (l lifecycle) capture(ctx context.Context, u *undo.Stack, sb *sandbox, next *state.Sandbox, c capture) (*snapshot.Snapshot, state.Snapshot, error) {
	// Only a guest that runs can freeze its workload and sync its disks.
	if err := l.wake(ctx, sb); err != nil {
		return nil, state.Snapshot{}, err
	}
	var vm, halted *microvm.VM
	sb.locked(func() { vm, halted = sb.vm, sb.halted })
	// A snapshot needs no other, so all that the VM started from must have arrived.
	if err := l.launcher.Disks.Settle(ctx, sb.get().Disks); err != nil {
		return nil, state.Snapshot{}, fmt.Errorf("the sandbox goes on, but cannot be captured until all its files have arrived: %w", err)
	}
	cache := l.launcher.Snapshots
	id, err := cache.Add()
	if err != nil {
		return nil, state.Snapshot{}, err
	}
	u.Push(func() { cache.Remove(id) })
	release, err := l.reserveCapture(ctx, sb, id, c)
	if err != nil {
		return nil, state.Snapshot{}, err
	}
	if c.last != nil {
		c.last.Push(release)
	} else {
		defer release()
	}
	defer l.launcher.Host.Traffic.Begin()()
	if halted == vm {
		l.thaw(sb, vm)
	}
	phase.End(ctx, "admit")
	seal, err := vm.Capture(ctx, cache.Path(id), microvm.CaptureOptions{DiskOnly: c.diskOnly, VolumesOnly: c.volumesOnly, Scratch: c.scratch, Patience: c.patience})
	if err == nil {
		crashpoint.Reach(c.captured)
	}
	if c.last != nil {
		u.Push(func() { l.thaw(sb, vm) })
	} else {
		l.thaw(sb, vm)
	}
	var s *snapshot.Snapshot
	if err == nil {
		s, err = seal()
		phase.End(ctx, "flush")
	}
	if errors.Is(err, microvm.ErrHalted) {
		return nil, state.Snapshot{}, cmp.Or(sb.held(), err)
	} else if err != nil {
		// A VMM reports a full disk only in words.
		return nil, state.Snapshot{}, errors.Join(fmt.Errorf("capture the sandbox: %w", err), l.room.gate.AdmitWrite())
	}
	if record := sb.get(); !c.scratch {
		cache.SumSoon(record.Tenant, id, newestSnapshot(record), record.Store.Base, record.BakeID)
	}
	next.Names = l.launcher.Access.Egress.Names(vm.Slot)
	return s, state.Snapshot{ID: id, Taken: l.now().UTC(), DiskOnly: c.diskOnly, Platform: api.Platform(s.Platform), Bytes: snapshots.OwnSize(s.Dir)}, nil
}

func newestSnapshot(record *state.Sandbox) string {
	if all := record.Snapshots(); len(all) > 0 {
		return all[len(all)-1].ID
	}
	return ""
}

// reserveCapture claims the room for a snapshot. A pause has room kept for it, and any
// other capture takes from its tenant's share.
func (l lifecycle) reserveCapture(ctx context.Context, sb *sandbox, id string, c capture) (release func(), err error) {
	record, vm := sb.current()
	usage, cache := vm.Usage(), l.launcher.Snapshots
	most := usage.Capture + usage.Scratch
	if c.volumesOnly {
		if most = 0; !l.launcher.Host.Reflink {
			most = usage.Disk
		}
	}
	if c.last != nil {
		return cache.ReserveForPause(ctx, cache.Path(id), most)
	}
	if err := cmp.Or(sb.held(), l.room.disk.Admit(record.Tenant)); err != nil {
		return nil, err
	}
	unclaim, err := cache.Reserve(cache.Path(id), most)
	if err != nil {
		return nil, err
	}
	// Only the disk itself knows what the snapshot shares.
	before := l.room.gate.Disk.Room().Free
	return func() {
		l.room.disk.Charge(sb.id, id, min(max(before-l.room.gate.Disk.Room().Free, 0), most))
		unclaim()
	}, nil
}

// thaw lets a guest go on, unless it is held. One that does not answer is not given up, since
// its memory may be all that there is of somebody's work.
func (l lifecycle) thaw(sb *sandbox, vm *microvm.VM) {
	if _, current := sb.current(); current != vm {
		return
	}
	var err error
	if sb.verdict().Halt {
		err = vm.Halt(sb.life)
	} else {
		err = vm.Resume(sb.life)
	}
	sb.locked(func() { sb.halted = nil })
	if err == nil || errors.Is(err, microvm.ErrHalted) || sb.life.Err() != nil || vm.Slot.Process.Err() != nil {
		return
	}
	l.log.Warn("the guest does not answer; trying again", "sandbox", sb.id, "error", err)
	l.thawLater(sb, vm, 10*time.Second)
}

func (l lifecycle) thawLater(sb *sandbox, vm *microvm.VM, delay time.Duration) {
	l.tasks.Go(func() {
		if retry.Sleep(sb.life, delay) != nil {
			return
		}
		_ = l.exclusively(sb.life, sb, func(context.Context, *sandbox) error {
			if _, current := sb.current(); current == vm {
				l.thaw(sb, vm)
			}
			return nil
		})
	})
}

// followFence opens a running sandbox's fence if it can, and has the guest's CPUs run
// only if it is open. That is for the workload's sake, which would else take the fence for
// a broken network.
func (l lifecycle) followFence(ctx context.Context, sb *sandbox) error {
	record, vm := sb.current()
	if vm == nil || !record.Recover {
		return nil
	}
	shut := explainFence(sb.owner.Renew(ctx))
	var halted bool
	switch sb.locked(func() { halted = sb.halted == vm }); {
	case shut == nil && halted:
		l.log.Info("the sandbox goes on", "sandbox", sb.id)
		l.thaw(sb, vm)
	case shut != nil && !halted && !sb.owner.IsTaken():
		l.log.Warn("the sandbox stands still until it is known to be this node's", "sandbox", sb.id)
		if err := vm.Halt(ctx); err != nil {
			return err
		}
		sb.locked(func() { sb.halted = vm })
	}
	return shut
}
