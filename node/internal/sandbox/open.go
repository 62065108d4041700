// Package sandbox is the life cycle of a node's sandboxes. Its parts, from the bottom up:
//
//   - table finds them, and room counts what they take.
//   - recorder is the only writer of their records.
//   - lifecycle has the steps of a life. Start reading there.
//   - uploader keeps the store up to date, and taker brings sandboxes from it.
//   - Manager serves requests that change a sandbox, and Directory those that only ask.
//   - Volumes serves those requests for volumes that need a sandbox.
//   - housekeeper, guard, Maintenance and Rescuer act when no client has asked.
//
// Who may run a sandbox is for package owner to say, and where a snapshot's bytes are for
// package snapshots.
package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"runtime"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/fair"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/sandbox/access"
	"github.com/kilnvm/kiln/node/internal/sandbox/clock"
	"github.com/kilnvm/kiln/node/internal/sandbox/expiry"
	"github.com/kilnvm/kiln/node/internal/sandbox/launch"
	"github.com/kilnvm/kiln/node/internal/sandbox/pressure"
	"github.com/kilnvm/kiln/node/internal/sandbox/sleep"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// Config is what the package works with.
type Config struct {
	DB       *state.DB
	Launcher *launch.Launcher
	Owner    *owner.Node
	Catalog  *templates.Catalog
	Gate     *admission.Gate
	Queue    *admission.Queue
	Tenants  *tenancy.Registry
	Expiry   expiry.Policy
	Log      *slog.Logger

	// Durability is what a client gets unasked. With api.DurabilityStored a pause and a delete
	// wait for the store, and the store is told of each sandbox that lasts.
	Durability api.Durability
	// WakePatience is how long a call that wakes a sandbox waits for room.
	WakePatience time.Duration
	// OnHold, if set, is the reason for a Hold that begins with Open.
	OnHold *api.Error
	// Happened hears the type of each event, and Created of each sandbox that a create makes.
	Happened func(eventType string)
	Created  func(api.Sandbox, phase.List)
	// Woke hears of each wake, with how long the sandbox was wanted for.
	Woke func(cause string, took time.Duration)
	// Now tells the time, and Clock how much of it has passed.
	Now   func() time.Time
	Clock *clock.Clock
}

// Sandboxes has the parts that the rest of the node uses. Each is safe for concurrent use.
type Sandboxes struct {
	Manager     *Manager
	Directory   *Directory
	Maintenance *Maintenance
	Rescuer     *Rescuer
	Volumes     *Volumes

	recorder *recorder
	guard    *guard
}

// tasks are all that runs in the background.
type tasks struct {
	sync.WaitGroup
	life context.Context
	end  context.CancelFunc
}

// Open takes up where the last node stopped: it adopts the VMs that records name,
// and sweeps away every VM, disk and snapshot that none does.
func Open(ctx context.Context, c Config) (*Sandboxes, error) {
	r := &recorder{
		db: c.DB, table: newTable(), room: &room{gate: c.Gate, queue: c.Queue, tenants: c.Tenants, snapshots: c.Launcher.Snapshots},
		launcher: c.Launcher, owner: c.Owner, volumes: c.Launcher.Volumes, tasks: &tasks{}, log: c.Log, happened: c.Happened, woke: c.Woke, now: c.Now,
		sleeping: fair.NewTurns(2 * runtime.NumCPU()),
	}
	r.room.sleepers = sleep.Room{Gate: c.Gate, Quotas: c.Tenants, Freed: c.Queue.Wake}
	r.tasks.life, r.tasks.end = context.WithCancel(context.Background())
	r.room.hold.Store(c.OnHold)
	steps := lifecycle{recorder: r}
	uploads := &uploader{recorder: r, snapshots: c.Launcher.Snapshots, catalog: c.Catalog}
	taker := &taker{recorder: r, uploader: uploads}
	directory := &Directory{recorder: r, uploader: uploads, expiry: c.Expiry, clock: c.Clock, searches: fair.NewTurns(max(runtime.NumCPU()/4, 1))}
	manager := &Manager{steps: steps, taker: taker, uploader: uploads, directory: directory, catalog: c.Catalog, durability: c.Durability, wakePatience: c.WakePatience, created: c.Created}
	manager.volumes = &Volumes{Service: r.volumes, StandIn: func() string { return "" }, steps: steps, manager: manager, uploader: uploads, fenced: c.Durability == api.DurabilityStored}
	c.DB.View, r.volumes.Vacate = directory.view, manager.volumes.vacate
	if err := adopt(ctx, steps); err != nil {
		r.tasks.end()
		return nil, err
	}
	keeper := &housekeeper{steps: steps, uploader: uploads, expiry: c.Expiry, clock: c.Clock, recordAll: c.Durability == api.DurabilityStored}
	r.tasks.Go(keeper.run)
	r.tasks.Go(keeper.recheckEachTerm)
	r.tasks.Go(keeper.watchDisk)
	r.tasks.Go(keeper.weighIO)
	guard := &guard{steps: steps, ending: map[*microvm.VM]pressure.Guest{}}
	guard.watch() // nothing may be admitted before it is known what the adopted VMs take
	r.tasks.Go(guard.run)
	return &Sandboxes{
		Manager: manager, Volumes: manager.volumes,
		Maintenance: &Maintenance{steps: steps, taker: taker, uploader: uploads, directory: directory},
		Directory:   directory, Rescuer: &Rescuer{taker: taker}, recorder: r, guard: guard,
	}, nil
}

