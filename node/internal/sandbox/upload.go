package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/node/internal/state"
)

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

// storeIsBehind reports whether syncStore has anything to do.
func (m *Manager) storeIsBehind(record *state.Sandbox) bool {
	status := record.Store
	return m.nextUpload(record) != nil || status.Begun && (record.State == state.Deleted || status.Published != status.Version || len(status.Dropped) > 0)
}

// Unstored counts the sandboxes of which something is still to go to the store.
func (m *Manager) Unstored() int {
	return len(slices.DeleteFunc(m.all(), func(sb *sandbox) bool { return !m.storeIsBehind(sb.get()) }))
}

// firstMissing returns the oldest snapshot that the store lacks, or nil.
func firstMissing(record *state.Sandbox) *state.Snapshot {
	for _, snapshot := range record.Snapshots() {
		if !snapshot.Uploaded {
			return snapshot
		}
	}
	return nil
}

func newestUploaded(record *state.Sandbox) string {
	for _, snapshot := range slices.Backward(record.Snapshots()) {
		if snapshot.Uploaded {
			return snapshot.ID
		}
	}
	return ""
}

// awaitStored does the store's work for a sandbox until a snapshot is stored, and
// returns the record of that moment.
func (m *Manager) awaitStored(ctx context.Context, sb *sandbox, id string, wasPause bool) (*state.Sandbox, error) {
	for {
		record := sb.get()
		switch snapshot := record.Snapshot(id); {
		case sb.moved.Load():
			return nil, movedTo("", "another node took the sandbox before this one knew the snapshot to be stored; ask again")
		case record.State == state.Deleted:
			return nil, notFound(sb.id)
		case snapshot == nil || wasPause && snapshot != record.Pause:
			return nil, api.Errorf(api.CodeInterrupted, "the sandbox was resumed, or the checkpoint deleted, before it was stored")
		case snapshot.Stored:
			return record, nil
		}
		if err := m.syncStore(ctx, sb); err != nil {
			return nil, fmt.Errorf("the snapshot is safe on this node, which will keep trying, but it is not stored: %w", err)
		}
	}
}

// syncStore takes the store one step towards a sandbox's record: it uploads the
// oldest snapshot that is missing there, publishes the record, and then deletes
// what the record no longer names. Every step can be repeated.
func (m *Manager) syncStore(ctx context.Context, sb *sandbox) error {
	if err := sb.storing.acquire(ctx); err != nil {
		return err
	}
	defer sb.storing.release()
	if !m.storeIsBehind(sb.get()) {
		return nil
	}
	err := m.uploadNext(ctx, sb)
	if err == nil {
		err = m.publish(ctx, sb)
	}
	if !errors.Is(err, errMoved) {
		return err
	}
	m.disown(sb)
	if err := sb.operating.acquire(ctx); err != nil {
		return err
	}
	defer sb.operating.release()
	if err := m.forgetIfMoved(sb, err); !errors.Is(err, errNotHere) {
		return err
	}
	return nil
}

// progress is note for a caller that does not hold sb.operating.
func (m *Manager) progress(ctx context.Context, sb *sandbox, edit func(*state.Sandbox)) error {
	if err := sb.operating.acquire(ctx); err != nil {
		return err
	}
	defer sb.operating.release()
	if sb.get().Gone() {
		return nil
	}
	return m.note(sb, edit)
}

// begin has the store told of a sandbox, though it may have no snapshot.
func begin(record *state.Sandbox) {
	if record.State != state.Deleted {
		record.Store.Begun = true
		record.Store.Version++
	}
}

func (m *Manager) uploadNext(ctx context.Context, sb *sandbox) error {
	if record := sb.get(); m.nextUpload(record) != nil && !record.Store.Begun {
		if err := m.progress(ctx, sb, func(record *state.Sandbox) { record.Store.Begun = true }); err != nil {
			return err
		}
	}
	uploading, cancel := context.WithCancel(ctx)
	defer cancel()
	sb.mu.Lock()
	record := sb.record
	snapshot := m.nextUpload(record)
	if snapshot == nil || !record.Store.Begun {
		sb.mu.Unlock()
		return nil
	}
	sb.upload = upload{snapshot.ID, cancel}
	sb.mu.Unlock()

	if m.inFleet() {
		// Nobody would ever delete what a stale copy uploads.
		if _, err := m.owner(ctx, record); err != nil {
			return err
		}
	}
	err := m.Catalog.Store(uploading, record.Tenant, record.BakeID)
	if err == nil {
		status := record.Store
		err = m.Snapshots.Upload(uploading, record.Tenant, snapshot.ID, status.Base, newestUploaded(record), status.ParentBase, record.BakeID)
	}
	if sb.get().Snapshot(snapshot.ID) == nil {
		return nil // it was dropped meanwhile, and is on the list to delete
	}
	if err != nil {
		return err
	}
	crashpoint.Reach(crashpoint.UploadDone)
	return m.progress(ctx, sb, func(record *state.Sandbox) {
		if snapshot := record.Snapshot(snapshot.ID); snapshot != nil {
			snapshot.Uploaded, record.Store.ParentBase = true, ""
			record.Store.Version++
			retireBase(&record.Store)
		}
	})
}

