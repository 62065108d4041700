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
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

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

// originFile is in the folder of disks that were made from partial snapshots, until they are
// *settled*: whole, and used by their VM directly. It has their sources.
const originFile = ".origin-v2.json"

// A source is a snapshot that some disks still depend on.
type source struct {
	snapshots.Want
	// Bay is the file that was made from the disk of a volume's content. If it is empty, all the
	// snapshot's files have their own names.
	Bay string `json:"bay,omitempty"`
}

// An origin is all that some disks still depend on. Its sources do not change once it is followed.
type origin struct {
	sources []source
	life    context.Context // ends when they are settled or removed
	end     func()
	vm      atomic.Pointer[microvm.VM]
	// unknown is set, and sources is not, if the originFile could not be read.
	unknown error

	settling keylock.Mutex
	held     undo.Stack // the snapshots, and room for their disks
}

// AddPartial is Add for a partial snapshot, which the caller holds. Follow must come once a VM runs on them.
func (s *Set) AddPartial(from *snapshot.Snapshot, memory bool) (name string, flushed func() error, err error) {
	return s.add(func(name string) (written []string, err error) {
		if written, err = s.depend(name, source{Want: s.snapshots.Origin(from, memory)}); err != nil {
			return nil, err
		}
		for _, d := range vmm.DrivesIn(from.Dir) {
			maps, err := s.copyDisk(name, d, from, d.File)
			if written = append(written, maps...); err != nil {
				return nil, err
			}
		}
		return written, snapshot.LinkFiles(s.Dir(name), from.Dir, vmm.KernelFile, vmm.InitramfsFile)
	})
}

// A Volume is the content that a bay is to be loaded with.
type Volume struct {
	Bay     vmm.Drive
	Content *snapshot.Snapshot
}

// AddVolumes gives some disks, that no record names yet, the files of more bays. The caller holds
// their contents, and Follow must come once the VM has them.
func (s *Set) AddVolumes(name string, volumes []Volume) (flushed func() error, err error) {
	written := []string{s.Dir(name)}
	for _, v := range volumes {
		var notes, maps []string
		if v.Content.Partial {
			notes, err = s.depend(name, source{s.snapshots.Origin(v.Content, false), v.Bay.File})
		}
		if err == nil {
			maps, err = s.copyDisk(name, v.Bay, v.Content, vmm.DiskFile)
		}
		if err != nil {
			return nil, err
		}
		written = slices.Concat(written, notes, maps, []string{filepath.Join(s.Dir(name), v.Bay.File)})
	}
	return flush(written), nil
}

// copyDisk makes a drive's file from one of a snapshot's. If that is partial and is to be written, the
// copy starts as an overlay, whose map it returns.
func (s *Set) copyDisk(name string, d vmm.Drive, from *snapshot.Snapshot, file string) (written []string, err error) {
	dir, src := s.Dir(name), filepath.Join(from.Dir, file)
	if d.ReadOnly {
		return nil, snapshot.CopyDisk(dir, d, src)
	}
	release, err := s.reserve(name, func() int64 { return s.snapshots.Lacking(filepath.Base(from.Dir), file) + sparse.Allocated(src) })
	if err != nil {
		return nil, err
	}
	if !from.Partial || !lazy.IsPartial(src) {
		defer release()
		return nil, snapshot.CopyDisk(dir, d, src)
	}
	s.originOf(name).held.Push(release)
	disk := filepath.Join(dir, d.File)
	return []string{lazy.MapPath(disk)}, lazy.CreateOverlay(disk, from.Sizes[file])
}

// depend adds to the origin of some disks, and returns the file that says so.
func (s *Set) depend(name string, on source) (written []string, err error) {
	path := filepath.Join(s.Dir(name), originFile)
	content, _ := json.Marshal(s.hold(name, on).sources) // nothing in it can fail
	return []string{path}, os.WriteFile(path, content, 0o600)
}

func (s *Set) hold(name string, on source) *origin {
	o := s.originOf(name)
	if o == nil {
		o = &origin{}
		o.life, o.end = context.WithCancel(s.life)
		defer s.origins.Store(name, o)
	}
	o.sources = append(o.sources, on)
	o.held.Push(s.snapshots.Hold(on.ID))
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
	var sources []source
	if err == nil {
		err = json.Unmarshal(content, &sources)
	}
	if err == nil && (len(sources) == 0 || slices.ContainsFunc(sources, func(on source) bool { return !ids.Valid(on.ID) })) {
		err = errors.New("it names no snapshot")
	}
	if err != nil {
		err = fmt.Errorf("%w: the disk lacks blocks, and its %s does not say from where: %w", snapshot.ErrDamaged, originFile, err)
		s.origins.Store(name, &origin{unknown: err, end: func() {}})
		return
	}
	for _, on := range sources {
		if s.hold(name, on); vm != nil {
			s.snapshots.Adopt(on.Want)
		}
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
			err := s.await(o.life, o.needs())
			if vm := o.runningVM(); err != nil && vm != nil && o.life.Err() == nil {
				vm.Slot.Process.KillBecause("its guest needed a block that is lost: " + err.Error())
			} else if err == nil {
				err = s.Settle(o.life, name)
			}
			if err != nil && o.life.Err() == nil {
				s.log.Warn("a sandbox's files are not yet whole; trying again", "disks", name, "error", err)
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
func (o *origin) needs() []source {
	sources := slices.Clone(o.sources)
	for i := range sources {
		sources[i].Memory = sources[i].Memory && o.runningVM() != nil
	}
	return sources
}

// await returns once all the sources have arrived, or a block of any is lost.
func (s *Set) await(ctx context.Context, sources []source) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, on := range sources {
		group.Go(func() error { return s.snapshots.Await(ctx, on.Want) })
	}
	return group.Wait()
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
	dir := s.Dir(name)
	for _, on := range o.needs() {
		if err := s.complete(ctx, dir, on); err != nil {
			return err
		}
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

// complete makes the files whole that came from one source.
func (s *Set) complete(ctx context.Context, dir string, on source) error {
	from, release, err := s.snapshots.Open(ctx, on.Want)
	if err != nil {
		return err
	}
	defer release()
	for _, file := range from.Files(false) {
		name, finish := cmp.Or(on.Bay, file), merge
		if vmm.IsShared(name) {
			finish = relink
		}
		if err := finish(ctx, filepath.Join(dir, name), filepath.Join(from.Dir, file)); err != nil {
			return err
		}
	}
	return nil
}

// relink replaces a shared file that was left partial when its VM ended, and so was fetched anew.
func relink(_ context.Context, path, from string) error {
	ours, _ := os.Stat(path)
	theirs, err := os.Stat(from)
	if err == nil && (ours == nil || !os.SameFile(ours, theirs)) {
		err = errors.Join(os.RemoveAll(path), os.RemoveAll(blocksum.Path(path)), snapshot.LinkFile(path, from))
	}
	return err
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
	problem = o.unknown
	for _, on := range o.sources {
		lacking, why := s.snapshots.Progress(on.ID)
		remaining, problem = remaining+lacking, cmp.Or(problem, why)
	}
	return true, remaining, problem
}

// UnlessLost returns a context for the start of a VM on some disks, which ends if the guest needs a
// block that is lost.
func (s *Set) UnlessLost(ctx context.Context, name string) (context.Context, context.CancelFunc) {
	o := s.originOf(name)
	if o == nil {
		return ctx, func() {}
	}
	ctx, cancel := context.WithCancel(ctx)
	sources := slices.Clone(o.sources)
	s.work.Go(func() {
		if s.await(ctx, sources) != nil {
			cancel()
		}
	})
	return ctx, cancel
}
