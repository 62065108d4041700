package sandbox

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/node/internal/state"
)

const (
	// tick is how often deadlines are looked at. They are in the records, since timers
	// would not outlast a restart.
	tick = 250 * time.Millisecond
	// restingPerTick gives each of 10,000 paused sandboxes a look every 25 s.
	restingPerTick = 100
	// retryAfter is the wait after a chore has failed.
	retryAfter = 5 * time.Second
	// settle spares the upload of a pause that is resumed at once.
	settle = 2 * time.Second
	// uploaders bounds the uploads that nobody is waiting for.
	uploaders = 2
)

// chores is the progress of what the node does to a sandbox unasked.
type chores struct {
	lifecycle, store, fence chore
	lastRolling             time.Time
}

type chore struct {
	running   bool
	notBefore time.Time
}

// keepHouse looks at each tick at the sandboxes that run, owe the store something or
// have just changed. The rest have only deadlines of days, and take turns, so that a
// tick costs the same however many are paused.
func (m *Manager) keepHouse() {
	m.work.Go(m.keepStore)
	uploads, records := make(lock, uploaders), make(lock, storeReaders)
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	var waiting []*sandbox
	for {
		select {
		case <-ticker.C:
		case <-m.life.Done():
			return
		}
		m.Clock.Read() // so that a jump is dated closely
		if m.Held() != nil {
			continue
		}
		if len(waiting) == 0 {
			waiting = m.all()
		}
		m.mu.Lock()
		visits := m.stirred
		m.stirred = map[*sandbox]bool{}
		for _, sb := range waiting[:min(len(waiting), restingPerTick)] {
			visits[sb], waiting = true, waiting[1:]
		}
		maps.DeleteFunc(visits, func(sb *sandbox, _ bool) bool { return m.sandboxes[sb.id] != sb })
		m.mu.Unlock()
		for sb := range visits {
			if m.visit(sb, uploads, records) {
				m.stir(sb)
			}
		}
	}
}

// stir has the next tick look at a sandbox.
func (m *Manager) stir(sb *sandbox) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stirred[sb] = true
}

// visit starts the chores that are due, and reports whether to look again soon.
func (m *Manager) visit(sb *sandbox, uploads, records lock) bool {
	m.visitFence(sb)
	due := m.due(sb) != nil
	if due {
		m.start(sb, &sb.chores.lifecycle, func() error { return m.exclusively(sb.life, sb, m.doDue) })
	}
	record := sb.get()
	// A fleet records each sandbox that lasts, so that one which is lost can be told from
	// one that never was.
	unknown := m.inFleet() && !record.Store.Begun && record.State != state.Deleted
	if unknown && m.Now().Sub(record.CreatedAt).Abs() > settle {
		m.start(sb, &sb.chores.store, func() error { return m.progress(m.life, sb, begin) })
	}
	behind := m.storeIsBehind(record)
	if next := m.nextUpload(record); behind && (next == nil || m.Now().Sub(next.Taken) > settle) {
		if next == nil && m.inFleet() {
			uploads = records // which wait for no snapshot
		}
		m.start(sb, &sb.chores.store, func() error {
			if err := uploads.acquire(m.life); err != nil {
				return err
			}
			defer uploads.release()
			return m.syncStore(m.life, sb)
		})
	}
	return due || behind || unknown || record.State == api.StateRunning
}

func (m *Manager) visitFence(sb *sandbox) {
	sb.mu.Lock()
	record, vm, due := sb.record, sb.vm, m.outOfStep(sb)
	sb.mu.Unlock()
	if !due {
		return
	}
	if m.isFenced(record) {
		m.Egress.Cut(vm.Slot)
	}
	m.start(sb, &sb.chores.fence, func() error {
		if err := m.exclusively(m.life, sb, m.followFence); !errors.Is(err, errNoLease) && !errors.Is(err, errNoFleet) {
			return err
		}
		return nil
	})
}

// start does a chore in the background, unless it is under way or has just failed.
func (m *Manager) start(sb *sandbox, c *chore, do func() error) {
	sb.mu.Lock()
	defer sb.mu.Unlock()
	if c.running || time.Now().Before(c.notBefore) {
		return
	}
	c.running = true
	m.work.Go(func() {
		err := do()
		sb.mu.Lock()
		defer sb.mu.Unlock()
		c.running = false
		if err != nil && m.life.Err() == nil && api.CodeOf(err) != api.CodeSandboxNotFound && !errors.Is(err, errNotHere) {
			m.Log.Warn("background work failed; trying again", "sandbox", sb.id, "error", err)
			c.notBefore = time.Now().Add(retryAfter)
		}
	})
}

// doDue decides anew, since the sandbox may have changed while the lock was awaited.
func (m *Manager) doDue(ctx context.Context, sb *sandbox) error {
	if do := m.due(sb); do != nil {
		return do(ctx)
	}
	return nil
}

