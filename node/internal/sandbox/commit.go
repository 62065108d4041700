package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/fair"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/sandbox/launch"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/volume"
)

// A recorder is the only writer of sandboxes' records. It saves first. Only then does it show
// the record, announce its events, and remove what the record no longer names.
type recorder struct {
	db       *state.DB
	table    *table
	room     *room
	launcher *launch.Launcher
	owner    *owner.Node
	volumes  *volume.Service
	tasks    *tasks
	log      *slog.Logger
	happened func(eventType string)
	woke     func(cause string, took time.Duration)
	now      func() time.Time
	// sleeping has the turns of those that are being put to sleep.
	sleeping *fair.Turns
}

// newSandbox returns one that is in no table yet, and whose record may still be filled in.
func (r *recorder) newSandbox(record *state.Sandbox) *sandbox {
	sb := &sandbox{id: record.ID, recorder: r, record: record}
	sb.life, sb.end = context.WithCancel(r.tasks.life)
	sb.owner = r.owner.Handle(keyOf(record), sb)
	return sb
}

// insert saves new sandboxes of one tenant, all or none, each with the same event.
func (r *recorder) insert(sandboxes []*sandbox, e api.Event, committed crashpoint.Point) error {
	var records []*state.Sandbox
	var events []api.Event
	for _, sb := range sandboxes {
		unlock, err := r.table.saving.Lock(context.Background(), sb.id)
		if err != nil {
			return err
		}
		defer unlock()
		records, events = append(records, sb.record), append(events, r.stamp(sb.record, e)...)
	}
	if err := r.db.Save(records, events...); err != nil {
		return err
	}
	crashpoint.Reach(committed)
	for _, sb := range sandboxes {
		r.show(sb)
	}
	r.announce(records[0].Tenant, events)
	return nil
}

// show adds a sandbox whose record is saved to the table.
func (r *recorder) show(sb *sandbox) {
	record, vm := sb.current()
	sb.lastUse, sb.chores.lastRolling = r.now(), r.now()
	sb.restraint = restraintIn(record)
	r.room.countSnapshots(record)
	r.markStored(&state.Sandbox{}, record)
	r.followBase(&state.Sandbox{}, record)
	r.table.add(sb)
	if vm != nil {
		r.watch(sb, vm)
	}
}

// exclusively runs f as the sandbox's only operation. f's context ends if the sandbox is
// deleted, but not if the caller leaves: a change that has begun is finished. If the sandbox
// turns out to be another node's, it is forgotten, and the error is errNotHere.
func (r *recorder) exclusively(ctx context.Context, sb *sandbox, f func(context.Context, *sandbox) error) error {
	if err := sb.operating.Lock(ctx); err != nil {
		return err
	}
	defer sb.operating.Unlock()
	if sb.owner.IsTaken() {
		return r.forget(sb)
	}
	if sb.get().State == state.Deleted {
		return notFound(sb.id)
	}
	switch err := f(sb.life, sb); {
	case err != nil && sb.owner.IsTaken():
		return r.forget(sb)
	case err != nil && sb.life.Err() != nil && r.tasks.life.Err() == nil:
		return notFound(sb.id) // a delete interrupted f
	default:
		return err
	}
}

// forget removes this node's copy of a sandbox that is taken, and returns errNotHere.
func (r *recorder) forget(sb *sandbox) error {
	if record := sb.get(); !record.Store.Taken && !record.Gone() {
		next := tombstone(record)
		next.Store.Taken = true
		if err := r.commit(sb, change{record: next, events: event(api.EventMoved, "another node has taken the sandbox")}); err != nil {
			return err
		}
	}
	return errNotHere
}

// recheck asks the store whether a sandbox is still this node's. If not, it interrupts
// whatever is being done to it, forgets it and returns errNotHere.
func (r *recorder) recheck(ctx context.Context, sb *sandbox) error {
	err := sb.owner.Verify(ctx)
	if sb.owner.IsTaken() {
		return r.exclusively(r.tasks.life, sb, nil)
	}
	return err
}

