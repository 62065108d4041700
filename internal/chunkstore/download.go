package chunkstore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/store"
)

// maxGap is how many unwanted bytes of a pack are fetched to save a request.
const maxGap = 1 << 20

// Download writes the files of snapshot id into dir, which must exist and be
// empty, and is left empty on failure. The files are verified, sparse and synced.
// One that equals a base's local file becomes a hard link to it, and so has that
// file's mode; the others have mode 0644.
// reserve, if not nil, is told how many bytes are about to be written, and may refuse them.
//
// It returns store.ErrNotFound if the snapshot is unknown or deleted.
func (cs *Store) Download(ctx context.Context, tenant, id, dir string, reserve func(bytes int64) error, bases ...Base) error {
	err := cs.download(ctx, tenant, id, dir, reserve, bases)
	if errors.Is(err, store.ErrNotFound) {
		// Encrypt may have put another attempt in the place of the one that was being read.
		err = cs.download(ctx, tenant, id, dir, reserve, bases)
	}
	return err
}

func (cs *Store) download(ctx context.Context, tenant, id, dir string, reserve func(int64) error, bases []Base) (err error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	if len(entries) > 0 {
		return fmt.Errorf("cannot download into %s: it is not empty", dir)
	}
	s, err := cs.open(ctx, tenant, id)
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			for _, f := range s.files {
				_ = os.Remove(filepath.Join(dir, f.Name))
			}
		}
	}()
	missing := s.files
	for _, b := range bases {
		if missing, err = cs.linkFrom(ctx, b, s, missing, dir); err != nil {
			return err
		}
	}
	if reserve != nil {
		if err := reserve(allocated(missing)); err != nil {
			return err
		}
	}
	if err := cs.fetch(ctx, s, missing, dir); err != nil {
		return cs.unlessDeleted(ctx, s, err)
	}
	return durable.SyncDir(dir)
}

// allocated is the size of files, less their holes.
func allocated(files []file) (bytes int64) {
	for _, f := range files {
		for _, e := range f.extents {
			bytes += int64(e.count) * chunkSize
		}
	}
	return bytes
}

// linkFrom links those of files that a base has locally, and returns the rest.
func (cs *Store) linkFrom(ctx context.Context, b Base, s *snapshot, files []file, dir string) ([]file, error) {
	if b.Dir == "" || len(files) == 0 {
		return files, nil
	}
	digests := map[string][]byte{}
	if b.ID != "" {
		other, err := cs.open(ctx, s.tenant, b.ID)
		if err != nil && !unusable(err) {
			return nil, err
		}
		if err == nil && other.key.ID() == s.key.ID() {
			for _, f := range other.files {
				digests[f.Name] = f.Digest
			}
		}
	}
	var rest []file
	for _, f := range files {
		path := filepath.Join(b.Dir, f.Name)
		if info, err := os.Lstat(path); err == nil && info.Mode().IsRegular() && info.Size() == f.Size {
			digest, ok := digests[f.Name]
			if !ok {
				// A file that cannot be read has no digest, and is fetched.
				digest, _ = scan(ctx, path, f.Size, s.key, func(int64, chunkName, []byte) error { return nil })
			}
			if digest != nil && bytes.Equal(digest, f.Digest) && os.Link(path, filepath.Join(dir, f.Name)) == nil {
				continue
			}
		}
		rest = append(rest, f)
	}
	return rest, nil
}

// A target is an extent, and the file that it belongs in.
type target struct {
	extent
	file *os.File
	size int64
}

// fetch creates files and fills them pack by pack, so that no pack is read twice.
func (cs *Store) fetch(ctx context.Context, s *snapshot, files []file, dir string) error {
	targets := make([][]target, len(s.packs))
	for _, f := range files {
		out, err := os.OpenFile(filepath.Join(dir, f.Name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
		if err != nil {
			return err
		}
		defer out.Close()
		if err := errors.Join(out.Chmod(0o644), out.Truncate(f.Size)); err != nil {
			return err
		}
		for _, e := range f.extents {
			targets[e.pack] = append(targets[e.pack], target{e, out, f.Size})
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallel)
	for i, name := range s.packs {
		if len(targets[i]) == 0 {
			continue
		}
		group.Go(func() error {
			p, err := cs.openPack(ctx, s.tenant, name, s.key)
			if err != nil {
				return err
			}
			return cs.fetchPack(ctx, p, targets[i])
		})
	}
	return group.Wait()
}

func (cs *Store) fetchPack(ctx context.Context, p *pack, targets []target) error {
	byFrame := map[int][]target{}
	for _, t := range targets {
		if !p.holds(t.extent) {
			return damaged(p.object, errors.New("it has fewer chunks than the manifest needs"))
		}
		for t.count > 0 {
			part := t
			part.count = min(t.count, frameChunks-t.chunk%frameChunks)
			frame := int(t.chunk / frameChunks)
			byFrame[frame] = append(byFrame[frame], part)
			t.start, t.chunk, t.count = t.start+int64(part.count), t.chunk+part.count, t.count-part.count
		}
	}
	buffer := make([]byte, 0, maxFrame)
	for frames := slices.Sorted(maps.Keys(byFrame)); len(frames) > 0; {
		n := 1
		for n < len(frames) && p.offsets[frames[n]]-p.offsets[frames[n-1]+1] <= maxGap {
			n++
		}
		start, end := p.offsets[frames[0]], p.offsets[frames[n-1]+1]
		data, err := cs.store.GetRange(ctx, p.object, start, end-start)
		if err != nil {
			return needed(p.object, err)
		}
		if int64(len(data)) != end-start {
			return damaged(p.object, errors.New("it is cut short"))
		}
		for _, frame := range frames[:n] {
			chunks, err := p.decodeFrame(frame, data[p.offsets[frame]-start:p.offsets[frame+1]-start], buffer)
			if err != nil {
				return err
			}
			for _, t := range byFrame[frame] {
				offset := t.start * chunkSize
				content := chunks[t.chunk%frameChunks*chunkSize:][:min(int64(t.count)*chunkSize, t.size-offset)]
				if _, err := t.file.WriteAt(content, offset); err != nil {
					return err
				}
			}
		}
		frames = frames[n:]
	}
	return nil
}
