package sandbox

import (
	"cmp"
	"context"
	"regexp"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/sandbox/launch"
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
	sb, err := m.taker.operate(ctx, tenant, id, func(ctx context.Context, sb *sandbox) error {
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
		// Whoever takes a sandbox gets only the checkpoints that are stored.
		if record := sb.get(); record.Store.Offered && !m.uploader.snapshots.PrivateStore || record.Pause != nil && m.durability == api.DurabilityStored {
			request.Wait = api.DurabilityStored
		}
		return m.steps.checkpoint(ctx, sb, &checkpoint)
	})
	if err == nil && request.Wait == api.DurabilityStored {
		_, err = m.uploader.await(ctx, sb, checkpoint.ID, false)
		checkpoint.Stored = true
	}
	return checkpoint.View(), err
}

func findCheckpoint(record *state.Sandbox, ref string) (state.Checkpoint, error) {
	for _, c := range slices.Backward(record.Checkpoints) {
		if ref == api.LatestCheckpoint || ref == c.ID || ref != "" && ref == c.Name {
			return c, nil
		}
	}
	return state.Checkpoint{}, api.Errorf(api.CodeCheckpointNotFound, "the sandbox has no checkpoint %.80q; `kiln checkpoint ls %s` lists them", ref, record.ID)
}

// holdCheckpoint keeps a checkpoint's local copy in place until u is run. The sandbox may be
// another node's, even a lost one's.
func (m *Manager) holdCheckpoint(ctx context.Context, u *undo.Stack, tenant string, ref api.CheckpointRef) (launch.Want, error) {
	m.directory.DropIfStale(ctx, tenant, ref.Sandbox)
	for held := ""; ; {
		record, here, err := m.directory.lookUp(ctx, tenant, ref.Sandbox)
		if err != nil {
			return launch.Want{}, err
		}
		c, err := findCheckpoint(record, ref.Checkpoint)
		if err != nil || !here || held == c.ID {
			return launch.Want{Record: record, Snapshot: &c.Snapshot, Borrow: !here}, err
		}
		// It may be deleted just before the hold, so it is looked up once more.
		u.Push(m.uploader.snapshots.Hold(c.ID))
		held, ref.Checkpoint = c.ID, c.ID
	}
}

// DeleteCheckpoint removes a checkpoint. What was started from it is not harmed.
func (m *Manager) DeleteCheckpoint(ctx context.Context, tenant, id, ref string) error {
	var missing error // a repeat must not say that it is gone before the store does
	err := m.amend(ctx, tenant, id, func(_ context.Context, sb *sandbox) error {
		var c state.Checkpoint
		if c, missing = findCheckpoint(sb.get(), ref); missing != nil {
			return nil
		}
		return m.steps.deleteCheckpoints(sb, []string{c.ID}, "")
	})
	return cmp.Or(err, missing)
}

// MakeTemplate makes a template of a checkpoint.
func (m *Manager) MakeTemplate(ctx context.Context, tenant, name string, ref api.CheckpointRef) (*api.Template, error) {
	var opened undo.Stack
	defer opened.Run()
	want, err := m.holdCheckpoint(ctx, &opened, tenant, ref)
	if err != nil {
		return nil, err
	}
	s, err := m.steps.launcher.Open(ctx, &opened, want)
	if err != nil {
		return nil, err
	}
	return m.catalog.Adopt(ctx, name, want.Record, s)
}