// A change is one step of a sandbox's life.
type change struct {
	// record is the sandbox's next: a changed clone of its present one.
	record *state.Sandbox
	// vm replaces the sandbox's VM, if it is set. The old VM also goes when record
	// no longer says running.
	vm     *microvm.VM
	events []api.Event
	// overQuota lets it take more than the tenant's quota for snapshots.
	overQuota bool
	// standBy keeps the old VM for a while, halted, for a resume of record's pause.
	standBy bool
	// committed is reached when the record is saved and nothing is yet removed.
	committed crashpoint.Point
}

func event(kind, reason string) []api.Event { return []api.Event{{Type: kind, Reason: reason}} }

// commit saves a change, and then removes whatever the new record no longer names.
// After an error nothing has changed. The caller holds sb.operating.
func (r *recorder) commit(sb *sandbox, c change) error {
	old, oldVM := sb.current()
	next := c.record
	next.Store.Version++
	if next.Stopped() {
		next.ExpiresAt = state.Never
	}
	dropped := dropSnapshots(old, next)
	if r.launcher.Snapshots.PrivateStore {
		dropBase(&next.Store) // no upload will build on it
	}
	if !c.overQuota {
		if err := r.room.admitSnapshots(old, next); err != nil {
			return err
		}
	}
	events := r.stamp(next, c.events...)
	if err := r.db.Save([]*state.Sandbox{next}, events...); err != nil {
		r.room.countSnapshots(old)
		return err
	}
	r.room.countSnapshots(next)
	crashpoint.Reach(c.committed)

	vm := c.vm
	if vm == nil && next.State == api.StateRunning {
		vm = oldVM
	}
	if vm != oldVM {
		r.endSleep(sb)
	}
	sb.locked(func() {
		if sb.record, sb.vm = next, vm; vm != oldVM {
			sb.rest = rest{}
		}
		if c.vm != nil {
			sb.lastUse, sb.chores.lastRolling, sb.mustRun = r.now(), r.now(), false
		}
		sb.upload.cancelUnlessIn(next)
	})
	r.announce(next.Tenant, events)

	if c.vm != nil {
		r.watch(sb, c.vm)
	}
	if oldVM == vm {
		oldVM = nil
	}
	if old.State == api.StateRunning && next.State == api.StateRunning {
		r.room.shrink(old, next)
	}
	r.retire(sb, old, oldVM, c.standBy)
	for _, id := range dropped {
		r.launcher.Pools.Standbys.Drop(r.launcher.Snapshots.Path(id))
		if id != next.Store.Base {
			r.launcher.Snapshots.Remove(id)
		}
		r.room.disk.Refund(sb.id, id)
	}
	r.followBase(old, next)
	r.updateTable(sb, next)
	return nil
}

// retire gives up a VM that the sandbox no longer has, if any, and the disks that only old names.
func (r *recorder) retire(sb *sandbox, old *state.Sandbox, vm *microvm.VM, standBy bool) {
	record, disks := sb.get(), old.Disks
	if disks == record.Disks {
		disks = ""
	}
	if !standBy {
		r.launcher.Teardown.Add(vm, disks)
	}
	if vm == nil {
		return
	}
	if record.State != api.StateRunning {
		r.room.vacate(old)
	}
	if standBy {
		r.launcher.Pools.Standbys.Keep(r.launcher.Snapshots.Path(record.Pause.ID), record.Size, vm, disks)
	}
	sb.locked(func() { sb.restraint = restraint{} })
}

// save is commit for a change that concerns only the store's progress, and so is no new
// version. The caller holds sb.operating.
func (r *recorder) save(sb *sandbox, next *state.Sandbox, events ...api.Event) error {
	events = r.stamp(next, events...)
	if err := r.db.Save([]*state.Sandbox{next}, events...); err != nil {
		return err
	}
	old := sb.get()
	r.markStored(old, next)
	sb.locked(func() { sb.record = next })
	r.followBase(old, next)
	r.announce(next.Tenant, events)
	r.updateTable(sb, next)
	return nil
}

