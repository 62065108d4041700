package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates"
)

// An uploader brings the store up to date with sandboxes' records. It holds sb.operating only
// to save its progress, so a slow store holds up no operation.
type uploader struct {
	recorder  *recorder
	snapshots *snapshots.Cache
	catalog   *templates.Catalog
}

// upload is the one under way for a sandbox, if any.
type upload struct {
	snapshot string
	cancel   context.CancelFunc
}

func (u upload) cancelUnlessIn(record *state.Sandbox) {
	if u.cancel != nil && record.Snapshot(u.snapshot) == nil {
		u.cancel()
	}
}

// isBehind reports that sync has something to do.
func (u *uploader) isBehind(record *state.Sandbox) bool {
	status := record.Store
	return u.next(record) != nil || record.State == state.Deleted && len(record.Mounts) > 0 || status.Begun && (record.State == state.Deleted || status.Published != status.Version || len(status.Dropped) > 0)
}

// next returns the oldest snapshot that is still to be uploaded, or nil.
func (u *uploader) next(record *state.Sandbox) *state.Snapshot {
	for _, s := range record.Snapshots() {
		if !s.Uploaded && !u.snapshots.PrivateStore {
			return s
		}
	}
	return nil
}

func newestUploaded(record *state.Sandbox) string {
	for _, s := range slices.Backward(record.Snapshots()) {
		if s.Uploaded {
			return s.ID
		}
	}
	return ""
}

// basesOf lists what a sandbox's next upload may build on. Some may be empty.
func basesOf(record *state.Sandbox) []string {
	bases := []string{record.Store.Base, newestUploaded(record), record.Store.ParentBase, record.BakeID}
	for _, m := range record.Mounts {
		bases = append(bases, m.Content)
	}
	return bases
}

// isWhole holds for a sandbox that another node could take without loss.
func isWhole(record *state.Sandbox) bool {
	return record.State == api.StatePaused && !slices.ContainsFunc(record.Snapshots(), func(s *state.Snapshot) bool { return !s.Uploaded })
}

// await does the store's work for a sandbox until a snapshot is stored, and returns the
// record of that moment.
func (u *uploader) await(ctx context.Context, sb *sandbox, id string, wasPause bool) (*state.Sandbox, error) {
	for {
		record := sb.get()
		switch s := record.Snapshot(id); {
		case sb.owner.IsTaken():
			return nil, movedTo("", "another node took the sandbox before this one knew the snapshot to be stored; ask again")
		case record.State == state.Deleted:
			return nil, notFound(sb.id)
		case s == nil || wasPause && s != record.Pause:
			return nil, api.Errorf(api.CodeInterrupted, "the sandbox was resumed, or the checkpoint deleted, before it was stored")
		case s.Stored:
			return record, nil
		}
		if err := u.sync(ctx, sb); err != nil && !sb.owner.IsTaken() {
			return nil, fmt.Errorf("the snapshot is safe on this node, which will keep trying, but it is not stored: %w", err)
		}
	}
}

// sync takes the store one step towards a sandbox's record: it uploads the oldest snapshot
// that is missing there, publishes the record, and then deletes what the record no longer
// names. Every step can be repeated.
func (u *uploader) sync(ctx context.Context, sb *sandbox) (err error) {
	if err := sb.storing.Lock(ctx); err != nil {
		return err
	}
	defer sb.storing.Unlock()
	if !sb.owner.IsTaken() && u.isBehind(sb.get()) {
		for _, step := range []func(context.Context, *sandbox) error{u.giveBack, u.uploadNext, u.publish} {
			if err == nil {
				err = step(ctx, sb)
			}
		}
	}
	if sb.owner.IsTaken() {
		return u.releaseTaken(ctx, sb)
	}
	return err
}

// locked runs a step that saves progress, unless nothing is left of the sandbox.
func (u *uploader) locked(ctx context.Context, sb *sandbox, step func() error) error {
	if err := sb.operating.Lock(ctx); err != nil {
		return err
	}
	defer sb.operating.Unlock()
	if sb.get().Gone() {
		return nil
	}
	return step()
}

// begin has the store told of a sandbox, though it may have no snapshot.
func (u *uploader) begin(ctx context.Context, sb *sandbox) error {
	if sb.get().Store.Begun {
		return nil
	}
	return u.locked(ctx, sb, sb.owner.Begin)
}

// finish drops the tombstone of a sandbox that has nothing more to do with the store.
func (u *uploader) finish(ctx context.Context, sb *sandbox) error {
	return u.locked(ctx, sb, func() error {
		next := sb.get().Clone()
		u.recorder.launcher.Disks.Remove(next.Disks)
		next.Store, next.Mounts, next.Disks = state.StoreStatus{}, nil, ""
		return u.recorder.save(sb, next)
	})
}

