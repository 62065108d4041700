package chunkstore

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
)

// heartbeat is how often an upload rewrites its record to show that it is alive.
const heartbeat = time.Minute

var errTooLarge = fmt.Errorf("the snapshot is too large: with its bases it needs more than %d packs", maxPacks)

// Stats count bytes. All are zero if the snapshot was already stored.
type Stats struct {
	// Uploaded is what was sent: compressed data, manifest and record.
	Uploaded int64
	// Reused is the content, before compression, that the bases already had.
	Reused int64
	// Read is what had to be read from the files, and hashed.
	Read int64
}

// Upload stores the files of dir, a flat folder that must not change meanwhile,
// as snapshot id. It leaves out those whose names start with a dot. It sends only
// chunks that no base has, and does not even read what a file shares with a base's by
// a hard link or a reflink. Bases that are missing, deleted, damaged or under another
// key are ignored.
//
// If id is already stored, Upload does nothing. After a failure it may be called
// again, and starts afresh. If Delete or Collect ends it, it returns
// store.ErrConflict.
func (cs *Store) Upload(ctx context.Context, tenant, id, dir string, bases ...Base) (Stats, error) {
	return cs.UploadWatched(ctx, tenant, id, dir, nil, bases...)
}

// A Watcher is shown each chunk that an upload reads, one at a time, and must not keep it.
type Watcher func(file string, offset int64, chunk []byte)

// UploadWatched is Upload for a caller that would else read the same chunks again.
func (cs *Store) UploadWatched(ctx context.Context, tenant, id, dir string, watch Watcher, bases ...Base) (Stats, error) {
	earlier, err := cs.listRecords(ctx, tenant, id)
	if err != nil {
		return Stats{}, err
	}
	key, err := cs.keys.Current(ctx, tenant)
	if err != nil {
		return Stats{}, err
	}
	done, obsolete, err := cs.checkEarlierAttempts(ctx, tenant, key, earlier)
	if done || err != nil {
		return Stats{}, err
	}
	u := cs.newUpload(tenant, id, key)
	u.watch = watch
	err = u.run(ctx, dir, bases)
	if errors.Is(err, store.ErrConflict) {
		// Another upload of the same snapshot may have won and ended this one.
		if has, hasErr := cs.Has(ctx, tenant, id); has || hasErr != nil {
			return Stats{}, hasErr
		}
		return Stats{}, fmt.Errorf("the upload of %s was deleted, or taken for abandoned: %w", id, err)
	}
	if err != nil {
		u.abandon(ctx, err)
		return Stats{}, err
	}
	for object, version := range obsolete {
		// The snapshot is stored, whatever becomes of this.
		_, _ = cs.store.PutIf(ctx, object, tombstone(object), version)
	}
	return Stats{u.uploaded.Load(), u.reused, u.read}, nil
}

// checkEarlierAttempts looks at earlier attempts. Either one of them succeeded, or it returns
// those that a success will make obsolete.
func (cs *Store) checkEarlierAttempts(ctx context.Context, tenant string, key *keyring.Key, objects []string) (done bool, obsolete map[string]store.Version, err error) {
	obsolete = map[string]store.Version{}
	for _, object := range objects {
		r, err := cs.readRecord(ctx, object)
		if errors.Is(err, ErrDamaged) {
			if _, obsolete[object], err = cs.store.Get(ctx, object); err != nil && !errors.Is(err, store.ErrNotFound) {
				return false, nil, err
			}
			continue
		}
		if err != nil {
			return false, nil, err
		}
		if r.State == deleted {
			continue
		}
		obsolete[object] = r.version
		if r.State == uploading || (r.Key == keyring.ClearID && key.ID() != keyring.ClearID) {
			continue
		}
		s, err := cs.authenticate(ctx, tenant, r)
		if err == nil {
			err = cs.readManifest(ctx, s)
		}
		if !errors.Is(err, ErrDamaged) {
			return err == nil, nil, err
		}
	}
	return false, obsolete, nil
}

// An upload is one attempt at storing a snapshot.
type upload struct {
	*Store
	tenant  string
	key     *keyring.Key
	attempt string
	// stillWanted may stop the upload at its last step.
	stillWanted func() error
	watch       Watcher // or nil

	// The record.
	object  string
	version store.Version
	beat    int
	written time.Time
	pins    []string

	// packs names the packs that places refer to: first those inherited from the
	// bases, then the upload's own. The last is being filled if filling is set.
	packs      []string
	inherited  int
	dropped    map[int]bool // inherited packs whose chunks are to be sent again
	chunkIndex *chunkIndex
	filling    bool
	chunks     []byte   // of the frame being filled
	frames     [][]byte // of the pack being filled, compressed
	size       int      // of frames
	sending    *errgroup.Group

	uploaded atomic.Int64
	reused   int64
	read     int64
}

