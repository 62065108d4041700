package chunkstore

import (
	"cmp"
	"context"
	"math/bits"
	"os"
	"path/filepath"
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

// A base is an opened Base.
type base struct {
	*snapshot
	dir string
}

// pinBases writes the upload's record and returns the bases that it may use. The
// order matters: only a base that is still stored after the pins are written is
// sure to have kept its packs from every collector until then.
func (u *upload) pinBases(ctx context.Context, wanted []Base) ([]base, error) {
	var found []base
	for _, b := range wanted {
		if b.ID == "" {
			continue
		}
		s, err := u.open(ctx, u.tenant, b.ID)
		if err != nil && !unusable(err) {
			return nil, err
		}
		// A snapshot is under one key throughout, so that old keys can be retired.
		if err == nil && s.key.ID() == u.key.ID() {
			found = append(found, base{s, b.Dir})
			u.pins = append(u.pins, s.packs...)
		}
	}
	slices.Sort(u.pins)
	u.pins = slices.Compact(u.pins)
	if err := u.write(ctx, uploading, u.pins); err != nil {
		return nil, err
	}
	var bases []base
	for _, b := range found {
		r, err := u.readRecord(ctx, b.object)
		if err != nil && !unusable(err) {
			return nil, err
		}
		if err == nil && r.State == stored {
			bases = append(bases, b)
		}
	}
	return bases, nil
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
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(lookups)
	for i, name := range u.packs {
		group.Go(func() error {
			p, err := u.openPack(groupCtx, u.tenant, name, u.key)
			if err == nil {
				u.chunkIndex.names[i] = p.names
			} else if !unusable(err) {
				return err
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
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
	dropped := u.thinnest(inUse)
	for pack, names := range u.chunkIndex.names {
		for chunk := 0; chunk < len(names) && !dropped[pack]; chunk++ {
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

// linked returns a base's entry for the very same file, if all its packs are there.
func (u *upload) linked(bases []base, info os.FileInfo) (file, bool) {
	for _, b := range bases {
		for _, f := range b.files {
			if b.dir == "" || f.Size != info.Size() {
				continue
			}
			other, err := os.Stat(filepath.Join(b.dir, f.Name))
			if err == nil && os.SameFile(info, other) && !slices.ContainsFunc(f.extents, func(e extent) bool { return !u.isIndexed(e) }) {
				f.Name, f.extents = info.Name(), slices.Clone(f.extents)
				return f, true
			}
		}
	}
	return file{}, false
}
