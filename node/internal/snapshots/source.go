package snapshots

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/keylock"
)

// A source is where a fill's blocks come from: other snapshots here, peers, and the store. It asks
// the store nothing until a block is needed, and is safe for concurrent use.
type source struct {
	cache  *Cache
	want   Want
	target func(name string) chunkstore.Target

	opening keylock.Mutex
	opened  *opened
}

type opened struct {
	layout  *chunkstore.Layout
	fetcher *chunkstore.Fetcher

	pinning keylock.Mutex
	pinned  bool
}

// open reads the layout, unless the source has one that is not stale.
func (s *source) open(ctx context.Context, stale *opened) (*opened, error) {
	if err := s.opening.Lock(ctx); err != nil {
		return nil, err
	}
	defer s.opening.Unlock()
	if s.opened != stale {
		return s.opened, nil
	}
	c, o := s.cache, &opened{}
	var like []chunkstore.Copy
	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		o.layout, err = c.Chunks.Layout(groupCtx, s.want.Tenant, s.want.ID)
		if errors.Is(err, store.ErrNotFound) && c.pins.has(s.want.ID) {
			o.layout, err = c.Chunks.Layout(groupCtx, s.want.Tenant, c.pins.name(s.want.ID))
			o.pinned = true
		}
		return err
	})
	group.Go(func() (err error) {
		like, err = c.copiesOf(groupCtx, s.want)
		return err
	})
	if err := group.Wait(); errors.Is(err, store.ErrNotFound) {
		return nil, c.Missing
	} else if err != nil {
		return nil, err
	}
	o.fetcher = c.Chunks.NewFetcher(o.layout)
	o.fetcher.Target, o.fetcher.Peer = s.target, c.Peers.of(s.want, c.Log)
	for _, id := range c.layouts.sharing(o.layout) {
		if _, here := c.LastUsed(id); here && id != s.want.ID && !slices.Contains(s.want.Like, id) && len(like) < maxCopies {
			like = append(like, chunkstore.Copy{Dir: c.Path(id), Layout: c.layouts.get(id)})
		}
	}
	o.fetcher.Copies, s.opened = like, o
	return o, nil
}

// maxCopies bounds the local snapshots in which each block is looked for.
const maxCopies = 4

// copiesOf returns those of want.Like that are here.
func (c *Cache) copiesOf(ctx context.Context, want Want) (copies []chunkstore.Copy, err error) {
	for _, id := range want.Like {
		if layout := c.layouts.get(id); layout != nil {
			copies = append(copies, chunkstore.Copy{Dir: c.Path(id), Layout: layout})
			continue
		}
		read, err := c.Chunks.Copies(ctx, want.Tenant, c.base(id))
		if err != nil {
			return nil, err
		}
		if copies = append(copies, read...); len(read) > 0 && read[0].Layout != nil {
			c.layouts.add(id, read[0].Layout)
		}
	}
	return copies, nil
}

// fetch reads the layout anew if a pack is gone, since the snapshot may have been stored again
// under another key.
func (s *source) fetch(ctx context.Context, ranges chunkstore.Ranges) (err error) {
	if len(ranges) == 0 {
		return nil
	}
	var o *opened
	for range 2 {
		if o, err = s.open(ctx, o); err != nil {
			return err
		}
		if err = o.fetcher.Fetch(ctx, ranges); !errors.Is(err, store.ErrNotFound) && !errors.Is(err, chunkstore.ErrDamaged) {
			return err
		}
	}
	if errors.Is(err, store.ErrNotFound) {
		return s.cache.Missing
	}
	return err
}

// pin keeps the snapshot's packs in the store for as long as it is held and partial.
func (s *source) pin(ctx context.Context) error {
	o, err := s.open(ctx, nil)
	if err == nil {
		err = o.pinning.Lock(ctx)
	}
	if err != nil {
		return err
	}
	defer o.pinning.Unlock()
	if !o.pinned {
		err = s.cache.pins.add(ctx, s.want.Tenant, s.want.ID, o.layout)
		o.pinned = err == nil
	}
	return err
}

// keptLayouts bounds the memory of layouts, each of which takes up to a few MiB.
const keptLayouts = 64

// layouts remembers where the store has the latest snapshots that were fetched or built on. By them
// a fetch finds what is here already. The zero value is ready, and safe for concurrent use.
type layouts struct {
	mu   sync.Mutex
	list []knownLayout // oldest first
}

type knownLayout struct {
	id string
	*chunkstore.Layout
}

func (ls *layouts) add(id string, l *chunkstore.Layout) {
	ls.forget(id)
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ls.list = append(slices.Delete(ls.list, 0, max(len(ls.list)+1-keptLayouts, 0)), knownLayout{id, l})
}

func (ls *layouts) forget(id string) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ls.list = slices.DeleteFunc(ls.list, func(known knownLayout) bool { return known.id == id })
}

func (ls *layouts) get(id string) *chunkstore.Layout {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if at := slices.IndexFunc(ls.list, func(known knownLayout) bool { return known.id == id }); at >= 0 {
		return ls.list[at].Layout
	}
	return nil
}

// sharing lists the snapshots that have packs in common with l, those with the most first.
func (ls *layouts) sharing(l *chunkstore.Layout) (ids []string) {
	ls.mu.Lock()
	list := slices.Clone(ls.list)
	ls.mu.Unlock()
	shared := map[string]int{}
	for _, known := range list {
		if shared[known.id] = l.SharedPacks(known.Layout); shared[known.id] > 0 {
			ids = append(ids, known.id)
		}
	}
	slices.SortStableFunc(ids, func(a, b string) int { return cmp.Compare(shared[b], shared[a]) })
	return ids
}