// adopt fills the table from the database.
func adopt(ctx context.Context, l lifecycle) error {
	records, err := l.db.Sandboxes()
	bakes, bakesErr := l.db.Bakes()
	if err := errors.Join(err, bakesErr); err != nil {
		return err
	}
	var sandboxes []*sandbox
	running := map[string]access.Guest{}
	for _, record := range records {
		sb := l.newSandbox(record)
		if sandboxes = append(sandboxes, sb); record.State == api.StateRunning {
			running[record.Disks] = sb.guest(record)
		}
	}
	vms, err := l.launcher.Adopt(ctx, running)
	if err == nil {
		err = l.launcher.Sweep(records, bakes, vms)
	}
	if err != nil {
		for _, vm := range vms {
			vm.Slot.Abandon()
		}
		return err
	}
	for _, sb := range sandboxes {
		record, vm := sb.get(), vms[sb.id]
		if record.State == api.StateRunning && vm == nil {
			l.recordLostVM(record)
		}
		sb.locked(func() { sb.vm = vm })
		if l.show(sb); vm != nil {
			l.room.occupy(record)
			// The guard then gives its disks their limit, which the adoption has not waited to do.
			sb.locked(func() { sb.restraint.slowed = vm.Slot.Fetching() })
			if vm.Asleep() {
				l.fellAsleep(sb, vm, 0)
			} else {
				l.thawLater(sb, vm, 0) // the last node may have died in mid-capture
			}
		}
	}
	return nil
}

// recordLostVM fails a sandbox that is not yet in the table. If the disk is too full to save
// that, the next start finds the same again.
func (r *recorder) recordLostVM(record *state.Sandbox) {
	if mayRecover(record) {
		record.LostOn = r.db.NodeID
	}
	markFailed(record, api.Failure{Reason: "its VM ended while the node was stopped, as it does when the host restarts"}, r.now())
	record.Store.Version++
	events := r.stamp(record, event(api.EventFailed, record.Failure.Reason)...)
	if err := errors.Join(r.db.MeterLostVM(record), r.db.Save([]*state.Sandbox{record}, events...)); err != nil {
		r.log.Error("cannot record a failure", "sandbox", record.ID, "error", err)
		return
	}
	r.announce(record.Tenant, events)
}

// Close stops all work, and leaves the VMs running for the next node. No call may
// be under way or follow, unless Interrupt has come first.
func (s *Sandboxes) Close() {
	s.Interrupt()
	s.recorder.tasks.Wait()
	s.guard.haltSlowed()
	for _, sb := range s.recorder.table.all() {
		if _, vm := sb.current(); vm != nil {
			vm.Slot.Abandon()
		}
	}
}

// Interrupt makes all operations, present and future, give up.
func (s *Sandboxes) Interrupt() { s.recorder.tasks.end() }
