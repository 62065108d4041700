package templates

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/fair"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// take promises room for a build: in the tenant's quota, in its share, and on the node.
func (r *Builder) take(room tenancy.Reservation) error {
	c := r.catalog
	if err := c.Tenants.Admit(room); err != nil {
		return err
	}
	c.Snapshots.Evict()
	r.admitting.Lock()
	defer r.admitting.Unlock()
	err := cmp.Or(c.Gate.AdmitWrite(), r.checkShare(room))
	if err == nil {
		err = c.Gate.Admit(room.Size, 1)
	}
	if err != nil {
		c.Tenants.Release(room)
		return err
	}
	r.count(room, 1)
	return nil
}

func (r *Builder) release(room tenancy.Reservation) {
	r.count(room, -1)
	r.catalog.Gate.Release(room.Size, 1)
	r.catalog.Tenants.Release(room)
	r.catalog.Queue.Wake()
}

func (r *Builder) count(room tenancy.Reservation, sign int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	held := r.held[room.Tenant]
	held.CPUs += int(sign) * room.Size.CPUs
	held.MemoryBytes += sign * room.Size.MemoryBytes
	held.DiskBytes += sign * room.Size.DiskBytes
	if r.held[room.Tenant] = held; held == (api.Size{}) {
		delete(r.held, room.Tenant)
	}
}

// checkShare holds a tenant's builds to a fair share of the room that all else leaves. Its
// first build may have all of that. What does not fit at all is for the gate to refuse.
func (r *Builder) checkShare(room tenancy.Reservation) error {
	left := r.catalog.Gate.Capacity()
	r.mu.Lock()
	held := r.held[room.Tenant]
	r.mu.Unlock()
	for _, resource := range []struct {
		name               string
		held, needed, left int64
	}{
		{"CPUs", int64(held.CPUs), int64(room.Size.CPUs), left.CPU.Admissible},
		{"memory", held.MemoryBytes, room.Size.MemoryBytes, left.Memory.Admissible},
		{"disk", held.DiskBytes, room.Size.DiskBytes, left.Disk.Admissible},
	} {
		if resource.held > 0 && resource.needed > 0 && resource.needed <= resource.left && !fair.Allows(resource.held, resource.needed, resource.left) {
			return api.Errorf(api.CodeQuotaExceeded, "the tenant's builds have their share of the node's %s; wait for one to end, as --wait-for-room does", resource.name)
		}
	}
	return nil
}

// admit gives the build its room.
func (b *build) admit(ctx context.Context, patience time.Duration) error {
	err := b.catalog.Queue.Admit(ctx, admission.Request{Reservation: b.room, Patience: patience}, func() error { return b.take(b.room) })
	if b.admitted = err == nil; admission.LacksRoom(err) && b.room.Size != b.template.Size {
		return fmt.Errorf("%w; the VM for RUN is larger than the template, and --build-cpus, --build-memory and --build-disk can make it smaller", err)
	}
	return err
}

// watchDiskEvery is short enough that a fast disk takes in only a small part of its reserve meanwhile.
const watchDiskEvery = 100 * time.Millisecond

// A diskWatch lets any number of builds share each look at the disk.
type diskWatch struct {
	mu      sync.Mutex
	looked  time.Time
	refusal error
}

func (w *diskWatch) admitWrite(gate *admission.Gate) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if time.Since(w.looked) >= watchDiskEvery/2 {
		w.looked, w.refusal = time.Now(), gate.AdmitWrite()
	}
	return w.refusal
}
