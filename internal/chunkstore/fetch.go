package chunkstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/internal/sparse"
)

// A Target is a local file that is being filled, as a lazy.Writer is.
type Target interface {
	// Absent returns the blocks that r touches and the file lacks.
	Absent(r sparse.Range) []sparse.Range
	// Put writes blocks. If from is not nil, it has the same at fromOffset.
	Put(offset int64, data []byte, from *os.File, fromOffset int64) error
}

// A Fetcher fills a snapshot's files in any order, and fetches no frame twice. Whatever a frame has
// for any of them is written when it comes. Set its fields before the first Fetch; it is then
// safe for concurrent use.
type Fetcher struct {
	// Target returns nil for a file that is not being filled.
	Target func(name string) Target
	// Copies and then Peer are asked before the store.
	Copies []Copy
	Peer   Peer

	store  *Store
	layout *Layout

	mu     sync.Mutex
	packs  map[string]func() (*pack, error)
	claims map[frameID]chan struct{} // each is closed when its frame is written, or has failed
}

type frameID struct {
	pack  string
	frame int
}

// NewFetcher returns a fetcher of the snapshot that has the layout.
func (cs *Store) NewFetcher(l *Layout) *Fetcher {
	return &Fetcher{store: cs, layout: l, packs: map[string]func() (*pack, error){}, claims: map[frameID]chan struct{}{}}
}

const (
	// requestsAtOnce is how many requests one Fetch has in flight, each of at most requestFrames.
	requestsAtOnce = 16
	requestFrames  = 16
)

// Ranges are parts of a snapshot's files, by their names. Files have chunks in common, so one Fetch of
// several takes fewer requests than one of each.
type Ranges map[string][]sparse.Range

// Fetch returns once the files have some ranges. All that it writes is verified. It returns
// store.ErrNotFound if the snapshot has been deleted.
func (f *Fetcher) Fetch(ctx context.Context, ranges Ranges) error {
	for l := f.layout; ; {
		wanted := map[frameID]bool{}
		for name, ranges := range ranges {
			if err := f.addWanted(wanted, name, ranges); err != nil {
				return err
			}
		}
		if len(wanted) == 0 {
			return nil
		}
		// A key that has been revoked must open no more.
		if _, err := f.store.keys.Find(ctx, l.tenant, l.key.ID()); err != nil {
			return err
		}
		runs, others := f.claim(wanted)
		group, groupCtx := errgroup.WithContext(ctx)
		group.SetLimit(requestsAtOnce)
		for _, r := range runs {
			group.Go(func() error {
				defer f.release(r)
				return f.fetchRun(groupCtx, r)
			})
		}
		if err := group.Wait(); err != nil {
			return f.store.unlessDeleted(ctx, l.snapshot, err)
		}
		for _, done := range others {
			select {
			case <-done:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	}
}

// addWanted adds the frames that have what a file lacks of ranges. What no frame has it fills with zeros.
func (f *Fetcher) addWanted(wanted map[frameID]bool, name string, ranges []sparse.Range) error {
	index, target := f.layout.find(name), f.Target(name)
	if index < 0 {
		return damaged(f.layout.object, fmt.Errorf("it has no file %.100q", name))
	} else if target == nil {
		return nil
	}
	file := &f.layout.files[index]
	for _, r := range ranges {
		for _, absent := range target.Absent(r) {
			for _, e := range file.within(absent) {
				e.pieces(index, func(frame int, _ piece) { wanted[frameID{f.layout.packs[e.pack], frame}] = true })
			}
			for _, gap := range absent.Without(file.data(absent)) {
				for ; gap.Start < gap.End; gap.Start += chunkSize {
					if err := target.Put(gap.Start, zeros[:min(chunkSize, gap.Len())], nil, 0); err != nil {
						return err
					}
				}
			}
		}
	}
	return nil
}

// A run is frames that follow each other in a pack.
type run struct {
	pack       string
	first, end int
}

// claim returns the frames that nobody is fetching, and what to wait on for the rest.
func (f *Fetcher) claim(wanted map[frameID]bool) (runs []run, others []chan struct{}) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, id := range slices.SortedFunc(maps.Keys(wanted), compareFrames) {
		if done := f.claims[id]; done != nil {
			others = append(others, done)
			continue
		}
		f.claims[id] = make(chan struct{})
		if n := len(runs) - 1; n >= 0 && runs[n].pack == id.pack && runs[n].end == id.frame && id.frame-runs[n].first < requestFrames {
			runs[n].end++
		} else {
			runs = append(runs, run{id.pack, id.frame, id.frame + 1})
		}
	}
	return runs, others
}

func compareFrames(a, b frameID) int {
	return cmp.Or(cmp.Compare(a.pack, b.pack), cmp.Compare(a.frame, b.frame))
}

func (f *Fetcher) release(r run) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for frame := r.first; frame < r.end; frame++ {
		close(f.claims[frameID{r.pack, frame}])
		delete(f.claims, frameID{r.pack, frame})
	}
}

