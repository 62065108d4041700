package templates

import (
	"context"
	"errors"
	"io/fs"
	"os"

	"github.com/kilnvm/kiln/internal/blocksum"
	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/node/internal/state"
)

// minRun is the fewest blocks that are worth cutting a file for.
const minRun = 16

// shareBlocks gives up the blocks of a new base disk, which no guest uses yet, for the equal ones of
// its tenant's other builds on this node. A failure costs only room.
func (c *Catalog) shareBlocks(ctx context.Context, baked *state.Build) {
	if !c.Host.Reflink {
		return
	}
	base := c.baseOf(baked.BuildID)
	sums, err := blocksum.Read(base)
	if err != nil {
		return // addSums has said so
	}
	for _, id := range c.alike(baked, func(id string) bool { return blocksum.StateOf(c.baseOf(id)) == blocksum.Sealed }) {
		switch shared, err := dedupe(ctx, base, c.baseOf(id), sums); {
		case shared > 0:
			c.Log.Info("template shares blocks", "template", baked.Name, "with", id, "shared_bytes", shared)
		case err != nil && ctx.Err() == nil && !errors.Is(err, fs.ErrNotExist):
			c.Log.Warn("cannot share a template's blocks", "template", baked.Name, "with", id, "error", err)
		}
	}
}

// dedupe shares with the file other what it has of the file path, and clears that in path's sums.
func dedupe(ctx context.Context, path, other string, sums []uint32) (shared int64, err error) {
	dst, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer dst.Close()
	src, err := os.Open(other)
	if err != nil {
		return 0, err
	}
	defer src.Close()
	dstInfo, dstErr := dst.Stat()
	srcInfo, srcErr := src.Stat()
	theirs, err := blocksum.Read(other)
	if err := errors.Join(dstErr, srcErr, err); err != nil || os.SameFile(dstInfo, srcInfo) {
		return 0, err
	}
	whole := func(sums []uint32, size int64) []uint32 { return sums[:min(int64(len(sums)), size/sparse.Block)] }
	return clone.Dedupe(ctx, dst, src, takeRuns(whole(sums, dstInfo.Size()), whole(theirs, srcInfo.Size())))
}

// takeRuns finds where two files have the same sums in a row, at any offsets, and clears those in
// ours. It leaves out zeros. It looks up only one in minRun of theirs, which any run has.
func takeRuns(ours, theirs []uint32) (runs []clone.Run) {
	anchors := make(map[uint32]int, len(theirs)/minRun)
	for i := 0; i < len(theirs); i += minRun {
		if _, had := anchors[theirs[i]]; !had {
			anchors[theirs[i]] = i
		}
	}
	for i := 0; i < len(ours); i++ {
		anchor, found := anchors[ours[i]]
		if !found || ours[i] == 0 {
			continue
		}
		shift := anchor - i
		same := func(at int) bool {
			return min(at, at+shift) >= 0 && at < len(ours) && at+shift < len(theirs) && ours[at] != 0 && ours[at] == theirs[at+shift]
		}
		first, end := i, i+1
		for same(first - 1) {
			first--
		}
		for same(end) {
			end++
		}
		if end-first >= minRun {
			runs = append(runs, clone.Run{Dst: int64(first) * sparse.Block, Src: int64(first+shift) * sparse.Block, Length: int64(end-first) * sparse.Block})
			clear(ours[first:end])
		}
	}
	return runs
}
