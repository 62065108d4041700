package volume

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// OpenContent holds what a volume has saved until release is called. It may be partial.
func (s *Service) OpenContent(ctx context.Context, v state.Volume) (_ *snapshot.Snapshot, release func(), err error) {
	c := v.Content
	if err := s.checkReach(v); err != nil {
		return nil, nil, err
	}
	older, err := s.copies.use(v)
	if err != nil {
		return nil, nil, err
	}
	want := snapshots.Want{Tenant: v.Tenant, ID: c.ID, Uploaded: c.Uploaded, Lazy: true, Like: older, Node: c.Node}
	if c.Like != "" {
		want.Like = append(want.Like, c.Like)
	}
	content, release, err := s.Snapshots.Open(ctx, want)
	if err != nil {
		return nil, nil, fmt.Errorf("the volume %s: %w", v.Name, err)
	}
	return content, release, nil
}

// OpenMounted is OpenContent for a sandbox that reads a volume, whose content so stays the same.
func (s *Service) OpenMounted(ctx context.Context, tenant string, m state.Mount) (release func(), err error) {
	r, err := s.records.read(ctx, tenant, keyOf(volumeOf(tenant, m)))
	if !r.isLive() || r.Content.ID != m.Content {
		return func() {}, err
	}
	_, release, err = s.OpenContent(ctx, r.Volume)
	return release, err
}

// checkReach refuses a content that this node cannot get.
func (s *Service) checkReach(v state.Volume) error {
	switch c := v.Content; {
	case c.ID == "":
		return api.Errorf(api.CodeVolumeUnavailable, "the volume %s is a fork that its sandbox has yet to save; try again, or delete it if that sandbox is lost", v.Name)
	case !c.Uploaded && c.Node != s.DB.NodeID:
		return api.Errorf(api.CodeVolumeUnavailable, "only node %s has the volume %s, and has yet to store it; try again", c.Node, v.Name)
	}
	return nil
}

// makeContent fills a new snapshot's folder, and uploads it unless the store is the node's own.
func (s *Service) makeContent(ctx context.Context, tenant, id string, write func(disk string) error, manifest snapshot.Manifest, bases ...string) (c state.Content, err error) {
	dir, disk := s.Snapshots.Path(id), s.diskOf(id)
	if err := os.Mkdir(dir, 0o700); err != nil {
		return c, err
	}
	if err := write(disk); err != nil {
		return c, err
	}
	// A VMM's user may have had the file, and readers of any user will.
	if err := errors.Join(os.Chown(disk, os.Geteuid(), os.Getegid()), os.Chmod(disk, 0o644)); err != nil {
		return c, err
	}
	if _, err := snapshot.Seal(dir, manifest); err != nil {
		return c, err
	}
	c = state.Content{ID: id, Taken: manifest.Taken, Bytes: snapshots.Size(dir), Node: s.DB.NodeID, Unsynced: manifest.Unsynced}
	if c.Uploaded = !s.Snapshots.PrivateStore; c.Uploaded {
		_, err = s.Snapshots.Upload(ctx, tenant, id, bases...)
	} else {
		s.Snapshots.SumSoon(tenant, id, bases...)
	}
	return c, err
}

// copyContent makes a second snapshot of a volume's content, wherever the first is.
func (s *Service) copyContent(ctx context.Context, v state.Volume, id string) (state.Content, error) {
	c := v.Content
	if err := s.checkReach(v); err != nil {
		return c, err
	}
	defer s.Snapshots.Hold(c.ID)()
	if here, err := snapshot.Open(s.Snapshots.Path(c.ID)); err == nil {
		if err := errors.Join(os.Mkdir(s.Snapshots.Path(id), 0o700), here.LinkInto(s.Snapshots.Path(id))); err != nil {
			return c, err
		}
	} else if !c.Uploaded {
		return c, err
	}
	if c.Uploaded {
		layout, err := s.Chunks.Layout(ctx, v.Tenant, c.ID)
		if err == nil {
			err = s.Chunks.Duplicate(ctx, layout, id)
		}
		if err != nil {
			return c, err
		}
	}
	c.ID, c.Like, c.Node, c.By, c.Moves = id, c.ID, s.DB.NodeID, "", 0
	return c, nil
}

