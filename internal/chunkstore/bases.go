package chunkstore

import (
	"cmp"
	"context"
	"math/bits"
	"slices"

	"golang.org/x/sync/errgroup"
)

// A pack stays as long as one of its chunks is in use, so a long line of
// checkpoints would gather packs that are nearly all garbage. Once the bases have
// more than thinAllowed such packs, each upload sends up to thinBudget of their
// chunks again and lets go of the packs.
const (
	thinShare   = 4 // a pack is thin if less than 1/thinShare of it is used
	thinAllowed = 16
	thinBudget  = 4 << 20 / chunkSize
)

// indexesAtOnce is how many indexes of packs an upload asks for together. That is those of
// 512 MiB, and about 2 MiB of answers.
const indexesAtOnce = 64

// A base is an opened Base.
type base struct {
	*snapshot
	dir string
}

// pinBases writes the upload's record and returns the bases that it may use. The
// order matters: only a base that is still stored after the pins are written is
// sure to have kept its packs from every collector until then.
func (u *upload) pinBases(ctx context.Context, wanted []Base) ([]base, error) {
	found := make([]base, len(wanted))
	err := forEach(ctx, len(wanted), lookups, func(ctx context.Context, i int) error {
		if wanted[i].ID == "" {
			return nil
		}
		s, err := u.open(ctx, u.tenant, wanted[i].ID)
		// A snapshot is under one key throughout, so that old keys can be retired.
		if err == nil && s.key.ID() == u.key.ID() {
			found[i] = base{s, wanted[i].Dir}
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	found = slices.DeleteFunc(found, base.isNone)
	for _, b := range found {
		u.pins = append(u.pins, b.packs...)
	}
	slices.Sort(u.pins)
	u.pins = slices.Compact(u.pins)
	if err := u.write(ctx, uploading, u.pins); err != nil {
		return nil, err
	}
	bases := make([]base, len(found))
	err = forEach(ctx, len(found), lookups, func(ctx context.Context, i int) error {
		r, err := u.readRecord(ctx, found[i].object)
		if err == nil && r.State == stored {
			bases[i] = found[i]
		}
		return err
	})
	return slices.DeleteFunc(bases, base.isNone), err
}

func (b base) isNone() bool { return b.snapshot == nil }

// forEach looks at count objects, so many at once, and passes over those that are unusable.
func forEach(ctx context.Context, count, atOnce int, look func(ctx context.Context, i int) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(atOnce)
	for i := range count {
		group.Go(func() error {
			if err := look(ctx, i); !unusable(err) {
				return err
			}
			return nil
		})
	}
	return group.Wait()
}

// indexBases puts the bases' packs at the start of u.packs and their chunks in the
// chunk index, and renumbers the bases' extents to match. A pack whose index is
// missing or damaged counts as empty, so its chunks are sent again.
func (u *upload) indexBases(ctx context.Context, bases []base) error {
	numbers := map[string]uint32{}
	for _, b := range bases {
		for _, name := range b.packs {
			if _, ok := numbers[name]; !ok {
				numbers[name] = uint32(len(u.packs))
				u.packs = append(u.packs, name)
			}
		}
	}
	if len(u.packs) >= maxPacks {
		return errTooLarge
	}
	u.inherited = len(u.packs)
	u.chunkIndex.names = make([][]chunkName, len(u.packs))
	err := forEach(ctx, len(u.packs), indexesAtOnce, func(ctx context.Context, i int) error {
		p, err := u.openPack(ctx, u.tenant, u.packs[i], u.key)
		if err == nil {
			u.chunkIndex.names[i] = p.names
		}
		return err
	})
	if err != nil {
		return err
	}
	inUse := make([][packChunks / 64]uint64, len(u.packs))
	for _, b := range bases {
		for _, f := range b.files {
			for i := range f.extents {
				e := &f.extents[i]
				e.pack = numbers[b.packs[e.pack]]
				for chunk := e.chunk; chunk < e.chunk+e.count && u.isIndexed(*e); chunk++ {
					inUse[e.pack][chunk/64] |= 1 << (chunk % 64)
				}
			}
		}
	}
	u.dropped = u.thinnest(inUse)
	u.chunkIndex.makeRoom()
	for pack, names := range u.chunkIndex.names {
		for chunk := 0; chunk < len(names) && !u.dropped[pack]; chunk++ {
			u.chunkIndex.add(place{uint32(pack), uint32(chunk)})
		}
	}
	return nil
}

func (u *upload) isIndexed(e extent) bool {
	return int(e.chunk+e.count) <= len(u.chunkIndex.names[e.pack])
}

// thinnest chooses the packs to let go of, given a bitmap of each one's used chunks.
func (u *upload) thinnest(inUse [][packChunks / 64]uint64) map[int]bool {
	var thin []int
	used := make([]int, len(inUse))
	for pack := range inUse {
		for _, word := range inUse[pack] {
			used[pack] += bits.OnesCount64(word)
		}
		// Tiny packs cost requests rather than space, and go the same way.
		if used[pack]*thinShare < max(len(u.chunkIndex.names[pack]), frameChunks*thinShare) {
			thin = append(thin, pack)
		}
	}
	if len(thin) <= thinAllowed {
		return nil
	}
	slices.SortFunc(thin, func(a, b int) int { return cmp.Compare(used[a], used[b]) })
	dropped, budget := map[int]bool{}, thinBudget
	for i, pack := range thin {
		// The first always goes, or packs just over the budget would stay for ever.
		if budget -= used[pack]; budget < 0 && i > 0 {
			break
		}
		dropped[pack] = true
	}
	return dropped
}
