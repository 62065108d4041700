package snapshots

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/lazy"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/internal/vmm"
)

// A fill makes one snapshot's folder whole, whoever waits for it. A fetch and a check are the same
// work: each absent block is first looked for in place, by its sum, and else comes from the source.
//
// It brings in first what its callers name, then what guests fault on, and the rest once they
// are quiet. It ends when all is there, or when it has failed and nobody holds the snapshot.
type fill struct {
	cache  *Cache
	want   Want // of the first caller
	source *source

	life   context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup
	hurry  chan struct{}
	done   chan struct{}
	room   *semaphore.Weighted // for batches

	// The next four are set before prepared is closed.
	prepared chan struct{}
	snapshot *snapshot.Snapshot
	parts    map[string]*part // its partial files, by name
	fetching bool             // the folder has no manifest yet
	err      error

	sealing sync.Mutex
	sealed  atomic.Bool

	status
}

// errEnded means that a fill is over, and that the folder is to be looked at again.
var errEnded = errors.New("the fill has ended")

// The rest waits for guests to have had no fault for quietFor, and at most for lingerFor. So a first
// command has the network and the CPUs to itself.
const quietFor, lingerFor = 2 * time.Second, 15 * time.Second

// The rest comes in batches, so that a fault never waits long behind it, and tenants take turns.
const batchBytes = 8 << 20

// batchesAtOnce is for one fill. Each batch keeps a CPU busy for part of its time.
var batchesAtOnce = min(runtime.NumCPU()+1, 8)

// A batch stands back while guests fault, but for at most giveWayFor.
const giveWayFor = time.Second

// patience is how a fill that has failed tries again.
var patience = retry.Backoff{Next: 250 * time.Millisecond, Max: 5 * time.Second}

func (c *Cache) fillOf(id string) *fill {
	c.mu.Lock()
	defer c.mu.Unlock()
	if h := c.held[id]; h != nil {
		return h.fill
	}
	return nil
}

// joinFill returns the fill of a snapshot that the caller holds, starting it if need be.
func (c *Cache) joinFill(want Want, adopt bool) *fill {
	c.mu.Lock()
	defer c.mu.Unlock()
	if f := c.held[want.ID].fill; f != nil {
		return f
	}
	h, release := c.hold(want.ID)
	f := &fill{cache: c, want: want, parts: map[string]*part{}, prepared: make(chan struct{}), hurry: make(chan struct{}, 1), done: make(chan struct{})}
	f.source = &source{cache: c, want: want, target: f.target}
	f.room = semaphore.NewWeighted(int64(batchesAtOnce))
	f.life, f.cancel = context.WithCancel(c.life)
	h.fill = f
	c.work.Go(func() {
		var u undo.Stack
		f.err = f.prepare(&u, adopt)
		if close(f.prepared); f.err == nil {
			f.run(h)
		}
		f.end(h)
		u.Run()
		c.mu.Lock()
		h.fill = nil
		c.mu.Unlock()
		release()
		close(f.done)
	})
	return f
}

func (f *fill) isPrepared() bool {
	select {
	case <-f.prepared:
		return f.err == nil
	default:
		return false
	}
}

func (f *fill) run(h *hold) {
	f.linger()
	for backoff := patience; f.life.Err() == nil; _ = backoff.Wait(f.life) {
		// What the guest touched in its last life it is the likeliest to touch in this one.
		_ = f.batches(f.life, vmm.MemoryFile, f.snapshot.WorkingSet.Ranges())
		err := f.complete(f.life, slices.Collect(maps.Keys(f.parts)))
		if err == nil {
			return
		}
		f.note(err)
		f.cache.mu.Lock()
		f.cache.cancelIfUnwanted(h)
		f.cache.mu.Unlock()
	}
}

func (f *fill) linger() {
	began := time.Now()
	for wait := quietFor; wait > 0 && len(f.parts) > 0; wait = min(quietFor-f.sinceUse(), lingerFor-time.Since(began)) {
		select {
		case <-time.After(wait):
		case <-f.hurry:
			return
		case <-f.life.Done():
			return
		}
	}
}

// end leaves nothing of a fill that has failed, unless the node is stopping and VMs may be using it.
func (f *fill) end(h *hold) {
	c := f.cache
	c.mu.Lock()
	f.cancel()
	inUse := c.life.Err() != nil && h.users > 1
	c.mu.Unlock()
	f.tasks.Wait()
	c.leaveParts(f)
	switch {
	case f.sealed.Load() || inUse:
	case f.fetching:
		c.mu.Lock()
		doomed := c.setAside(f.want.ID)
		c.mu.Unlock()
		c.destroy(doomed)
	default:
		_ = f.removeMaps()
	}
}

// start runs a task for as long as the fill lasts. It reports false if that is over.
func (f *fill) start(task func()) bool {
	f.cache.mu.Lock()
	defer f.cache.mu.Unlock()
	if f.life.Err() == nil {
		f.tasks.Go(task)
	}
	return f.life.Err() == nil
}

// do runs work once the fill is prepared. The work goes on if the caller leaves.
func (f *fill) do(ctx context.Context, work func(context.Context) error) error {
	result := make(chan error, 1)
	f.start(func() {
		if <-f.prepared; f.err == nil {
			if err := work(f.life); err == nil || f.life.Err() == nil {
				result <- err
			}
		}
	})
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	case <-f.done:
		if err := f.cache.life.Err(); err != nil {
			return err
		} else if f.err != nil && !errors.Is(f.err, context.Canceled) {
			return f.err
		}
		return errEnded
	}
}

