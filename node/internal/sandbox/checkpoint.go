package sandbox

import (
	"context"
	"regexp"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/state"
)

// maxCheckpoints bounds those that were asked for. Thinning bounds the rolling ones.
const maxCheckpoints = 100

var checkpointName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$`)

// Checkpoint takes a checkpoint of a running or paused sandbox.
func (m *Manager) Checkpoint(ctx context.Context, tenant, id string, request api.CheckpointRequest) (api.Checkpoint, error) {
	if name := request.Name; name == api.LatestCheckpoint || name != "" && !checkpointName.MatchString(name) {
		return api.Checkpoint{}, api.Errorf(api.CodeInvalidRequest, "%.80q cannot name a checkpoint; use up to 63 letters, digits, dots, dashes and underscores, other than %q", name, api.LatestCheckpoint)
	}
	if err := m.checkWait(request.Wait); err != nil {
		return api.Checkpoint{}, err
	}
	checkpoint := state.Checkpoint{Name: request.Name}
	sb, err := m.operate(ctx, tenant, id, func(ctx context.Context, sb *sandbox) error {
		asked := 0
		for _, other := range sb.get().Checkpoints {
			if request.Name != "" && other.Name == request.Name {
				return api.Errorf(api.CodeAlreadyExists, "the sandbox already has a checkpoint %q; delete it, or choose another name", request.Name)
			}
			if !other.Rolling {
				asked++
			}
		}
		if asked >= maxCheckpoints {
			return api.Errorf(api.CodeLimitReached, "a sandbox has at most %d checkpoints beside its rolling ones; delete one", maxCheckpoints)
		}
		if m.inFleet() && sb.get().State == api.StatePaused {
			request.Wait = api.DurabilityStored // see copyPause
		}
		return m.checkpoint(ctx, sb, &checkpoint)
	})
	if err == nil && request.Wait == api.DurabilityStored {
		_, err = m.awaitStored(ctx, sb, checkpoint.ID, false)
		checkpoint.Stored = true
	}
	return checkpoint.View(), err
}

func (m *Manager) copyPause(ctx context.Context, u *undo.Stack, sb *sandbox) (state.Snapshot, error) {
	// No other node may take the sandbox until the store has this checkpoint too. But
	// off offer, a stored pause would not survive this node. So in a fleet it stays on
	// offer, and the caller waits for the store instead.
	secure := m.claim
	if m.inFleet() {
		secure = m.confirm
	}
	if err := secure(ctx, sb); err != nil {
		return state.Snapshot{}, err
	}
	record := sb.get()
	s, release, err := m.open(ctx, record, record.Pause, true)
	if err != nil {
		return state.Snapshot{}, err
	}
	defer release()
	id, err := m.Snapshots.Copy(s)
	if err != nil {
		return state.Snapshot{}, err
	}
	u.Push(func() { m.Snapshots.Remove(id) })
	return state.Snapshot{ID: id, Taken: m.now(), DiskOnly: record.Pause.DiskOnly, Platform: record.Pause.Platform, Bytes: record.Pause.Bytes}, nil
}

// Checkpoints lists a sandbox's checkpoints, oldest first.
func (m *Manager) Checkpoints(ctx context.Context, tenant, id string) ([]api.Checkpoint, error) {
	record, err := m.lookup(ctx, tenant, id)
	if err != nil {
		return nil, err
	}
	list := []api.Checkpoint{}
	for _, c := range record.Checkpoints {
		view := c.View()
		view.Durability = m.durability(c.Snapshot)
		list = append(list, view)
	}
	return list, nil
}

func findCheckpoint(record *state.Sandbox, ref string) (state.Checkpoint, error) {
	for _, c := range slices.Backward(record.Checkpoints) {
		if ref == api.LatestCheckpoint || ref == c.ID || ref != "" && ref == c.Name {
			return c, nil
		}
	}
	return state.Checkpoint{}, api.Errorf(api.CodeCheckpointNotFound, "the sandbox has no checkpoint %.80q; `kiln checkpoint ls %s` lists them", ref, record.ID)
}

// holdCheckpoint keeps a checkpoint's local copy in place until release is called.
// The sandbox may be another node's, even a lost one's.
func (m *Manager) holdCheckpoint(ctx context.Context, tenant string, ref api.CheckpointRef) (record *state.Sandbox, c state.Checkpoint, release func(), err error) {
	if record, err = m.lookup(ctx, tenant, ref.Sandbox); err == nil {
		c, err = findCheckpoint(record, ref.Checkpoint)
	}
	if err != nil {
		return nil, c, nil, err
	}
	release = m.Snapshots.Hold(c.ID)
	if record.Node != m.DB.NodeID {
		m.Snapshots.Remove(c.ID) // no record here names it, so the download goes after use
		return record, c, release, nil
	}
	// It may have been deleted just before the hold.
	if record, err = m.lookup(ctx, tenant, ref.Sandbox); err == nil {
		c, err = findCheckpoint(record, c.ID)
	}
	if err != nil {
		release()
	}
	return record, c, release, err
}

// DeleteCheckpoint removes a checkpoint. What was started from it is not harmed.
func (m *Manager) DeleteCheckpoint(ctx context.Context, tenant, id, ref string) error {
	_, err := m.operate(ctx, tenant, id, func(ctx context.Context, sb *sandbox) error {
		if err := m.confirm(ctx, sb); err != nil {
			return err
		}
		c, err := findCheckpoint(sb.get(), ref)
		if err != nil {
			return err
		}
		return m.deleteCheckpoints(sb, []string{c.ID}, "")
	})
	return err
}

func (m *Manager) deleteCheckpoints(sb *sandbox, ids []string, reason string) error {
	c := change{record: sb.get().Clone()}
	c.record.Checkpoints = slices.DeleteFunc(c.record.Checkpoints, func(c state.Checkpoint) bool { return slices.Contains(ids, c.ID) })
	for _, id := range ids {
		c.events = append(c.events, api.Event{Type: api.EventCheckpointDeleted, Checkpoint: id, Reason: reason})
	}
	return m.commit(sb, c)
}

// MakeTemplate makes a template of a checkpoint.
func (m *Manager) MakeTemplate(ctx context.Context, tenant, name string, ref api.CheckpointRef) (*api.Template, error) {
	record, c, release, err := m.holdCheckpoint(ctx, tenant, ref)
	if err != nil {
		return nil, err
	}
	defer release()
	s, release, err := m.open(ctx, record, &c.Snapshot, true)
	if err != nil {
		return nil, err
	}
	defer release()
	return m.Catalog.Adopt(ctx, name, record, s)
}
