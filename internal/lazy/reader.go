package lazy

import (
	"context"
	"errors"
	"io"
	"os"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/sparse"
)

// askEvery is how often a fault is repeated.
const askEvery = 500 * time.Millisecond

// A Reader reads a file that may be partial. It is safe for concurrent use.
type Reader struct {
	data, present *os.File
	size          int64
	inode         uint64
	ask           func(Fault)
	whole         atomic.Bool
}

// NewReader takes over a file and its map, which is nil if it has none. ask must not wait.
func NewReader(data, present *os.File, ask func(Fault)) (*Reader, error) {
	info, err := data.Stat()
	if err != nil {
		return nil, err
	}
	r := &Reader{data: data, present: present, size: info.Size(), inode: Inode(info), ask: ask}
	r.whole.Store(present == nil)
	return r, nil
}

// OpenFiles opens what NewReader takes.
func OpenFiles(file string) (data, present *os.File, err error) {
	if data, err = os.Open(file); err != nil {
		return nil, nil, err
	}
	if present, err = os.Open(MapPath(file)); err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, nil, errors.Join(err, data.Close())
	}
	return data, present, nil
}

// Size is the file's.
func (r *Reader) Size() int64 { return r.size }

// Inode is the file's.
func (r *Reader) Inode() uint64 { return r.inode }

// Close closes the files.
func (r *Reader) Close() {
	_, _ = r.data.Close(), r.present.Close()
}

// missing returns the least range that covers what is absent of want.
func (r *Reader) missing(want sparse.Range) (sparse.Range, error) {
	if r.whole.Load() {
		return sparse.Range{}, nil
	}
	at := want.InSet()
	bits, origin := make(sparse.Set, at.Len()), at.Start*8*sparse.Block
	if _, err := r.present.ReadAt(bits, at.Start); errors.Is(err, io.EOF) && r.isWhole() {
		return sparse.Range{}, nil
	} else if err != nil {
		return sparse.Range{}, err
	}
	absent := bits.Missing(sparse.Range{Start: want.Start - origin, End: want.End - origin})
	if len(absent) == 0 {
		return sparse.Range{}, nil
	}
	return sparse.Range{Start: origin + absent[0].Start, End: origin + absent[len(absent)-1].End}, nil
}

func (r *Reader) isWhole() bool {
	if !r.whole.Load() {
		info, err := r.present.Stat()
		r.whole.Store(err == nil && info.Size() == 0)
	}
	return r.whole.Load()
}

// await returns once a range can be read, however long that takes. It looks often at first, since
// a block mostly comes within a round trip to the store.
func (r *Reader) await(ctx context.Context, want sparse.Range) error {
	var asked time.Time
	for began := time.Now(); ; {
		absent, err := r.missing(want)
		if err != nil || absent.Len() == 0 {
			return err
		}
		if time.Since(asked) >= askEvery {
			r.ask(Fault{r.inode, absent})
			asked = time.Now()
		}
		if err := retry.Sleep(ctx, min(max(time.Since(began)/10, 500*time.Microsecond), 100*time.Millisecond)); err != nil {
			return err
		}
	}
}

// Read fills p, which must lie within the file, from an offset on. It waits for what is absent.
func (r *Reader) Read(ctx context.Context, p []byte, offset int64) error {
	if err := r.await(ctx, sparse.Range{Start: offset, End: offset + int64(len(p))}); err != nil {
		return err
	}
	_, err := r.data.ReadAt(p, offset)
	return err
}
