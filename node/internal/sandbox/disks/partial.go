package disks

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/internal/blocksum"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/lazy"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// originFile is in the folder of disks that were made from a partial snapshot, until they are
// *settled*: whole, and used by their VM directly. It has that snapshot's snapshots.Want.
const originFile = ".origin-v1.json"

// An origin is the snapshot that some disks still depend on.
type origin struct {
	want snapshots.Want
	life context.Context // ends when they are settled or removed
	end  func()
	vm   atomic.Pointer[microvm.VM]
	// unknown is set, and want is not, if the originFile could not be read.
	unknown error

	settling keylock.Mutex
	held     undo.Stack // the snapshot, and room for its disk
}

// AddPartial is Add for a partial snapshot, which the caller holds. Follow must come once a VM runs on them.
func (s *Set) AddPartial(from *snapshot.Snapshot, memory bool) (name string, flushed func() error, err error) {
	want, overlay := s.snapshots.Origin(from, memory), lazy.IsPartial(filepath.Join(from.Dir, vmm.DiskFile))
	return s.add(from.Dir, !overlay, func(name string) (written []string, err error) {
		dir := s.Dir(name)
		o, disk := s.depend(name, want), filepath.Join(dir, vmm.DiskFile)
		content, _ := json.Marshal(want) // nothing in it can fail
		written = []string{filepath.Join(dir, originFile)}
		if err := os.WriteFile(written[0], content, 0o600); err != nil {
			return nil, err
		}
		if !overlay {
			return written, snapshot.CopyDisks(dir, from.Dir)
		}
		if s.Reserve != nil {
			remaining := s.snapshots.Lacking(want.ID, vmm.DiskFile)
			release, err := s.Reserve(dir, remaining+sparse.Allocated(filepath.Join(from.Dir, vmm.DiskFile)))
			if err != nil {
				return nil, err
			}
			o.held.Push(release)
		}
		return append(written, lazy.MapPath(disk)), errors.Join(snapshot.LinkFiles(dir, from.Dir, vmm.SharedFiles...), lazy.CreateOverlay(disk, from.Sizes[vmm.DiskFile]))
	})
}

func (s *Set) depend(name string, want snapshots.Want) *origin {
	o := &origin{want: want}
	o.life, o.end = context.WithCancel(s.life)
	o.held.Push(s.snapshots.Hold(want.ID))
	s.origins.Store(name, o)
	return o
}

func (s *Set) originOf(name string) *origin {
	o, _ := s.origins.Load(name)
	found, _ := o.(*origin)
	return found
}

// forget ends the dependence of some disks on their origin, if they have one.
func (s *Set) forget(name string) {
	if o, had := s.origins.LoadAndDelete(name); had {
		o.(*origin).end()
		o.(*origin).held.Run()
	}
}

// Adopt takes up the origin of disks that the last node left, if they have one. vm is nil if none
// runs on them any more. Follow must come once the cache is swept.
func (s *Set) Adopt(name string, vm *microvm.VM) {
	content, err := os.ReadFile(filepath.Join(s.Dir(name), originFile))
	if errors.Is(err, fs.ErrNotExist) {
		return
	}
	var want snapshots.Want
	if err == nil {
		err = json.Unmarshal(content, &want)
	}
	if err == nil && !ids.Valid(want.ID) {
		err = errors.New("it names no snapshot")
	}
	if err != nil {
		err = fmt.Errorf("%w: the disk lacks blocks, and its %s does not say from where: %w", snapshot.ErrDamaged, originFile, err)
		s.origins.Store(name, &origin{unknown: err, end: func() {}})
	} else if s.depend(name, want); vm != nil {
		s.snapshots.Adopt(want)
	}
}

