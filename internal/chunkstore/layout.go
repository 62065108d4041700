package chunkstore

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"sort"
	"sync"

	folder "github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/sparse"
)

// A Layout says where the store has each chunk of a snapshot. It is safe for concurrent use.
type Layout struct {
	*snapshot

	indexing sync.Once
	// byPack has the pieces that lie in each pack, by its name and then by their frame.
	byPack map[string]map[int][]piece
}

// A piece is a run of chunks within one frame, and where they belong.
type piece struct {
	file  int   // its position in the manifest
	start int64 // in the file, in chunks
	chunk uint32
	count uint32
}

// bytes is where the piece belongs in a file of the given size.
func (p piece) bytes(size int64) sparse.Range {
	return sparse.Range{Start: p.start * chunkSize, End: min((p.start+int64(p.count))*chunkSize, size)}
}

// Layout reads a snapshot's. It returns store.ErrNotFound if the snapshot is unknown or deleted.
func (cs *Store) Layout(ctx context.Context, tenant, id string) (*Layout, error) {
	s, err := cs.open(ctx, tenant, id)
	if err != nil {
		return nil, err
	}
	return &Layout{snapshot: s}, nil
}

// A File is one of a stored snapshot's.
type File struct {
	Name string
	Size int64
	// Data is where it has more than zeros.
	Data []sparse.Range
}

// Files lists the snapshot's.
func (l *Layout) Files() (files []File) {
	for _, f := range l.files {
		if !folder.IsSidecar(f.Name) { // release 1 uploads whatever is in a folder
			files = append(files, File{f.Name, f.Size, f.data(sparse.Range{End: f.Size})})
		}
	}
	return files
}

func (l *Layout) find(name string) int {
	return slices.IndexFunc(l.files, func(f file) bool { return f.Name == name })
}

// within returns the extents, cut to size, of the chunks that r touches.
func (f *file) within(r sparse.Range) (extents []extent) {
	first, end := r.Start/chunkSize, roundUp(r.End)/chunkSize
	at := sort.Search(len(f.extents), func(i int) bool { return f.extents[i].start+int64(f.extents[i].count) > first })
	for ; at < len(f.extents) && f.extents[at].start < end; at++ {
		e := f.extents[at]
		skipped := uint32(max(first-e.start, 0))
		e.start, e.chunk, e.count = e.start+int64(skipped), e.chunk+skipped, e.count-skipped
		e.count = uint32(min(int64(e.count), end-e.start))
		extents = append(extents, e)
	}
	return extents
}

func (f *file) data(r sparse.Range) (data []sparse.Range) {
	for _, e := range f.within(r) {
		data = sparse.Extend(data, piece{start: e.start, count: e.count}.bytes(f.Size))
	}
	return data
}

// pieces cuts an extent of a file at the ends of frames.
func (e extent) pieces(file int, visit func(frame int, p piece)) {
	for chunk, end := e.chunk, e.chunk+e.count; chunk < end; {
		count := min(end-chunk, frameChunks-chunk%frameChunks)
		visit(int(chunk/frameChunks), piece{file, e.start + int64(chunk-e.chunk), chunk, count})
		chunk += count
	}
}

// inFrame returns all that the snapshot has of a frame.
func (l *Layout) inFrame(pack string, frame int) []piece {
	l.indexing.Do(func() {
		l.byPack = map[string]map[int][]piece{}
		for _, name := range l.packs {
			l.byPack[name] = map[int][]piece{}
		}
		for i, f := range l.files {
			for _, e := range f.extents {
				frames := l.byPack[l.packs[e.pack]]
				e.pieces(i, func(frame int, p piece) { frames[frame] = append(frames[frame], p) })
			}
		}
	})
	return l.byPack[pack][frame]
}

// SharedPacks counts the packs that two snapshots both use.
func (l *Layout) SharedPacks(other *Layout) (count int) {
	if l.tenant != other.tenant {
		return 0
	}
	ours := make(map[string]bool, len(l.packs))
	for _, name := range l.packs {
		ours[name] = true
	}
	for _, name := range other.packs {
		if ours[name] {
			count++
		}
	}
	return count
}

// A Copy is a snapshot's local folder.
type Copy struct {
	Dir string
	// Layout is nil if the store does not have the snapshot.
	Layout *Layout
}

// SameFile returns the name of a copy's file that has the content of one of l's, or "". It reads that
// file only if the manifests cannot say.
func (l *Layout) SameFile(ctx context.Context, name string, c Copy) string {
	f := l.files[l.find(name)]
	isThere := func(name string) bool {
		info, err := os.Lstat(filepath.Join(c.Dir, name))
		return err == nil && info.Mode().IsRegular() && info.Size() == f.Size
	}
	if other := c.Layout; other != nil && other.tenant == l.tenant && other.key.ID() == l.key.ID() {
		for _, theirs := range other.files {
			if slices.Equal(theirs.Digest, f.Digest) && filepath.Ext(theirs.Name) == filepath.Ext(name) && isThere(theirs.Name) {
				return theirs.Name
			}
		}
		return ""
	}
	if isThere(name) {
		digest, err := scan(ctx, filepath.Join(c.Dir, name), f.Size, l.key, func(int64, chunkName, []byte) error { return nil })
		if err == nil && slices.Equal(digest, f.Digest) {
			return name
		}
	}
	return ""
}