// offerable holds for a sandbox that another node could take without loss.
func offerable(record *state.Sandbox) bool {
	return record.State == api.StatePaused && firstMissing(record) == nil
}

func (m *Manager) publish(ctx context.Context, sb *sandbox) error {
	if record := sb.get(); !record.Store.Begun {
		return nil
	} else if offerable(record) && !record.Store.Offered {
		if err := m.progress(ctx, sb, func(record *state.Sandbox) { record.Store.Offered = offerable(record) }); err != nil {
			return err
		}
	}
	// The record is read under the lock that claim holds while it withdraws an
	// offer, so a withdrawn one is never written again.
	if err := sb.owning.acquire(ctx); err != nil {
		return err
	}
	record, as := sb.get(), ownedRunning
	if record.State == state.Deleted {
		as = ownedDeleted
	} else if record.Store.Offered {
		as = ownedPaused
	}
	var err error
	if record.Store.Begun {
		err = m.writeOwner(ctx, record, as)
	}
	sb.owning.release()
	if err != nil || !record.Store.Begun {
		return err
	}
	if as == ownedDeleted {
		crashpoint.Reach(crashpoint.DeleteDisowned)
	} else {
		crashpoint.Reach(crashpoint.UploadPublished)
	}
	if err := m.deleteDropped(ctx, record); err != nil {
		return err
	}
	return m.markPublished(ctx, sb, record, as)
}

func (m *Manager) deleteDropped(ctx context.Context, record *state.Sandbox) error {
	for _, id := range record.Store.Dropped {
		if err := m.Chunks.Delete(ctx, record.Tenant, id); err != nil {
			return err
		}
	}
	if record.State == state.Deleted && m.inFleet() {
		h := holding(record, &chunkstore.Ownership{Node: m.DB.NodeID, Epoch: record.Store.Moves + 1})
		if err := m.Chunks.RemoveHolding(ctx, h, true); err != nil {
			return err
		}
	}
	// If other nodes have had the sandbox, a record stays to tell them that their
	// copies are stale.
	if record.State == state.Deleted && record.Store.Moves == 0 {
		return m.Chunks.DeleteOwner(ctx, record.Tenant, record.ID)
	}
	return nil
}

// markPublished notes that the store now has the record shown.
func (m *Manager) markPublished(ctx context.Context, sb *sandbox, shown *state.Sandbox, as string) error {
	if err := sb.operating.acquire(ctx); err != nil {
		return err
	}
	defer sb.operating.release()
	if sb.get().Gone() {
		return nil
	}
	next := sb.get().Clone()
	var events []api.Event
	for _, old := range shown.Snapshots() {
		snapshot := next.Snapshot(old.ID)
		switch {
		case snapshot == nil || snapshot.Stored || !old.Uploaded || m.PrivateStore:
		case old != shown.Pause:
			snapshot.Stored, events = true, append(events, api.Event{Type: api.EventCheckpointStored, Checkpoint: old.ID})
		case as == ownedPaused && next.Store.Version == shown.Store.Version:
			snapshot.Stored, events = true, append(events, api.Event{Type: api.EventStored})
		}
	}
	status := &next.Store
	status.Dropped = slices.DeleteFunc(status.Dropped, func(id string) bool { return slices.Contains(shown.Store.Dropped, id) })
	status.Begun = as != ownedDeleted
	// A pause that could have been offered and was not is still to be published.
	if as == ownedPaused || !offerable(shown) {
		status.Published = shown.Store.Version
	}
	return m.note(sb, func(record *state.Sandbox) { *record = *next }, events...)
}