func (cs *Store) newUpload(tenant, id string, key *keyring.Key) *upload {
	u := &upload{Store: cs, tenant: tenant, key: key, attempt: randomName(), chunkIndex: newChunkIndex(), stillWanted: func() error { return nil }}
	u.object = objectKey(tenant, recordsFolder, id+"."+u.attempt)
	return u
}

func (u *upload) run(ctx context.Context, dir string, wanted []Base) error {
	sources, err := listSources(dir)
	if err != nil {
		return err
	}
	bases, err := u.pinBases(ctx, wanted)
	if err != nil {
		return err
	}
	if err := u.indexBases(ctx, bases); err != nil {
		return err
	}
	var files []file
	var sendCtx context.Context
	u.sending, sendCtx = errgroup.WithContext(ctx)
	u.sending.SetLimit(1 + parallel)
	u.sending.Go(func() (err error) {
		files, err = u.addFiles(sendCtx, dir, sources, bases)
		return err
	})
	if err := u.sending.Wait(); err != nil {
		return err
	}
	// An upload with no new chunks has not passed this point yet.
	crashpoint.Reach(crashpoint.UploadChunks)

	packs := u.renumber(files)
	object := objectKey(u.tenant, dataFolder, manifestName(u.attempt))
	manifest, err := encodeManifest(object, u.key, files)
	if err != nil {
		return err
	}
	crashpoint.Reach(crashpoint.UploadManifest)
	if err := u.put(ctx, object, manifest); err != nil {
		return err
	}
	if err := u.stillWanted(); err != nil {
		return err
	}
	return u.write(ctx, stored, packs)
}

// write moves the record on. It fails if anyone else has touched the record.
func (u *upload) write(ctx context.Context, state string, packs []string) error {
	u.beat++
	data := wrap(u.object, record{stamp: stamp{format, u.key.ID()}, State: state, Beat: u.beat, Packs: packs}, u.key, nil)
	version, err := u.swap(ctx, u.object, data, u.version)
	if err != nil {
		return err
	}
	u.version, u.written = version, time.Now()
	u.uploaded.Add(int64(len(data)))
	return nil
}

// abandon lets the next Collect have a failed upload's data, instead of one an
// hour later. The condition spares a commit whose reply was lost.
func (u *upload) abandon(ctx context.Context, cause error) {
	if u.version == store.Absent {
		return
	}
	limit := 5 * time.Second
	if errors.Is(cause, store.ErrUnavailable) {
		limit = time.Second
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), limit)
	defer cancel()
	_, _ = u.store.PutIf(ctx, u.object, tombstone(u.object), u.version)
}

func (u *upload) put(ctx context.Context, object string, data []byte) error {
	u.uploaded.Add(int64(len(data)))
	return u.store.Put(ctx, object, data)
}

func (u *upload) addChunk(ctx context.Context, name chunkName, chunk []byte) place {
	if !u.filling {
		u.filling = true
		u.packs = append(u.packs, "")
		u.chunkIndex.names = append(u.chunkIndex.names, nil)
	}
	pack := len(u.packs) - 1
	p := place{uint32(pack), uint32(len(u.chunkIndex.names[pack]))}
	u.chunkIndex.names[pack] = append(u.chunkIndex.names[pack], name)
	u.chunkIndex.add(p)
	if u.chunks = append(u.chunks, chunk...); len(u.chunks) == frameChunks*chunkSize {
		u.closeFrame()
	}
	if u.size+len(u.chunks) >= u.packBytes || p.chunk+1 == packChunks {
		u.closePack(ctx)
	}
	return p
}

func (u *upload) closeFrame() {
	if len(u.chunks) > 0 {
		frame := compressor.EncodeAll(u.chunks, nil)
		u.frames, u.size, u.chunks = append(u.frames, frame), u.size+len(frame), u.chunks[:0]
	}
}

// closePack starts sending the pack being filled, and waits if too many are on
// their way. A failure to send ends ctx.
func (u *upload) closePack(ctx context.Context) {
	if !u.filling {
		return
	}
	u.closeFrame()
	pack := len(u.packs) - 1
	names, frames := u.chunkIndex.names[pack], u.frames
	u.packs[pack] = packName(u.attempt, pack-u.inherited, len(names))
	object := objectKey(u.tenant, dataFolder, u.packs[pack])
	u.filling, u.frames, u.size = false, nil, 0
	u.sending.Go(func() error {
		if err := u.put(ctx, object, encodePack(object, u.key, names, frames)); err != nil {
			return err
		}
		crashpoint.Reach(crashpoint.UploadChunks)
		return nil
	})
}

// renumber returns the packs that files use, and makes their extents refer to that list.
func (u *upload) renumber(files []file) []string {
	var packs []string
	numbers := map[uint32]uint32{}
	for _, f := range files {
		for i, e := range f.extents {
			if _, ok := numbers[e.pack]; !ok {
				numbers[e.pack] = uint32(len(packs))
				packs = append(packs, u.packs[e.pack])
			}
			f.extents[i].pack = numbers[e.pack]
		}
	}
	return packs
}
