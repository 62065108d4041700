package sandbox

import (
	"context"
	"sync"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/state/ids"
	"github.com/kilnvm/kiln/node/internal/volume"
)

// Volumes adds to volume.Service what needs a sandbox: the one that has a volume, or a server.
type Volumes struct {
	*volume.Service
	// VacateOn, which a fleet sets, is VacateHere on another node.
	VacateOn func(ctx context.Context, node, tenant, id string) (void bool, err error)
	// StandIn names another node if this one is to start no server.
	StandIn func() string

	steps    lifecycle
	manager  *Manager
	uploader *uploader
	// fenced says that the node has a lease.
	fenced bool

	opening keylock.Set // by tenant and name
	readers sync.Map    // has the id of a server that only reads, by that of its volume
}

// Fork makes a volume of another's present content. If another node has the sandbox that writes
// that, the error is an owner.MovedError.
func (v *Volumes) Fork(ctx context.Context, tenant, name, newName string) (api.Volume, error) {
	found, err := v.Find(ctx, tenant, name)
	if err == nil && found.Writer != "" {
		err = v.saveNow(ctx, tenant, found.Writer)
	}
	if err != nil {
		return api.Volume{}, err
	}
	return v.Service.Fork(ctx, tenant, name, newName)
}

// saveNow leaves it at the last save if the sandbox is on offer, or its node does not answer.
func (v *Volumes) saveNow(ctx context.Context, tenant, id string) error {
	if sb := v.here(tenant, id); sb != nil {
		err := v.uploader.saveVolumes(ctx, sb)
		if api.CodeOf(err) == api.CodeSandboxNotFound { // it has just been deleted
			return v.uploader.sync(ctx, sb)
		} else if !sb.owner.IsTaken() {
			return err
		}
	}
	node, r, err := v.locate(ctx, tenant, id)
	if err == nil && v.steps.owner.IsPeer(node) && (r == nil || r.Is(owner.Held)) {
		return movedTo(node, "node %s has the sandbox that writes the volume", node)
	}
	return err
}

// here returns nil unless this node has a sandbox, or its tombstone.
func (v *Volumes) here(tenant, id string) *sandbox {
	if sb := v.steps.table.get(id); sb != nil && sb.get().Tenant == tenant && !sb.owner.IsTaken() {
		return sb
	}
	return nil
}

// locate names the node that answers for a sandbox: its owner, or if it has no record the node that
// made it. r is nil then.
func (v *Volumes) locate(ctx context.Context, tenant, id string) (node string, r *owner.Record, err error) {
	if r, err = v.steps.owner.ReadAny(ctx, tenant, id); r == nil {
		return ids.Birth(id), nil, err
	}
	return r.Node, r, nil
}

// vacate is volume.Service.Vacate.
func (v *Volumes) vacate(ctx context.Context, tenant, id string, server bool) (void bool, err error) {
	if v.here(tenant, id) != nil {
		return v.VacateHere(ctx, tenant, id)
	}
	node, r, err := v.locate(ctx, tenant, id)
	switch self := node == v.steps.db.NodeID; {
	case err != nil:
		return false, err
	case r != nil && r.Is(owner.Deleted): // which it is only once its volumes are saved
		return true, nil
	case v.steps.owner.IsPeer(node) && (r == nil || r.Is(owner.Held)):
		return v.VacateOn(ctx, node, tenant, id)
	case r == nil:
		return self && v.here(tenant, id) == nil || server && v.steps.owner.IsAbsent(node), nil
	}
	// The server of a node that has died is deleted as any sandbox of that is, once its lease is over.
	s, err := readStored(ctx, v.steps.owner, tenant, id)
	if err != nil || !s.Sandbox.Serves || !v.steps.owner.IsOrphan(s.owner) {
		return false, unlessGone(err)
	}
	err = unlessGone(v.manager.Delete(ctx, tenant, id))
	return err == nil, err
}

// VacateHere has a sandbox of this node's let go of its volumes, if it is deleted or an idle server.
// It reports whether it has none now.
func (v *Volumes) VacateHere(ctx context.Context, tenant, id string) (void bool, err error) {
	if v.Expects(id) {
		return false, nil
	}
	sb := v.here(tenant, id)
	if sb == nil {
		r, err := v.steps.owner.ReadAny(ctx, tenant, id)
		return err == nil && (r == nil || r.Is(owner.Deleted)), err
	}
	if record := sb.get(); record.Serves && record.State != state.Deleted {
		err := v.steps.exclusively(ctx, sb, func(_ context.Context, sb *sandbox) error {
			_, err := v.steps.retireServer(sb, "its volume is wanted")
			return err
		})
		if unlessGone(err) != nil {
			return false, err
		}
	}
	if sb.get().State != state.Deleted {
		return false, nil
	}
	if err := v.uploader.sync(ctx, sb); err != nil {
		return false, err
	}
	if sb.owner.IsTaken() {
		return false, store.ErrConflict // so that the caller looks again
	}
	return sb.get().Gone(), nil
}

// Release takes a volume from those of its sandboxes that no node answers for.
func (v *Volumes) Release(ctx context.Context, tenant, name string) error {
	return v.Seize(ctx, tenant, name, func(id string) (lost bool, err error) {
		node, r, err := v.locate(ctx, tenant, id)
		if err != nil || r != nil && r.Is(owner.Offered) {
			return false, err
		}
		if v.here(tenant, id) != nil || v.steps.owner.IsPeer(node) {
			return v.vacate(ctx, tenant, id, false)
		}
		// In a fleet that is a deletion, which waits for the lease of a sandbox that may still run.
		if r != nil && v.steps.owner.IsOrphan(r) {
			err = unlessGone(v.manager.deleteIf(ctx, tenant, id, v.manager.taker.ifOfferedOrOrphan))
		}
		return err == nil, err
	})
}

// replay has a server mount each volume that a create is to read, if its journal needs that.
func (v *Volumes) replay(ctx context.Context, tenant string, mounts []state.Mount) error {
	for _, m := range mounts {
		if m.Shared || !m.ReadOnly {
			continue
		}
		found, err := v.Find(ctx, tenant, m.Volume)
		if err == nil && found.Writer != "" && !found.Served {
			// One that is deleted has yet to save the volume. The claim reports any other.
			_, _ = v.vacate(ctx, tenant, found.Writer, false)
			found, err = v.Find(ctx, tenant, m.Volume)
		}
		var session *Session
		if err == nil && found.Content.Unsynced {
			session, err = v.Open(ctx, tenant, m.Volume, true)
		}
		if session != nil {
			session.Close()
		} else if err != nil && !isMove(err) {
			return err
		}
	}
	return nil
}
