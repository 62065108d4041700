package snapshots

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/kilnvm/kiln/internal/blocksum"
	"github.com/kilnvm/kiln/internal/lazy"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/node/internal/keylock"
)

// A part is a partial file. The fills of all snapshots that link it share it, so that it is fetched
// once, and their VMs share its pages.
type part struct {
	*lazy.Writer
	inode uint64
	name  string
	maker *fill
	doubt doubt

	finishing keylock.Mutex
	finished  atomic.Bool
	damaged   sync.Once

	// The cache's lock guards the rest.
	fills  []*fill
	asked  map[sparse.Range]bool // the faults that are being served
	stream sparse.Range          // what the last one brought in
}

// joinPart gives a fill the part of one of its files, and makes that if there is none.
func (c *Cache) joinPart(f *fill, name string, doubt doubt, open func() (*lazy.Writer, error)) error {
	file := filepath.Join(c.Path(f.want.ID), name)
	info, err := os.Stat(file)
	if err != nil {
		return err
	}
	inode := lazy.Inode(info)
	c.joining.Lock()
	defer c.joining.Unlock()
	c.mu.Lock()
	p := c.parts[inode]
	c.mu.Unlock()
	switch {
	case p != nil && p.finished.Load() && doubt == unfetched:
		return nil
	case p != nil && !p.finished.Load():
		err = p.LinkMap(file)
	default:
		p = &part{inode: inode, name: name, maker: f, doubt: doubt, asked: map[sparse.Range]bool{}}
		p.Writer, err = open()
	}
	if err != nil && (p.Writer == nil || !p.finished.Load()) { // the map of one that has just finished is gone
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.parts[inode], p.fills, f.parts[name] = p, append(p.fills, f), p
	return nil
}

func (c *Cache) leaveParts(f *fill) {
	c.joining.Lock()
	defer c.joining.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range f.parts {
		if p.fills = slices.DeleteFunc(slices.Clone(p.fills), func(other *fill) bool { return other == f }); len(p.fills) > 0 {
			continue
		}
		if p.Close(); c.parts[p.inode] == p {
			delete(c.parts, p.inode)
		}
	}
}

// checkFactor is how much more of a file is checked before a start than would be fetched.
const checkFactor = 16

// isWorthPaging is false for a file that a VMM reads whole, that is small, or that somebody has
// written to. That one is likely to be damaged, and a refusal is better than a failure later.
func (p *part) isWorthPaging(s *snapshot.Snapshot, from int64) bool {
	if p.doubt == cold {
		from *= checkFactor
	}
	return s.IsPaged(p.name) && p.doubt != changed && p.Remaining() > from
}

// check returns what is absent of some ranges, after a look in place.
func (p *part) check(ranges []sparse.Range) (absent []sparse.Range, err error) {
	for _, r := range ranges {
		if err := p.Check(r); err != nil {
			return nil, err
		}
		absent = append(absent, p.Absent(r)...)
	}
	return absent, nil
}

// reportDamage also keeps the file from being trusted for being in the page cache now.
func (p *part) reportDamage(log *slog.Logger, file string) {
	p.damaged.Do(func() {
		log.Warn("a local file fails its checksum", "file", file)
		_ = blocksum.Unseal(file)
	})
}

// finish has one caller at a time bring in the rest.
func (p *part) finish(ctx context.Context, trust *trust, file string, bringRest func() error) error {
	if err := p.finishing.Lock(ctx); err != nil {
		return err
	}
	defer p.finishing.Unlock()
	if p.finished.Load() {
		return nil
	}
	if err := bringRest(); err != nil {
		return err
	}
	if err := p.Finish(file); err != nil {
		return err
	}
	trust.checked(file)
	p.finished.Store(true)
	return nil
}

// A guest that reads on where it left off gets twice as much each time, up to maxStream.
const maxStream = 8 << 20

// Fault brings in what a guest is waiting for. It does not wait for that.
func (c *Cache) Fault(fault lazy.Fault) {
	c.mu.Lock()
	defer c.mu.Unlock()
	p := c.parts[fault.Inode]
	if p == nil || p.asked[fault.Range] || fault.Start < 0 || fault.Len() <= 0 || fault.End > p.All().End {
		return
	}
	at := slices.IndexFunc(p.fills, func(f *fill) bool { return f.isPrepared() && f.life.Err() == nil })
	if at < 0 {
		return
	}
	f, fills, wanted := p.fills[at], p.fills, fault.Range
	// The frames of the last fault have mostly brought a little more than was asked.
	if gap := wanted.Start - p.stream.End; gap >= 0 && gap <= 256<<10 {
		wanted.End = max(wanted.End, wanted.Start+min(2*p.stream.Len(), maxStream))
	}
	p.stream, p.asked[fault.Range] = wanted, true
	f.tasks.Go(func() {
		for _, f := range fills {
			defer f.fault()()
		}
		err := f.bring(f.life, p.name, false, []sparse.Range{wanted})
		if err != nil && wanted != fault.Range {
			err = f.bring(f.life, p.name, false, []sparse.Range{fault.Range}) // the fault may lie beyond it
		}
		for _, f := range fills {
			f.noteFault(err)
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(p.asked, fault.Range)
	})
}
