package lazy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/sparse"
)

// An Overlay is a private disk whose first content, the lower file, may be partial. The disk's map
// has the blocks that the disk itself has, and the rest are read from below. Merge ends that.
//
// Unlike a Writer's, this map outlasts a power cut: Flush writes the bits of blocks once those are
// flushed. So a crash takes back only writes that no flush has followed. It is safe for concurrent use.
type Overlay struct {
	lower     *Reader
	disk, own *os.File

	flushing sync.Mutex

	mu      sync.Mutex
	set     sparse.Set     // nil once it is merged
	unsaved map[int64]bool // pages of the map
}

// mapPage is the unit in which the map is saved, and pageSpan how much of the disk one stands for.
const mapPage, pageSpan = 4096, 4096 * 8 * sparse.Block

// CreateOverlay makes a disk of the given size that has no block of its own yet, and its map.
func CreateOverlay(disk string, size int64) error {
	return errors.Join(
		os.WriteFile(disk, nil, 0o644), os.Chmod(disk, 0o644), os.Truncate(disk, size),
		os.WriteFile(MapPath(disk), nil, 0o600), os.Truncate(MapPath(disk), int64(len(sparse.NewSet(size)))),
	)
}

// ErrInUse means that another Overlay has the disk.
var ErrInUse = errors.New("the disk is in use")

