// Package teardown removes the VMs and disks that no record names, after the answer to the call
// that has made them needless. A node that dies meanwhile leaves them to the next one's sweep.
package teardown

import (
	"context"
	"log/slog"
	"runtime"

	"golang.org/x/sync/semaphore"

	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/node/internal/sandbox/disks"
)

// backlog is how many may be under way with nobody waiting for them.
var backlog = int64(16 * runtime.NumCPU())

// A Queue is safe for concurrent use.
type Queue struct {
	disks *disks.Set
	short func() bool
	log   *slog.Logger
	room  *semaphore.Weighted
}

// New takes a function that reports that the host is short of memory or disk.
func New(disks *disks.Set, short func() bool, log *slog.Logger) *Queue {
	return &Queue{disks: disks, short: short, log: log, room: semaphore.NewWeighted(backlog)}
}

// Add cuts a VM off and kills it at once, and has its slot freed and some disks removed. Either
// may be absent. It waits for that only if the host needs the room, or the backlog is full.
func (q *Queue) Add(vm *microvm.VM, disks string) {
	if vm == nil && disks == "" {
		return
	}
	if vm != nil {
		vm.Slot.Terminate()
	}
	if q.short() || !q.room.TryAcquire(1) {
		q.Do(vm, disks)
		return
	}
	go func() {
		defer q.room.Release(1)
		q.Do(vm, disks)
	}()
}

// Do is Add, and waits.
func (q *Queue) Do(vm *microvm.VM, disks string) {
	// The disks go first, so that their cache does not stay charged to the slot.
	if q.disks.Remove(disks); vm == nil {
		return
	}
	if err := vm.Stop(); err != nil {
		q.log.Error("cannot free a slot", "slot", vm.Slot.Index, "error", err)
	}
}

// Close waits for the backlog. From then on Add waits too.
func (q *Queue) Close() { _ = q.room.Acquire(context.Background(), backlog) }