// openPack reads each index once. Those who share a failure try again for themselves, since it may
// have come of another caller's context.
func (f *Fetcher) openPack(ctx context.Context, name string) (*pack, error) {
	open := func() (*pack, error) { return f.store.openPack(ctx, f.layout.tenant, name, f.layout.key) }
	f.mu.Lock()
	shared, joined := f.packs[name]
	if !joined {
		shared = inBackground(open)
		f.packs[name] = shared
	}
	f.mu.Unlock()
	p, err := shared()
	if err == nil {
		return p, nil
	} else if joined {
		return open()
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.packs, name)
	return nil, err
}

// inBackground starts work, and returns what waits for its result.
func inBackground[T any](work func() (T, error)) func() (T, error) {
	var result T
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		result, err = work()
	}()
	return func() (T, error) {
		<-done
		return result, err
	}
}

// lacking returns the pieces of some frames that the files lack.
func (f *Fetcher) lacking(r run) (pieces []piece) {
	for frame := r.first; frame < r.end; frame++ {
		for _, p := range f.layout.inFrame(r.pack, frame) {
			file := &f.layout.files[p.file]
			target := f.Target(file.Name)
			if target == nil {
				continue
			}
			for _, absent := range target.Absent(p.bytes(file.Size)) {
				start := absent.Start / chunkSize
				pieces = append(pieces, piece{p.file, start, p.chunk + uint32(start-p.start), uint32(roundUp(absent.Len()) / chunkSize)})
			}
		}
	}
	return pieces
}

// put writes a piece, given its chunks.
func (f *Fetcher) put(p piece, chunks []byte, from *os.File, fromOffset int64) error {
	file := &f.layout.files[p.file]
	if target, at := f.Target(file.Name), p.bytes(file.Size); target != nil && p.count > 0 {
		return target.Put(at.Start, chunks[:at.Len()], from, fromOffset)
	}
	return nil
}

func (f *Fetcher) fetchRun(ctx context.Context, r run) error {
	p, err := f.openPack(ctx, r.pack)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(f.lacking(r), func(wanted piece) bool { return int(wanted.chunk+wanted.count) > len(p.names) }) {
		return damaged(p.object, errors.New("it has fewer chunks than the manifest needs"))
	}
	for _, c := range f.Copies {
		if err := f.fromCopy(c, p, r); err != nil {
			return err
		}
	}
	if err := f.fromPeer(ctx, p, r); err != nil {
		return err
	}
	return f.fromStore(ctx, p, f.lacking(r))
}

// fromStore takes pieces in the order of their frames.
func (f *Fetcher) fromStore(ctx context.Context, p *pack, pieces []piece) error {
	if len(pieces) == 0 {
		return nil
	}
	start, end := p.offsets[pieces[0].chunk/frameChunks], p.offsets[pieces[len(pieces)-1].chunk/frameChunks+1]
	data, err := f.store.store.GetRange(ctx, p.object, start, end-start)
	if err != nil {
		return needed(p.object, err)
	}
	if int64(len(data)) != end-start {
		return damaged(p.object, errors.New("it is cut short"))
	}
	// Pieces that meet in a file are written as one. A guest's memory has some pages thousands of times over.
	var held piece
	chunks, gathered, decoded := make([]byte, 0, maxFrame), make([]byte, 0, maxFrame), -1
	for _, wanted := range pieces {
		if frame := int(wanted.chunk / frameChunks); frame != decoded {
			if chunks, err = p.decodeFrame(frame, data[p.offsets[frame]-start:p.offsets[frame+1]-start], chunks); err != nil {
				return err
			}
			decoded = frame
		}
		if wanted.file != held.file || wanted.start != held.start+int64(held.count) || held.count+wanted.count > frameChunks {
			if err := f.put(held, gathered, nil, 0); err != nil {
				return err
			}
			held, gathered = piece{file: wanted.file, start: wanted.start}, gathered[:0]
		}
		held.count, gathered = held.count+wanted.count, append(gathered, chunks[wanted.chunk%frameChunks*chunkSize:][:wanted.count*chunkSize]...)
	}
	return f.put(held, gathered, nil, 0)
}