// OpenOverlayFiles opens what NewOverlay takes, for as long as any process has the map open.
func OpenOverlayFiles(path string) (disk, own *os.File, err error) {
	if own, err = os.OpenFile(MapPath(path), os.O_RDWR, 0); err != nil {
		return nil, nil, err
	}
	if unix.Flock(int(own.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		return nil, nil, errors.Join(ErrInUse, own.Close())
	}
	if disk, err = os.OpenFile(path, os.O_RDWR, 0); err != nil {
		return nil, nil, errors.Join(err, own.Close())
	}
	return disk, own, nil
}

// NewOverlay takes over a disk, its map and the lower file, also if it fails.
func NewOverlay(disk, own *os.File, lower *Reader) (*Overlay, error) {
	o := &Overlay{lower: lower, disk: disk, own: own, unsaved: map[int64]bool{}}
	info, err := own.Stat()
	if err == nil && info.Size() > 0 {
		o.set, err = load(own, lower.size)
	}
	if err != nil {
		o.Close()
		return nil, fmt.Errorf("read the map of a disk: %w", err)
	}
	return o, nil
}

// Size is the disk's, which the node may add to at any time. All past the lower file is the disk's own.
func (o *Overlay) Size() int64 {
	info, err := o.disk.Stat()
	if err != nil {
		return o.lower.size
	}
	return info.Size()
}

// Close does not flush.
func (o *Overlay) Close() {
	o.lower.Close()
	_, _ = o.disk.Close(), o.own.Close()
}

// below returns the parts of r that the disk does not have.
func (o *Overlay) below(r sparse.Range) []sparse.Range {
	if r.End = min(r.End, o.lower.size); o.set == nil || r.Len() <= 0 {
		return nil
	}
	return o.set.Missing(r)
}

// lockWith takes the lock once some ranges can be read, from the disk or from below.
func (o *Overlay) lockWith(ctx context.Context, ranges ...sparse.Range) error {
	var needed []sparse.Range
	o.mu.Lock()
	for _, r := range ranges {
		needed = append(needed, o.below(r)...)
	}
	o.mu.Unlock()
	for _, r := range needed {
		if err := o.lower.await(ctx, r); err != nil {
			return err
		}
	}
	o.mu.Lock()
	return nil
}

func (o *Overlay) add(r sparse.Range) {
	if len(o.below(r)) == 0 {
		return
	}
	r.End = min(r.End, o.lower.size)
	o.set.Add(r)
	for page := r.Start / pageSpan; page*pageSpan < r.End; page++ {
		o.unsaved[page] = true
	}
}

// Read fills p, which must lie within the disk, from an offset on.
func (o *Overlay) Read(ctx context.Context, p []byte, offset int64) error {
	all := sparse.Range{Start: offset, End: offset + int64(len(p))}
	if err := o.lockWith(ctx, all); err != nil {
		return err
	}
	defer o.mu.Unlock()
	below := o.below(all)
	for from, ranges := range map[*os.File][]sparse.Range{o.lower.data: below, o.disk: all.Without(below)} {
		for _, r := range ranges {
			if _, err := from.ReadAt(p[r.Start-offset:r.End-offset], r.Start); err != nil {
				return err
			}
		}
	}
	return nil
}

// Write needs nothing from below but the rest of a block that p covers in part.
func (o *Overlay) Write(ctx context.Context, p []byte, offset int64) error {
	written := sparse.Range{Start: offset, End: offset + int64(len(p))}
	blocks := written.Blocks()
	var edges []sparse.Range
	for _, r := range blocks.Without([]sparse.Range{written}) {
		edges = append(edges, r.Blocks())
	}
	if err := o.lockWith(ctx, edges...); err != nil {
		return err
	}
	defer o.mu.Unlock()
	for _, r := range edges {
		if err := o.copyUp(r); err != nil {
			return err
		}
	}
	if _, err := o.disk.WriteAt(p, offset); err != nil {
		return err
	}
	o.add(blocks)
	return nil
}

// copyUp gives the disk the blocks of r that it lacks, by reflink where it can.
func (o *Overlay) copyUp(r sparse.Range) error {
	for _, r := range o.below(r) {
		for at := r.Start; at < r.End; {
			from, to := at, at
			n, err := unix.CopyFileRange(int(o.lower.data.Fd()), &from, int(o.disk.Fd()), &to, int(r.End-at), 0)
			if err != nil || n == 0 {
				return fmt.Errorf("copy blocks into a disk: %w", cmp.Or[error](err, unix.EIO))
			}
			at += int64(n)
		}
		o.add(r)
	}
	return nil
}

// Flush makes all earlier writes outlast a power cut.
func (o *Overlay) Flush() error {
	o.flushing.Lock()
	defer o.flushing.Unlock()
	pages := map[int64][]byte{}
	o.mu.Lock()
	for page := range o.unsaved {
		pages[page] = append([]byte(nil), o.set[page*mapPage:min((page+1)*mapPage, int64(len(o.set)))]...)
	}
	clear(o.unsaved)
	o.mu.Unlock()
	err := durable.Flush(o.disk)
	for page, bits := range pages {
		if err == nil {
			_, err = o.own.WriteAt(bits, page*mapPage)
		}
	}
	if err == nil && len(pages) > 0 {
		err = durable.Flush(o.own)
	}
	if err != nil {
		o.mu.Lock()
		defer o.mu.Unlock()
		for page := range pages {
			o.unsaved[page] = true
		}
	}
	return err
}

// Merge waits until the lower file is whole, copies in what the disk lacks, and empties the map.
// The disk is then a plain file, and can be used as one. Reads and writes go on meanwhile.
func (o *Overlay) Merge(ctx context.Context) error {
	for !o.lower.isWhole() {
		if err := retry.Sleep(ctx, 50*time.Millisecond); err != nil {
			return err
		}
	}
	data, err := sparse.Data(o.lower.data)
	if err != nil {
		return err
	}
	for _, batch := range sparse.Batches(data, 4<<20) {
		for _, r := range batch {
			if err := o.locked(ctx, func() error { return o.copyUp(r.Blocks()) }); err != nil {
				return err
			}
		}
	}
	// What is left is zeros below, and in the disk too but for writes that a crash has taken back.
	stale, err := sparse.Data(o.disk)
	for _, r := range stale {
		if err == nil {
			err = o.locked(ctx, func() error { return o.punch(r) })
		}
	}
	if err != nil {
		return err
	}
	o.flushing.Lock()
	defer o.flushing.Unlock()
	if err := durable.Flush(o.disk); err != nil {
		return err
	}
	if err := o.own.Truncate(0); err != nil {
		return err
	}
	o.mu.Lock()
	o.set, o.unsaved = nil, nil
	o.mu.Unlock()
	return durable.Flush(o.own)
}

func (o *Overlay) punch(r sparse.Range) error {
	for _, r := range o.below(r) {
		if err := sparse.Punch(o.disk, r.Start, r.Len()); err != nil {
			return err
		}
	}
	return nil
}

func (o *Overlay) locked(ctx context.Context, step func() error) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if err := ctx.Err(); err != nil {
		return err
	}
	return step()
}

// MergeDisk is Merge for a disk that no Overlay has, over a whole file. It fails with ErrInUse otherwise.
func MergeDisk(ctx context.Context, path, lowerPath string) error {
	disk, own, err := OpenOverlayFiles(path)
	if err != nil {
		return err
	}
	data, err := os.Open(lowerPath)
	var lower *Reader
	if err == nil {
		lower, err = NewReader(data, nil, nil)
	}
	if err != nil {
		_, _, _ = disk.Close(), own.Close(), data.Close()
		return err
	}
	o, err := NewOverlay(disk, own, lower)
	if err != nil {
		return err
	}
	defer o.Close()
	return o.Merge(ctx)
}
