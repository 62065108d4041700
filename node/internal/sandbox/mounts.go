package sandbox

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/sandbox/launch"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/volume"
)

// These are the steps by which a sandbox gets its volumes, saves them, and gives them back.

// claimVolumes gives a new sandbox the volumes that its record names, and adds those that must be
// loaded to from. u releases them. opened holds what the start needs, and must be run after the commit.
func (l lifecycle) claimVolumes(ctx context.Context, u, opened *undo.Stack, record *state.Sandbox, from *launch.Source) error {
	if len(record.Mounts) == 0 {
		return nil
	}
	defer phase.End(ctx, "volumes")
	opened.Push(l.volumes.Expect(record.ID))
	u.Push(func() { l.volumes.Abandon(record) })
	for i := range record.Mounts {
		m, inherited := &record.Mounts[i], record.Mounts[i].Content != ""
		if inherited && m.Writes() {
			if err := l.volumes.ClaimFork(ctx, record, m); err != nil {
				return err
			}
			continue
		}
		v, err := l.volumes.Claim(ctx, record, *m)
		switch {
		case err != nil:
			return err
		case m.Shared:
			// The guest's mount would wait for a server that cannot start, and not say why.
			server, err := l.launcher.Shares.Dial(ctx, record.Tenant, *m)
			if err != nil {
				return err
			}
			opened.Push(func() { _ = server.Close() })
		case !inherited:
			content, release, err := l.volumes.OpenContent(ctx, v)
			if err != nil {
				return err
			}
			opened.Push(release)
			m.Content = v.Content.ID
			from.Volumes = append(slices.Clip(from.Volumes), launch.Volume{Bay: m.Bay(), Content: content})
		}
	}
	crashpoint.Reach(crashpoint.VolumesClaimed)
	return nil
}

// volumePatience is how long a guest has to write out its volumes before it is deleted.
const volumePatience = time.Minute

// keepVolumes gives the tombstone of a sandbox the disks with the last state of its volumes, unless
// those have it. The VM is then gone. Nothing is copied, so it needs neither room nor the store.
func (l lifecycle) keepVolumes(sb *sandbox, last *state.Sandbox) error {
	record, vm := sb.current()
	if last.Mounts = record.Mounts; !record.WritesVolumes() {
		return nil
	}
	if pause := record.Pause; pause != nil {
		if pause.Uploaded {
			return nil
		}
		s, err := snapshot.Open(l.launcher.Snapshots.Path(pause.ID))
		if err == nil {
			last.Disks, err = l.launcher.Disks.AddLinks(s.Dir)
			last.Synced = !s.Unsynced
		}
		return err
	}
	if last.Disks = record.Disks; vm != nil {
		ctx, cancel := context.WithTimeout(l.tasks.life, volumePatience)
		defer cancel()
		last.Synced = l.wakeToStop(ctx, sb, false) == nil && vm.Quiesce(ctx) == nil
		if err := l.tasks.life.Err(); err != nil {
			return err // the next node lets the guest go on
		}
		l.launcher.Teardown.Do(vm, "")
	}
	return nil
}

// giveBack saves the volumes that a tombstone still has, and lets go of their disks.
func (u *uploader) giveBack(ctx context.Context, sb *sandbox) error {
	record, disks := sb.get(), u.recorder.launcher.Disks
	if record.State != state.Deleted || record.Disks == "" {
		return nil
	}
	if err := errors.Join(sb.owner.Verify(ctx), disks.Settle(ctx, record.Disks)); err != nil {
		return err
	}
	manifest := snapshot.Manifest{Taken: u.recorder.now().UTC(), Unsynced: !record.Synced}
	if _, err := u.recorder.volumes.Save(ctx, record, volume.Save{Dir: disks.Dir(record.Disks), Manifest: manifest, Bases: record.Store.Dropped, Last: true}); err != nil {
		return err
	}
	crashpoint.Reach(crashpoint.VolumesSaved)
	return u.locked(ctx, sb, func() error {
		next := sb.get().Clone()
		next.Disks = ""
		return u.recorder.commit(sb, change{record: next})
	})
}

// saveVolumesOf saves the volumes that one of a sandbox's snapshots has, and returns their contents.
func (u *uploader) saveVolumesOf(ctx context.Context, record *state.Sandbox, id string, ifNewer bool) ([]string, error) {
	if !record.WritesVolumes() {
		return nil, nil
	}
	var opened undo.Stack
	defer opened.Run()
	s, err := u.recorder.launcher.Open(ctx, &opened, launch.Want{Record: record, Snapshot: &state.Snapshot{ID: id}, Boot: true})
	if err != nil {
		return nil, err
	}
	return u.recorder.volumes.Save(ctx, record, volume.Save{Dir: s.Dir, Manifest: s.Manifest, Bases: basesOf(record), IfNewer: ifNewer})
}

