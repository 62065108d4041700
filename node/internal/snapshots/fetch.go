package snapshots

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/undo"
)

// Want says which snapshot to open.
type Want struct {
	Tenant, ID string
	// Memory is false when only the disks will be used.
	Memory bool
	// Uploaded says that the store has the snapshot.
	Uploaded bool
	// Borrow says that no record of this node names it. What is fetched then goes after
	// its use, unless MarkStored is called meanwhile.
	Borrow bool
	// Like is a local snapshot whose files a fetch may share.
	Like string
}

// Open checks a snapshot, and holds it until release is called. It fetches one whose folder
// is gone or damaged. The fetch goes on if ctx ends, and a later call joins it.
func (c *Cache) Open(ctx context.Context, want Want) (s *snapshot.Snapshot, release func(), err error) {
	c.mu.Lock()
	h, release := c.hold(want.ID)
	c.mu.Unlock()
	if s, err = c.open(want); errors.Is(err, snapshot.ErrDamaged) && want.Uploaded {
		if err = c.joinFetch(want).wait(ctx); err == nil {
			s, err = c.open(want)
		}
	}
	if err != nil {
		release()
		return nil, nil, err
	}
	c.mu.Lock()
	h.opened = true
	c.mu.Unlock()
	if want.Uploaded {
		c.Touch(want.ID)
	}
	return s, release, nil
}

func (c *Cache) open(want Want) (*snapshot.Snapshot, error) {
	s, err := snapshot.Open(c.Path(want.ID))
	if err != nil {
		return nil, err
	}
	return s, s.Check(want.Memory && s.HasMemory())
}

// A fetch is the one download of a snapshot, whoever waits for it.
type fetch struct {
	cancel context.CancelFunc
	done   chan struct{}
	err    error // set before done is closed
}

func (f *fetch) wait(ctx context.Context) error {
	select {
	case <-f.done:
		return f.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// joinFetch returns the fetch of a snapshot that the caller holds, starting it if need be.
func (c *Cache) joinFetch(want Want) *fetch {
	c.mu.Lock()
	defer c.mu.Unlock()
	if f := c.held[want.ID].fetch; f != nil {
		return f
	}
	h, release := c.hold(want.ID)
	ctx, cancel := context.WithCancel(c.life)
	f := &fetch{cancel: cancel, done: make(chan struct{})}
	h.fetch = f
	c.work.Go(func() {
		defer close(f.done)
		defer cancel()
		defer release()
		if _, err := c.open(want); err != nil { // else the last fetch has only just ended
			f.err = c.download(ctx, want)
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		h.fetch = nil
	})
	return f
}

func (c *Cache) download(ctx context.Context, want Want) error {
	done, err := c.fetches.Wait(ctx, want.Tenant)
	if err != nil {
		return err
	}
	defer done()
	var u undo.Stack
	defer u.Run()
	c.Evict() // even a folder takes room
	temporary, err := c.Add()
	if err != nil {
		return err
	}
	u.Push(func() { c.Remove(temporary) })
	u.Push(c.Hold(want.Like))
	reserve := func(bytes int64) error {
		release, err := c.Reserve(c.Path(temporary), bytes)
		if err == nil {
			u.Push(release)
		}
		return err
	}
	err = c.Chunks.Download(ctx, want.Tenant, want.ID, c.Path(temporary), reserve, c.base(want.Like))
	if errors.Is(err, store.ErrNotFound) {
		err = c.Missing
	}
	if err != nil {
		return fmt.Errorf("fetch the snapshot %s from the store: %w", want.ID, err)
	}
	c.mu.Lock()
	damaged := c.setAside(want.ID)
	c.mu.Unlock()
	c.destroy(damaged)
	if err := durable.Rename(c.Path(temporary), c.Path(want.ID)); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.copies[want.ID] = &storedCopy{borrowed: want.Borrow, fetched: time.Now()}
	return nil
}
