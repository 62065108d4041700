package chunkstore

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"path/filepath"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
)

// A file is an entry of a manifest. What no extent covers is zeros.
type file struct {
	Name string `json:"name"`
	Size int64  `json:"size"`
	// Digest is equal for files with equal content under one key.
	Digest []byte `json:"digest"`
	// Packed is the stored form of extents.
	Packed []byte `json:"extents"`

	extents []extent
}

// An extent is a run of chunks that are neighbours in both a file and a pack.
type extent struct {
	start int64 // in the file, in chunks
	place
	count uint32
}

// A place is where a chunk is kept: a pack, by its position in a list, and the
// chunk's position in that pack.
type place struct{ pack, chunk uint32 }

// past is the position of the first chunk after e.
func (e extent) past() int64 { return e.start + int64(e.count) }

// add appends an extent, as part of the last if it follows that.
func (f *file) add(e extent) {
	if n := len(f.extents); n > 0 {
		last := &f.extents[n-1]
		if last.past() == e.start && e.place == (place{last.pack, last.chunk + last.count}) {
			last.count += e.count
			return
		}
	}
	f.extents = append(f.extents, e)
}

func (f *file) pack() {
	f.Packed = nil
	var end int64
	for _, e := range f.extents {
		f.Packed = appendNumbers(f.Packed, uint64(e.start-end), uint64(e.count), uint64(e.pack), uint64(e.chunk))
		end = e.start + int64(e.count)
	}
}

// unpack checks everything, since in the clear a manifest may be anyone's work.
func (f *file) unpack(packs int) error {
	if !filepath.IsLocal(f.Name) || f.Name != filepath.Base(f.Name) || f.Name == "." || f.Size < 0 || f.Size > math.MaxInt64-chunkSize {
		return fmt.Errorf("it has a file %.100q of %d bytes", f.Name, f.Size)
	}
	chunks := uint64(f.Size+chunkSize-1) / chunkSize
	var end uint64
	for r := (numbers{rest: f.Packed}); len(r.rest) > 0; {
		start := end + r.below(chunks)
		count, pack, chunk := r.below(packChunks+1), r.below(uint64(packs)), r.below(packChunks)
		if end = start + count; r.failed || end > chunks {
			return fmt.Errorf("an extent of %s is out of bounds", f.Name)
		}
		f.extents = append(f.extents, extent{int64(start), place{uint32(pack), uint32(chunk)}, uint32(count)})
	}
	f.Packed = nil
	return nil
}

func encodeManifest(object string, key *keyring.Key, files []file) ([]byte, error) {
	for i := range files {
		files[i].pack()
	}
	content, err := json.Marshal(files)
	if err != nil {
		return nil, err
	}
	if len(content) > store.MaxSize {
		return nil, fmt.Errorf("the snapshot is too large: its manifest would exceed %d MiB", store.MaxSize>>20)
	}
	return wrap(object, stamp{format, key.ID()}, key, compressor.EncodeAll(content, nil)), nil
}

// readManifest fills in s.files.
func (cs *Store) readManifest(ctx context.Context, s *snapshot) error {
	object := objectKey(s.tenant, dataFolder, manifestName(attemptOf(s.object)))
	data, _, err := cs.store.Get(ctx, object)
	if err != nil {
		return needed(object, err)
	}
	e, err := unwrap(object, data, &stamp{})
	if err != nil {
		return err
	}
	body, err := e.open(s.key)
	if err != nil {
		return err
	}
	content, err := decompressor.DecodeAll(body, nil)
	if err == nil {
		err = json.Unmarshal(content, &s.files)
	}
	for i := 0; err == nil && i < len(s.files); i++ {
		err = s.files[i].unpack(len(s.packs))
	}
	if err != nil {
		return damaged(object, err)
	}
	return nil
}

// needed explains a failure to read an object that a record names.
func needed(object string, err error) error {
	if errors.Is(err, store.ErrNotFound) {
		return damaged(object, errors.New("it is missing"))
	}
	return err
}

// open finds a snapshot and reads its manifest.
func (cs *Store) open(ctx context.Context, tenant, id string) (*snapshot, error) {
	s, err := cs.find(ctx, tenant, id)
	if err != nil {
		return nil, err
	}
	return s, cs.unlessDeleted(ctx, s, cs.readManifest(ctx, s))
}

// unlessDeleted returns err, unless the damage is that s was collected meanwhile.
func (cs *Store) unlessDeleted(ctx context.Context, s *snapshot, err error) error {
	if !errors.Is(err, ErrDamaged) {
		return err
	}
	r, readErr := cs.readRecord(ctx, s.object)
	if readErr != nil {
		return readErr
	}
	if r.State == deleted {
		return fmt.Errorf("%s was deleted while it was being read: %w", s.object, store.ErrNotFound)
	}
	return err
}