// replaceContent has commit make a content of a new id, and put it in the record and in v. Then it
// deletes those that the volume had before.
func (s *Service) replaceContent(ctx context.Context, v *state.Volume, commit func(id string) error, event string) error {
	id := ids.New(s.DB.NodeID)
	done, err := s.copies.note(*v, id)
	if err != nil {
		return err
	}
	defer done()
	if err := commit(id); err != nil {
		return err
	}
	var events []api.Event
	if event != "" {
		events = append(events, s.event(event, *v))
	}
	if err := s.keepOnly(ctx, *v, events...); err != nil {
		s.Log.Warn("cannot yet delete what a volume had before", "volume", v.Name, "error", err)
	}
	return nil
}

// A Save is the disks of a sandbox's writable volumes at one instant.
type Save struct {
	// Dir has them under the names of their bays. They never change again.
	Dir string
	snapshot.Manifest
	// Bases are stored snapshots that may have much of them.
	Bases []string
	// IfNewer leaves a volume alone that has been saved since. A clock that was set back makes that
	// seem so, which only a save that is not the last can afford.
	IfNewer bool
	// Last says that the sandbox is deleted.
	Last bool
}

// Save makes a sandbox's disks the contents of its volumes, and returns their ids. It passes over a
// volume that the sandbox has lost.
func (s *Service) Save(ctx context.Context, sandbox *state.Sandbox, save Save) (contents []string, err error) {
	for _, m := range sandbox.Mounts {
		if !m.Writes() {
			continue
		}
		id, err := s.save(ctx, sandbox, m, save)
		if err := unlessGone(err); err != nil {
			return nil, fmt.Errorf("save the volume %s: %w", m.Volume, err)
		}
		contents = append(contents, id)
	}
	return contents, nil
}

func (s *Service) save(ctx context.Context, sandbox *state.Sandbox, m state.Mount, save Save) (id string, err error) {
	// Of two nodes that take the sandbox for their own, the later to get it is right.
	mayReplace := func(r *record) bool {
		return r.Writer == sandbox.ID && (r.Content.By != sandbox.ID || r.Content.Moves <= sandbox.Store.Moves)
	}
	r, err := s.records.read(ctx, sandbox.Tenant, keyOf(volumeOf(sandbox.Tenant, m)))
	if err != nil || !r.isLive() || !mayReplace(r) {
		return "", err
	}
	v, disk := r.Volume, save.Dir+"/"+m.Bay().File
	if save.IfNewer && v.Content.By == sandbox.ID && v.Content.Taken.After(save.Taken) || sameFile(disk, s.diskOf(v.Content.ID)) {
		return v.Content.ID, nil
	}
	event := ""
	if save.Last && !sandbox.Serves {
		event = api.EventVolumeSaved
	}
	err = s.replaceContent(ctx, &v, func(id string) error {
		link := func(to string) error { return snapshot.LinkFile(to, disk) }
		bases := slices.Concat([]string{v.Content.ID, m.Content}, save.Bases)
		c, err := s.makeContent(ctx, v.Tenant, id, link, snapshot.Manifest{Taken: save.Taken, Unsynced: save.Unsynced}, slices.Compact(bases)...)
		if err != nil {
			return err
		}
		c.By, c.Moves = sandbox.ID, sandbox.Store.Moves
		r, err := s.records.change(ctx, v, func(r *record) error {
			if !mayReplace(r) {
				return errClaimLost
			}
			r.Content = c
			return nil
		})
		if err == nil {
			v = r.Volume
		}
		return err
	}, event)
	return v.Content.ID, err
}

func sameFile(a, b string) bool {
	first, err := os.Stat(a)
	second, otherErr := os.Stat(b)
	return err == nil && otherErr == nil && os.SameFile(first, second)
}
