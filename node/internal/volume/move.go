package volume

import (
	"context"
	"errors"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A node that was alone knows all of its volumes, so it can give them to a store that lacks them.

// storeAnew writes a volume's record from the node's note and its sandboxes. The next sweep uploads
// its content.
func (s *Service) storeAnew(ctx context.Context, c state.VolumeCopy) error {
	sandboxes, err := s.DB.Sandboxes()
	if err != nil {
		return err
	}
	v := c.Volume
	v.Content.Uploaded, v.Content.Node = false, s.DB.NodeID
	for _, sandbox := range sandboxes {
		for _, m := range sandbox.Mounts {
			if m.ID == v.ID && m.Writes() {
				v.Writer, v.Served = sandbox.ID, sandbox.Serves
			} else if m.ID == v.ID {
				err = errors.Join(err, s.records.removeUser(ctx, v, sandbox.ID), s.records.addUser(ctx, v, sandbox.ID))
			}
		}
	}
	if err := errors.Join(err, s.Chunks.DeleteOwner(ctx, v.Tenant, keyOf(v))); err != nil {
		return err
	}
	if _, err := s.records.find(ctx, v.Tenant, v.Name); err == nil {
		return api.Errorf(api.CodeAlreadyExists, "the store has another volume %s of the tenant %s; this node's comes back once that is deleted, which may be after a fork", v.Name, v.Tenant)
	} else if api.CodeOf(err) != api.CodeVolumeNotFound {
		return err
	}
	return s.records.write(ctx, newRecord(v, live))
}

// upload stores a content that only this node has.
func (s *Service) upload(ctx context.Context, v state.Volume) (*record, error) {
	if _, err := s.Snapshots.Upload(ctx, v.Tenant, v.Content.ID); err != nil {
		return nil, err
	}
	return s.records.change(ctx, v, func(r *record) error {
		r.Content.Uploaded = r.Content.Uploaded || r.Content.ID == v.Content.ID
		return nil
	})
}