// saveVolumes has a sandbox's volumes saved as they are now, whatever its state.
func (u *uploader) saveVolumes(ctx context.Context, sb *sandbox) error {
	if sb.get().State == state.Deleted {
		return u.sync(ctx, sb)
	}
	if err := sb.storing.Lock(ctx); err != nil {
		return err
	}
	defer sb.storing.Unlock()
	var opened undo.Stack
	defer opened.Run()
	var id string
	err := u.recorder.exclusively(ctx, sb, func(ctx context.Context, sb *sandbox) (err error) {
		id, err = lifecycle{recorder: u.recorder}.captureVolumes(ctx, &opened, sb)
		return err
	})
	if err == nil && id != "" {
		err = sb.owner.Verify(ctx)
	}
	if err != nil || id == "" {
		return err
	}
	_, err = u.saveVolumesOf(ctx, sb.get(), id, false)
	sb.locked(func() { sb.chores.volumes.unsaved = err != nil })
	return err
}

// captureVolumes returns a snapshot that has a sandbox's volumes, and holds it until u is run. It
// returns none if they are saved already.
func (l lifecycle) captureVolumes(ctx context.Context, u *undo.Stack, sb *sandbox) (id string, err error) {
	record, cache := sb.get(), l.launcher.Snapshots
	switch {
	case record.Pause != nil && !record.Pause.Uploaded:
		u.Push(cache.Hold(record.Pause.ID))
		return record.Pause.ID, nil
	case record.State == api.StateRunning:
		began := time.Now()
		_, s, err := l.capture(ctx, u, sb, record.Clone(), capture{volumesOnly: true, scratch: true, patience: guestPatience, captured: crashpoint.CheckpointCaptured})
		u.Push(func() { l.room.disk.Refund(sb.id, s.ID) })
		// The thaw has written to each disk too.
		written := l.lastWritten(record)
		sb.locked(func() {
			sb.chores.volumes = volumeSaves{written: written, next: time.Now().Add(max(saveInterval(record), 20*time.Since(began))), unsaved: true}
		})
		return s.ID, err
	case record.Disks == "":
		return "", nil
	}
	if err := l.launcher.Disks.Settle(ctx, record.Disks); err != nil {
		return "", err
	}
	if id, err = cache.Add(); err != nil {
		return "", err
	}
	u.Push(func() { cache.Remove(id) })
	if err := snapshot.CopyVolumes(cache.Path(id), l.launcher.Disks.Dir(record.Disks)); err != nil {
		return "", err
	}
	_, err = snapshot.Describe(cache.Path(id), snapshot.Manifest{Taken: l.now().UTC(), Unsynced: true})
	return id, err
}

// volumeSaves is how a running sandbox's volumes stand to what was last saved of them.
type volumeSaves struct {
	written time.Time // the last change of a disk that it has
	next    time.Time // when to look again. Without reflink a capture is slow, and so is seldom made.
	unsaved bool      // its upload has not succeeded
}

func saveInterval(record *state.Sandbox) time.Duration {
	if record.Serves {
		return 5 * time.Second
	}
	return time.Minute
}

func (r *recorder) lastWritten(record *state.Sandbox) (last time.Time) {
	for _, m := range record.Mounts {
		if !m.Writes() {
			continue
		}
		if info, err := os.Stat(filepath.Join(r.launcher.Disks.Dir(record.Disks), m.Bay().File)); err == nil && info.ModTime().After(last) {
			last = info.ModTime()
		}
	}
	return last
}

// volumesAreDue reports that a sandbox has written to its volumes, and that it is time to save them.
func (u *uploader) volumesAreDue(sb *sandbox) bool {
	record := sb.get()
	if record.Disks == "" || record.State == state.Deleted || u.snapshots.PrivateStore || !record.WritesVolumes() {
		return false
	}
	sb.mu.Lock()
	defer sb.mu.Unlock()
	saves := &sb.chores.volumes
	if saves.next.IsZero() {
		saves.next = time.Now().Add(saveInterval(record))
	}
	if record.State != api.StateRunning || time.Now().Before(saves.next) {
		return false
	}
	saves.next = time.Now().Add(saveInterval(record))
	return saves.unsaved || !u.recorder.lastWritten(record).Equal(saves.written)
}