// Follow settles disks once their snapshot has arrived. It ends a VM that has asked for a block
// which is lost, since that would wait for ever.
func (s *Set) Follow(name string, vm *microvm.VM) {
	o := s.originOf(name)
	if o == nil {
		return
	}
	if o.unknown != nil {
		if vm != nil {
			vm.Slot.Process.KillBecause(o.unknown.Error())
		}
		return
	}
	o.vm.Store(vm)
	s.work.Go(func() {
		for backoff := (retry.Backoff{Next: time.Second, Max: time.Minute}); o.life.Err() == nil; _ = backoff.Wait(o.life) {
			err := s.snapshots.Await(o.life, o.needs())
			if vm := o.runningVM(); err != nil && vm != nil && o.life.Err() == nil {
				vm.Slot.Process.KillBecause("its guest needed a block that is lost: " + err.Error())
			} else if err == nil {
				err = s.Settle(o.life, name)
			}
			if err != nil && o.life.Err() == nil {
				s.log.Warn("a sandbox's files are not yet whole; trying again", "snapshot", o.want.ID, "error", err)
			}
		}
	})
}

func (o *origin) runningVM() *microvm.VM {
	if vm := o.vm.Load(); vm != nil && vm.Slot.Process.Err() == nil {
		return vm
	}
	return nil
}

// needs leaves out the memory once the VM has ended.
func (o *origin) needs() snapshots.Want {
	want := o.want
	want.Memory = want.Memory && o.runningVM() != nil
	return want
}

// Settle returns once some disks, and the memory of any VM on them, are whole. It hurries that.
func (s *Set) Settle(ctx context.Context, name string) error {
	o := s.originOf(name)
	if o == nil {
		return nil
	} else if o.unknown != nil {
		return o.unknown
	}
	if err := o.settling.Lock(ctx); err != nil {
		return err
	}
	defer o.settling.Unlock()
	if s.originOf(name) == nil {
		return nil
	}
	from, release, err := s.snapshots.Open(ctx, o.needs())
	if err != nil {
		return err
	}
	defer release()
	dir := s.Dir(name)
	if err := errors.Join(relink(dir, from.Dir), merge(ctx, filepath.Join(dir, vmm.DiskFile), filepath.Join(from.Dir, vmm.DiskFile))); err != nil {
		return err
	}
	// A map that came back after a power cut would take back what the VM writes from now on.
	if err := durable.Sync(dir); err != nil {
		return err
	}
	if vm := o.runningVM(); vm != nil {
		if err := vm.LeavePager(ctx); err != nil {
			return err
		}
	}
	if err := errors.Join(os.RemoveAll(filepath.Join(dir, originFile)), durable.Sync(dir)); err != nil {
		return err
	}
	s.forget(name)
	return nil
}

// relink replaces the shared files that were left partial when their VM ended, and so were fetched anew.
func relink(dir, from string) error {
	for _, name := range vmm.SharedFiles {
		path := filepath.Join(dir, name)
		ours, _ := os.Stat(path)
		theirs, err := os.Stat(filepath.Join(from, name))
		if err == nil && (ours == nil || !os.SameFile(ours, theirs)) {
			err = errors.Join(os.RemoveAll(path), os.RemoveAll(blocksum.Path(path)), snapshot.LinkFiles(dir, from, name))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// merge leaves a disk to the pager for as long as that has it.
func merge(ctx context.Context, disk, lower string) error {
	for lazy.IsPartial(disk) {
		err := lazy.MergeDisk(ctx, disk, lower)
		if errors.Is(err, lazy.ErrInUse) {
			err = retry.Sleep(ctx, 20*time.Millisecond)
		}
		if err != nil {
			return err
		}
	}
	return os.RemoveAll(lazy.MapPath(disk))
}

// Progress reports whether some disks are yet to be settled. If so, it says how many bytes they
// lack, and why those do not come, if they do not.
func (s *Set) Progress(name string) (unsettled bool, remaining int64, problem error) {
	o := s.originOf(name)
	if o == nil {
		return false, 0, nil
	}
	remaining, problem = s.snapshots.Progress(o.want.ID)
	return true, remaining, cmp.Or(o.unknown, problem)
}

// UnlessLost returns a context for the start of a VM on some disks, which ends if the guest needs a
// block that is lost.
func (s *Set) UnlessLost(ctx context.Context, name string) (context.Context, context.CancelFunc) {
	o := s.originOf(name)
	if o == nil {
		return ctx, func() {}
	}
	ctx, cancel := context.WithCancel(ctx)
	s.work.Go(func() {
		if s.snapshots.Await(ctx, o.want) != nil {
			cancel()
		}
	})
	return ctx, cancel
}
