package volume

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A content that a record has stopped naming is never named again, so any node that has noted it may
// delete it. One that no record has yet named is known only to the node that makes it.

// keepOnly deletes all of a volume's contents that the node has noted, but for that in v, which is its
// record. The caller holds the volume in copies.working.
func (s *Service) keepOnly(ctx context.Context, v state.Volume, events ...api.Event) error {
	c, _ := s.copies.get(v.ID)
	if c.Content != v.Content || events != nil {
		if err := s.copies.update(v, func(c *state.VolumeCopy) { c.Volume = v }, events...); err != nil {
			return err
		}
	}
	return s.drop(ctx, c, v.Content.ID)
}

// drop deletes those of c's contents that are not the one to keep.
func (s *Service) drop(ctx context.Context, c state.VolumeCopy, keep string) error {
	doomed := slices.DeleteFunc(slices.Clone(c.Contents), func(id string) bool { return id == keep })
	for _, id := range doomed {
		if s.Snapshots.Remove(id); !s.Snapshots.PrivateStore {
			if err := s.Snapshots.DeleteUpload(ctx, c.Tenant, id); err != nil {
				return err
			}
		}
	}
	if len(doomed) > 0 {
		err := s.copies.update(c.Volume, func(c *state.VolumeCopy) {
			c.Contents = slices.DeleteFunc(c.Contents, func(id string) bool { return slices.Contains(doomed, id) })
		})
		if err != nil {
			return err
		}
	}
	s.copies.setUnsure(c.ID, false)
	return nil
}

// forget is keepOnly for a volume whose record is deleted, or was never live.
func (s *Service) forget(ctx context.Context, v state.Volume, events ...api.Event) error {
	err := s.copies.update(v, func(c *state.VolumeCopy) {
		c.Content = state.Content{}
		addContents(c, v.Content.ID)
	}, events...)
	if err == nil {
		err = s.Chunks.DeleteOwner(ctx, v.Tenant, keyOf(v))
	}
	if c, _ := s.copies.get(v.ID); err == nil {
		err = s.drop(ctx, c, "")
	}
	if err != nil {
		return err
	}
	return s.copies.update(v, func(c *state.VolumeCopy) { *c = state.VolumeCopy{} })
}

const (
	// sweepEvery is how soon the node clears up after a failure of its own.
	sweepEvery = 2 * time.Second
	// compareEvery is how soon it finds that another node has replaced or deleted a content.
	compareEvery = time.Minute
)

// Run clears up until ctx ends, whenever held returns nil.
func (s *Service) Run(ctx context.Context, held func() error) {
	for compared, wait := time.Now(), time.Duration(0); retry.Sleep(ctx, wait) == nil; {
		if wait = sweepEvery; held() != nil {
			continue
		}
		compare := time.Since(compared) > compareEvery
		if compare {
			compared = time.Now()
		}
		if err := s.sweep(ctx, compare); err != nil && ctx.Err() == nil {
			s.Log.Warn("cannot clear up after volumes; trying again", "error", err)
			wait = 5 * sweepEvery
		}
	}
}

// sweep looks at the volumes that the node is unsure of. compare adds those whose contents have left
// the store, at the cost of one listing for each tenant.
func (s *Service) sweep(ctx context.Context, compare bool) (err error) {
	s.copies.mu.Lock()
	unsure := maps.Clone(s.copies.unsure)
	var others []state.VolumeCopy
	if compare {
		others = slices.Collect(maps.Values(s.copies.byID))
	}
	s.copies.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(unsure)) {
		err = errors.Join(err, s.settle(ctx, id))
	}
	stock := map[string]chunkstore.Inventory{}
	for _, c := range others {
		if _, listed := stock[c.Tenant]; !listed && c.Content.Uploaded {
			inventory, failure := s.Chunks.Inventory(ctx, c.Tenant)
			if failure != nil {
				return errors.Join(err, failure)
			}
			stock[c.Tenant] = inventory
		}
		if c.Content.ID == "" || len(c.Contents) > 1 || c.Content.Uploaded && !stock[c.Tenant].Snapshots[c.Content.ID] {
			err = errors.Join(err, s.settle(ctx, c.ID))
		}
	}
	return err
}

// settle brings the node's note of a volume into line with its record.
func (s *Service) settle(ctx context.Context, id string) error {
	unlock, err := s.copies.working.Lock(ctx, id)
	if err != nil {
		return err
	}
	c, has := s.copies.get(id)
	r, err := s.settleCopy(ctx, c, has)
	if unlock(); err != nil || !r.isLive() || r.Content.ID != "" || r.Writer == "" {
		return err
	}
	// A crash may have left the fork of a sandbox that was never made.
	if void, err := s.vacate(ctx, r.Tenant, r.Writer, false); err != nil || !void {
		return nil //nolint:nilerr // the sandbox is on a node that does not answer
	}
	return s.releaseWriter(ctx, r.Volume, r.Writer)
}

func (s *Service) settleCopy(ctx context.Context, c state.VolumeCopy, has bool) (r *record, err error) {
	if !has {
		return nil, nil
	}
	r, err = s.records.read(ctx, c.Tenant, keyOf(c.Volume))
	switch {
	case c.Unstored && (r == nil && err == nil || errors.Is(err, keyring.ErrKey)):
		return nil, s.storeAnew(ctx, c)
	case err != nil:
		return nil, err
	case r != nil && r.phase == pending:
		r.phase = deleted
		fallthrough
	case r.isLive() && slices.ContainsFunc(c.Contents, func(id string) bool { return id != r.Content.ID }):
		// After this, no write that was given up for lost can still name what is about to be deleted.
		if err := s.records.write(ctx, r); err != nil {
			return nil, err
		}
	}
	if !r.isLive() {
		return nil, s.forget(ctx, c.Volume)
	}
	if c.Unstored {
		if err := s.copies.update(c.Volume, func(c *state.VolumeCopy) { c.Unstored = false }); err != nil {
			return nil, err
		}
	}
	if own := r.Content; own.Node == s.DB.NodeID && !own.Uploaded && !s.Snapshots.PrivateStore {
		if r, err = s.upload(ctx, r.Volume); err != nil {
			return nil, err
		}
	}
	// c is from before the record was read, so it has no content that is newer than that.
	if r.Content != c.Content {
		if err := s.copies.update(r.Volume, func(c *state.VolumeCopy) { c.Volume = r.Volume }); err != nil {
			return nil, err
		}
	}
	return r, s.drop(ctx, c, r.Content.ID)
}

// Purge forgets a tenant's volumes. It leaves what they have in the store to the caller.
func (s *Service) Purge(ctx context.Context, tenant string) error {
	s.copies.mu.Lock()
	all := slices.Collect(maps.Values(s.copies.byID))
	s.copies.mu.Unlock()
	for _, c := range slices.DeleteFunc(all, func(c state.VolumeCopy) bool { return c.Tenant != tenant }) {
		unlock, err := s.copies.working.Lock(ctx, c.ID)
		if err != nil {
			return err
		}
		err = s.copies.update(c.Volume, func(c *state.VolumeCopy) {
			for _, id := range c.Contents {
				s.Snapshots.Remove(id)
			}
			*c = state.VolumeCopy{}
		})
		s.copies.setUnsure(c.ID, false)
		if unlock(); err != nil {
			return err
		}
	}
	return nil
}
