package sandbox

import (
	"sync/atomic"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/sandbox/pressure"
	"github.com/kilnvm/kiln/node/internal/sandbox/sleep"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// room counts what sandboxes take, of their tenants' quotas and of the node.
type room struct {
	gate      *admission.Gate
	queue     *admission.Queue
	tenants   *tenancy.Registry
	snapshots *snapshots.Cache
	disk      pressure.Disk
	memory    pressure.Memory
	sleepers  sleep.Room
	hold      atomic.Pointer[api.Error] // see Maintenance.Hold
}

func (r *room) held() error {
	if why := r.hold.Load(); why != nil {
		return why
	}
	return nil
}

func reservationOf(record *state.Sandbox, count int) tenancy.Reservation {
	return tenancy.Reservation{Tenant: record.Tenant, Size: record.Footprint(), Sandboxes: count}
}

// admit promises room for count VMs like record's. u gives it back.
func (r *room) admit(u *undo.Stack, record *state.Sandbox, count int) error {
	if err := r.held(); err != nil {
		return err
	}
	// A tenant with too much stored may wake what it has, but gets nothing new.
	if record.ID == "" {
		if err := r.tenants.CheckStorage(record.Tenant); err != nil {
			return err
		}
	}
	if err := r.disk.Admit(record.Tenant); err != nil {
		return err
	}
	return r.promise(u, reservationOf(record, count))
}

// growth is by how much one record's footprint exceeds another's.
func growth(from, to *state.Sandbox) tenancy.Reservation {
	less, more := from.Footprint(), to.Footprint().AtLeast(from.Footprint())
	return tenancy.Reservation{Tenant: from.Tenant, Size: api.Size{CPUs: more.CPUs - less.CPUs, MemoryBytes: more.MemoryBytes - less.MemoryBytes, DiskBytes: more.DiskBytes - less.DiskBytes}}
}

// admitGrowth promises what a running sandbox is to have beside what it has. u gives it back.
func (r *room) admitGrowth(u *undo.Stack, old, next *state.Sandbox) error {
	if more := growth(old, next); more.Size != (api.Size{}) {
		return r.promise(u, more)
	}
	return nil
}

// shrink gives back what a sandbox that goes on running no longer has.
func (r *room) shrink(old, next *state.Sandbox) {
	if less := growth(next, old); less.Size != (api.Size{}) {
		r.gate.Release(less.Size, 1)
		r.tenants.Release(less)
		r.queue.Wake()
	}
}

func (r *room) promise(u *undo.Stack, reservation tenancy.Reservation) error {
	count := max(reservation.Sandboxes, 1)
	if err := r.sleepers.Admit(reservation.Tenant); err != nil {
		return err
	}
	if err := r.tenants.Admit(reservation); err != nil {
		return err
	}
	u.Push(func() { r.tenants.Release(reservation) })
	r.snapshots.Evict()
	if err := r.admitOnHost(reservation, count); err != nil {
		return err
	}
	u.Push(func() { r.gate.Release(reservation.Size, count) })
	return nil
}

// admitOnHost does not let one tenant's use of memory shut the others out.
func (r *room) admitOnHost(each tenancy.Reservation, count int) error {
	if r.memory.BelowShare(each.Tenant) {
		return r.gate.AdmitBelowShare(each.Size, count)
	}
	err := r.gate.Admit(each.Size, count)
	if api.CodeOf(err) == api.CodeMemoryPressure {
		return admission.OverShareError{Refusal: err}
	}
	return err
}

// occupy counts the room of a VM that already runs.
func (r *room) occupy(record *state.Sandbox) {
	r.gate.Count(record.Footprint())
	r.tenants.Count(reservationOf(record, 1))
}

// vacate gives back the room of a VM that has stopped.
func (r *room) vacate(record *state.Sandbox) {
	r.gate.Release(record.Footprint(), 1)
	r.tenants.Release(reservationOf(record, 1))
	r.queue.Wake()
}

// admitSnapshots promises the tenant's room for the snapshots that next has gained.
func (r *room) admitSnapshots(old, next *state.Sandbox) error {
	if bytes := next.Level().StoredBytes; bytes > old.Level().StoredBytes {
		return r.tenants.AdmitStored(next.Subject(), bytes)
	}
	return nil
}

func (r *room) countSnapshots(record *state.Sandbox) {
	r.tenants.CountStored(record.Subject(), record.Level().StoredBytes)
}