func (r *recorder) updateTable(sb *sandbox, record *state.Sandbox) {
	if record.Gone() {
		r.table.remove(sb)
	} else {
		r.table.markChanged(sb)
	}
}

// markStored lets the cache evict the snapshots that next is the first to call stored.
func (r *recorder) markStored(old, next *state.Sandbox) {
	for _, s := range next.Snapshots() {
		if was := old.Snapshot(s.ID); s.Stored && (was == nil || !was.Stored) {
			r.launcher.Snapshots.MarkStored(next.Tenant, s.ID)
		}
	}
}

// followBase keeps the folder of a sandbox's base for as long as it is that, unless the room is
// needed. The next upload does not read what shares its blocks, which takes reflink.
func (r *recorder) followBase(old, next *state.Sandbox) {
	cache, was, is := r.launcher.Snapshots, old.Store.Base, next.Store.Base
	if was == is {
		return
	}
	if was != "" {
		// A large folder is slow to go, and a sandbox that moves would stand still meanwhile.
		release := cache.Hold(was)
		cache.Remove(was)
		r.tasks.Go(release)
	}
	if is != "" && r.launcher.Host.Reflink {
		cache.MarkStored(next.Tenant, is)
	} else if is != "" {
		cache.Remove(is)
	}
}

// stamp returns events with what they have in common filled in. A volume's server has none.
func (r *recorder) stamp(record *state.Sandbox, events ...api.Event) (stamped []api.Event) {
	if record.Serves {
		return nil
	}
	for _, e := range events {
		e.Time, e.Sandbox = r.now().UTC(), record.ID
		if record.State != state.Deleted {
			e.State = record.View().State
		}
		stamped = append(stamped, e)
	}
	return stamped
}

// announce logs and counts events that have been saved.
func (r *recorder) announce(tenant string, events []api.Event) {
	for _, e := range events {
		attributes := []any{"sandbox", e.Sandbox, "tenant", tenant}
		if e.Reason != "" {
			attributes = append(attributes, "reason", e.Reason)
		}
		r.log.Info(e.Type, attributes...)
		r.happened(e.Type)
	}
}

// watch records the death of a sandbox's VM, and keeps trying until it can.
func (r *recorder) watch(sb *sandbox, vm *microvm.VM) {
	r.tasks.Go(func() {
		awaitDeath(sb, vm)
		for sb.life.Err() == nil && r.fail(sb, vm) != nil {
			_ = retry.Sleep(sb.life, time.Second)
		}
	})
}

// fail records the death of vm if it is still the sandbox's.
func (r *recorder) fail(sb *sandbox, vm *microvm.VM) error {
	if _, current := sb.current(); current != vm {
		return nil
	}
	err := r.exclusively(sb.life, sb, func(context.Context, *sandbox) error { return r.commitDeath(sb, vm) })
	if err != nil && sb.life.Err() == nil {
		r.log.Error("cannot record a failure", "sandbox", sb.id, "error", err)
	}
	return err
}

// commitDeath is fail for a caller that has the sandbox to itself.
func (r *recorder) commitDeath(sb *sandbox, vm *microvm.VM) error {
	record, current := sb.current()
	exit, ended := errors.AsType[*vmm.ExitError](vm.Slot.Process.Err())
	if current != vm || !ended {
		return nil
	}
	next := record.Clone()
	markFailed(next, api.Failure{Reason: exit.Reason, Console: exit.Console}, r.now())
	err := r.commit(sb, change{record: next, events: event(api.EventFailed, exit.Reason)})
	if err != nil {
		sb.unsaved.Store(next)
		_ = vm.Close() // which ends the calls that are under way
	}
	return err
}