// open brings in what must be there before want is met.
func (f *fill) open(ctx context.Context, want Want) (*snapshot.Snapshot, error) {
	var s snapshot.Snapshot
	err := f.do(ctx, func(ctx context.Context) (err error) {
		defer f.use()()
		if s = *f.snapshot; want.Lazy && f.remaining() > int64(f.cache.LazyFrom) && f.cache.CanPage() {
			s.Partial, err = f.openLazily(ctx, want)
		}
		if want.Lazy = false; err == nil && !s.Partial {
			err = f.complete(ctx, want.files(&s))
		}
		if s.Partial = s.Partial && !f.sealed.Load(); !s.Partial {
			select {
			case f.hurry <- struct{}{}:
			default:
			}
		}
		if f.note(err); err != nil {
			return err
		}
		return s.Check(want.Memory && s.HasMemory())
	})
	if err != nil {
		return nil, err
	}
	if !s.Partial && f.sealed.Load() {
		<-f.done // so that the caller's release may be the last
	}
	return &s, nil
}

// await waits for others to bring in all that want names.
func (f *fill) await(ctx context.Context, want Want) error {
	return f.do(ctx, func(life context.Context) error {
		for slices.ContainsFunc(want.files(f.snapshot), func(name string) bool { return f.parts[name] != nil && !f.parts[name].finished.Load() }) {
			if err := errors.Join(f.lostBlock(), ctx.Err(), retry.Sleep(life, 100*time.Millisecond)); err != nil {
				return err
			}
		}
		return nil
	})
}

// complete makes some files whole, each whatever becomes of the others. With the last, the folder is.
func (f *fill) complete(ctx context.Context, names []string) error {
	var group errgroup.Group
	for _, name := range names {
		if p := f.parts[name]; p != nil {
			group.Go(func() error {
				return p.finish(ctx, f.cache.trust, filepath.Join(f.cache.Path(f.want.ID), name), func() error { return f.batches(ctx, name, p.Absent(p.All())) })
			})
		}
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return f.sealIfWhole()
}

func (f *fill) batches(ctx context.Context, name string, ranges []sparse.Range) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(batchesAtOnce)
	for _, batch := range sparse.Batches(ranges, batchBytes) {
		group.Go(func() error {
			if err := f.room.Acquire(ctx, 1); err != nil {
				return err
			}
			defer f.room.Release(1)
			for began := time.Now(); f.isFaulting() && time.Since(began) < giveWayFor; {
				time.Sleep(faultGap / 2)
			}
			return f.bring(ctx, name, true, batch)
		})
	}
	return group.Wait()
}

// bring makes some ranges of a file present. inTurn is for those that no guest is waiting for.
func (f *fill) bring(ctx context.Context, name string, inTurn bool, ranges []sparse.Range) error {
	p := f.parts[name]
	if p == nil || ctx.Err() != nil {
		return ctx.Err()
	}
	absent, err := p.check(ranges)
	if err != nil || len(absent) == 0 {
		return err
	}
	if p.doubt != unfetched {
		p.reportDamage(f.cache.Log, filepath.Join(f.snapshot.Dir, name))
	}
	if inTurn {
		done, err := f.cache.fetches.Wait(ctx, f.want.Tenant)
		if err != nil {
			return err
		}
		defer done()
	}
	switch err = f.source.fetch(ctx, chunkstore.Ranges{name: absent}); {
	case err == nil:
		f.note(nil)
		return nil
	case ctx.Err() != nil:
		return err
	case p.doubt == unfetched:
		return fmt.Errorf("fetch the %s of the snapshot %s from the store: %w", name, f.want.ID, err)
	case !f.want.Uploaded || errors.Is(err, f.cache.Missing):
		return fmt.Errorf("%w: its %s fails its checksum at byte %d, and the store has no copy", snapshot.ErrDamaged, name, absent[0].Start)
	}
	return fmt.Errorf("the %s of the snapshot %s fails its checksum, and cannot be mended from the store: %w", name, f.want.ID, err)
}

// sealIfWhole gives the folder its manifest only once all files are flushed, so that one which has
// a manifest is whole after a power cut.
func (f *fill) sealIfWhole() error {
	f.sealing.Lock()
	defer f.sealing.Unlock()
	for _, p := range f.parts {
		if f.sealed.Load() || !p.finished.Load() {
			return nil
		}
	}
	if dir := f.snapshot.Dir; f.fetching {
		if err := durable.SyncDir(dir); err != nil {
			return err
		}
		if err := f.snapshot.LinkManifest(dir); err != nil && !errors.Is(err, os.ErrExist) {
			return err
		}
		if err := durable.Sync(dir); err != nil {
			return err
		}
	}
	err := f.removeMaps()
	f.sealed.Store(err == nil)
	return err
}

func (f *fill) removeMaps() (err error) {
	for name := range f.parts {
		err = errors.Join(err, os.RemoveAll(lazy.MapPath(filepath.Join(f.cache.Path(f.want.ID), name))))
	}
	return err
}

func (f *fill) remaining() (bytes int64) {
	for _, p := range f.parts {
		bytes += p.Remaining()
	}
	return bytes
}

func (f *fill) progress() (remaining int64, problem error) {
	if f.isPrepared() {
		remaining = f.remaining()
	}
	return remaining, f.problem()
}