func (u *uploader) uploadNext(ctx context.Context, sb *sandbox) error {
	if u.next(sb.get()) != nil {
		if err := u.begin(ctx, sb); err != nil {
			return err
		}
	}
	uploading, cancel := context.WithCancel(ctx)
	defer cancel()
	var record *state.Sandbox
	var s *state.Snapshot
	sb.locked(func() {
		if record, s = sb.record, u.next(sb.record); s != nil {
			sb.upload = upload{s.ID, cancel}
		}
	})
	if s == nil || !record.Store.Begun {
		return nil
	}
	if err := sb.owner.Verify(ctx); err != nil {
		return err
	}
	// Its volumes come first, so that they have all that any stored snapshot has.
	contents, err := u.saveVolumesOf(uploading, record, s.ID, s != record.Pause)
	if err == nil {
		err = u.catalog.Store(uploading, record.Tenant, record.BakeID)
	}
	if err == nil {
		_, err = u.snapshots.Upload(uploading, record.Tenant, s.ID, append(contents, basesOf(record)...)...)
	}
	if sb.get().Snapshot(s.ID) == nil {
		return nil // it was dropped meanwhile, and is on the list to delete
	}
	if err != nil {
		return err
	}
	crashpoint.Reach(crashpoint.UploadDone)
	return u.locked(ctx, sb, func() error {
		next := sb.get().Clone()
		if s := next.Snapshot(s.ID); s != nil {
			s.Uploaded, next.Store.ParentBase = true, ""
			next.Store.Version++
			dropBase(&next.Store)
		}
		return u.recorder.save(sb, next)
	})
}

func (u *uploader) publish(ctx context.Context, sb *sandbox) error {
	if record := sb.get(); isWhole(record) && !record.Store.Offered {
		if err := u.locked(ctx, sb, func() error {
			if !isWhole(sb.get()) {
				return nil
			}
			return sb.owner.Offer()
		}); err != nil {
			return err
		}
	}
	// What is written is at least as new as this.
	shown := sb.get()
	if !shown.Store.Begun && shown.State != state.Deleted || shown.State == state.Deleted && shown.Disks != "" {
		return nil
	}
	if err := sb.owner.Publish(ctx); err != nil {
		return err
	}
	if shown.State == state.Deleted {
		crashpoint.Reach(crashpoint.DeleteDisowned)
		// No other node can take the sandbox now, and so go on with its volumes.
		if err := u.recorder.volumes.Release(ctx, shown); err != nil {
			return err
		} else if !shown.Store.Begun {
			return u.finish(ctx, sb)
		}
		return u.release(ctx, sb, shown.Store.Dropped)
	}
	crashpoint.Reach(crashpoint.UploadPublished)
	if err := u.deleteUploads(ctx, shown.Tenant, shown.Store.Dropped); err != nil {
		return err
	}
	return u.locked(ctx, sb, func() error { return u.markPublished(sb, shown) })
}

func (u *uploader) deleteUploads(ctx context.Context, tenant string, ids []string) error {
	for _, id := range ids {
		if err := u.snapshots.DeleteUpload(ctx, tenant, id); err != nil {
			return err
		}
	}
	return nil
}

// markPublished notes that the store has the record shown, or a later one.
func (u *uploader) markPublished(sb *sandbox, shown *state.Sandbox) error {
	next := sb.get().Clone()
	var events []api.Event
	for _, old := range shown.Snapshots() {
		switch s := next.Snapshot(old.ID); {
		case s == nil || s.Stored || !old.Uploaded || u.snapshots.PrivateStore:
		case old != shown.Pause:
			s.Stored, events = true, append(events, api.Event{Type: api.EventCheckpointStored, Checkpoint: old.ID})
		case shown.Store.Offered && next.Store.Version == shown.Store.Version:
			s.Stored, events = true, append(events, api.Event{Type: api.EventStored})
		}
	}
	next.Store.Dropped = slices.DeleteFunc(next.Store.Dropped, func(id string) bool { return slices.Contains(shown.Store.Dropped, id) })
	// A pause that could have been offered and was not is still to be published.
	if shown.Store.Offered || !isWhole(shown) {
		next.Store.MarkPublished(shown.Store.Version)
	}
	return u.recorder.save(sb, next, events...)
}

// releaseTaken clears the store after a sandbox that another node has taken. What this node
// uploaded and the new owner has never heard of would else stay for ever.
func (u *uploader) releaseTaken(ctx context.Context, sb *sandbox) error {
	if err := u.recorder.exclusively(ctx, sb, nil); !errors.Is(err, errNotHere) {
		return err
	}
	record := sb.get()
	if record.Gone() {
		return nil
	}
	there, err := readStored(ctx, u.recorder.owner, record.Tenant, record.ID)
	if unlessGone(err) != nil {
		return err
	}
	return u.release(ctx, sb, slices.DeleteFunc(slices.Clone(record.Store.Dropped), func(id string) bool {
		// A lone node of release 1 leaves the pause out of its record while it starts from it.
		return err == nil && (there.Sandbox.Snapshot(id) != nil || there.Sandbox.Store.Base == id || there.Starting && there.owner.Term == 0)
	}))
}

// release deletes snapshots, and then all else that the store has of this node's copy.
func (u *uploader) release(ctx context.Context, sb *sandbox, snapshots []string) error {
	if err := u.deleteUploads(ctx, sb.get().Tenant, snapshots); err != nil {
		return err
	}
	if err := sb.owner.Release(ctx); err != nil {
		return err
	}
	return u.finish(ctx, sb)
}
