package snapshots

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/sparse"
)

// openLazily brings in what a VM needs to start. It reports false if the snapshot cannot be pinned,
// and so must be whole.
func (f *fill) openLazily(ctx context.Context, want Want) (pinned bool, err error) {
	var group errgroup.Group
	group.Go(func() error {
		pinned = !f.fetching || f.source.pin(ctx) == nil
		return nil
	})
	group.Go(func() error {
		if err := f.source.fetch(ctx, f.first(want)); err != nil {
			return fmt.Errorf("fetch the snapshot %s from the store: %w", f.want.ID, err)
		}
		for _, name := range want.files(f.snapshot) {
			group.Go(func() error {
				if p := f.parts[name]; p != nil && p.isWorthPaging(f.snapshot, int64(f.cache.LazyFrom)) {
					return f.bring(ctx, name, false, f.snapshot.FirstRanges(name))
				}
				return f.complete(ctx, []string{name})
			})
		}
		return nil
	})
	err = group.Wait()
	return pinned, err
}

// first is what one fetch can bring of that. It leaves out the files that are being checked, and large
// ones that must be whole.
func (f *fill) first(want Want) chunkstore.Ranges {
	first := chunkstore.Ranges{}
	for _, name := range want.files(f.snapshot) {
		var ranges []sparse.Range
		switch p, small := f.parts[name], int64(f.cache.LazyFrom); {
		case p == nil || p.doubt != unfetched:
		case p.isWorthPaging(f.snapshot, small):
			ranges = f.snapshot.FirstRanges(name)
		case p.Remaining() <= small:
			ranges = []sparse.Range{p.All()}
		}
		for _, r := range ranges {
			if absent := f.parts[name].Absent(r); len(absent) > 0 {
				first[name] = append(first[name], absent...)
			}
		}
	}
	return first
}