// due returns what the clock now asks of a sandbox, if anything.
func (m *Manager) due(sb *sandbox) func(context.Context) error {
	sb.mu.Lock()
	defer sb.mu.Unlock()
	record, now := sb.record, m.Clock.Read()
	if sb.moved.Load() || sb.moving.Load() != nil {
		return nil
	}
	tenant := m.Tenants.Record(record.Tenant)
	if do, overrides := m.dueForTenant(sb, record, tenant); overrides {
		return do
	}
	running := record.State == api.StateRunning
	expired := deadlineOf(record, tenant, m.Retention).passed(now)
	passed := func(since time.Time, limit int64) bool {
		return running && limit > 0 && m.Now().Sub(since) >= seconds(limit)
	}
	switch {
	case expired && running && (record.OnTimeout == api.OnTimeoutPause || record.OnTimeout == api.OnTimeoutPauseDisk):
		return func(ctx context.Context) error {
			return m.pause(ctx, sb, record.OnTimeout == api.OnTimeoutPauseDisk, "it timed out")
		}
	case expired && running:
		return func(context.Context) error { return m.delete(sb, "it timed out") }
	case expired:
		return func(context.Context) error { return m.delete(sb, "its retention ended") }
	case record.LostOn != "" || sb.owed && pausedWithHost(record):
		return func(ctx context.Context) error { return m.carryOn(ctx, sb, nil) }
	case running && m.isFenced(record):
		return nil
	case sb.calls == 0 && passed(sb.lastUse, record.IdleSeconds):
		return func(ctx context.Context) error { return m.pauseIdle(ctx, sb) }
	}
	if doomed := thin(record, now.Since, m.CheckpointRetention); doomed != nil {
		return func(context.Context) error { return m.deleteCheckpoints(sb, doomed, "thinned with age") }
	}
	// A recovery can use only what is stored, so a backlog would make it lose more.
	if passed(sb.chores.lastRolling, record.CheckpointIntervalSeconds) && (!record.Recover || m.nextUpload(record) == nil) {
		return func(ctx context.Context) error {
			err := m.checkpoint(ctx, sb, &state.Checkpoint{Rolling: true})
			sb.mu.Lock()
			defer sb.mu.Unlock()
			sb.chores.lastRolling = m.Now()
			return err
		}
	}
	return m.clearDate(sb, record)
}

// clearDate returns the chore that puts state.Never in a record that has another date.
func (m *Manager) clearDate(sb *sandbox, record *state.Sandbox) func(context.Context) error {
	if !record.Stopped() || record.ExpiresAt.Equal(state.Never) {
		return nil
	}
	return func(context.Context) error { return m.commit(sb, change{record: sb.get().Clone()}) }
}

// pauseIdle never breaks a call: once new ones are held back, it looks again.
func (m *Manager) pauseIdle(ctx context.Context, sb *sandbox) error {
	sb.mu.Lock()
	idle := sb.calls == 0
	sb.pausing = idle
	sb.mu.Unlock()
	if !idle {
		return nil
	}
	return m.pause(ctx, sb, false, "it was idle")
}

// collectSoon is how soon the store is collected after something is deleted from it.
const collectSoon = 5 * time.Second

func (m *Manager) keepStore() {
	sweeper := chunkstore.NewSweeper(m.Chunks)
	for wait := collectSoon; ; {
		select {
		case <-time.After(wait):
		case <-m.life.Done():
			return
		}
		if m.Held() != nil {
			continue
		}
		if m.Gate.DiskIsLow() {
			m.evict()
		}
		started := time.Now()
		err := m.Catalog.Tidy(m.life)
		err = errors.Join(err, sweeper.Sweep(m.life))
		if err != nil && m.life.Err() == nil {
			m.Log.Warn("cannot tidy the store; trying again", "error", err)
		}
		// A large store takes long to walk, and gets at most a tenth of the time.
		wait = max(collectSoon, 10*time.Since(started))
	}
}

// evict removes local copies of stored snapshots, least lately used first, until
// the disk is no longer low.
func (m *Manager) evict() {
	if m.PrivateStore {
		return
	}
	type cached struct {
		id   string
		used time.Time
	}
	var copies []cached
	for _, sb := range m.all() {
		for _, snapshot := range sb.get().Snapshots() {
			if !snapshot.Stored {
				continue
			}
			if used, local := m.Snapshots.LastUsed(snapshot.ID); local {
				copies = append(copies, cached{snapshot.ID, used})
			}
		}
	}
	slices.SortFunc(copies, func(a, b cached) int { return a.used.Compare(b.used) })
	for _, c := range copies {
		if !m.Gate.DiskIsLow() {
			return
		}
		m.Log.Info("evicting the local copy of a stored snapshot", "snapshot", c.id)
		m.Snapshots.Remove(c.id)
	}
}
