package sandbox

import (
	"context"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/state"
)

// recoveryPoint returns the newest checkpoint that no rollback has undone, or nil.
func recoveryPoint(record *state.Sandbox) *state.Checkpoint {
	for i, c := range slices.Backward(record.Checkpoints) {
		if !c.Undone {
			return &record.Checkpoints[i]
		}
	}
	return nil
}

// mayRecover holds for a sandbox that is to come back if its VM is lost with its host.
func mayRecover(record *state.Sandbox) bool {
	return record.Recover && (record.State == api.StateRunning || record.LostOn != "") && recoveryPoint(record) != nil
}

// keepPause makes the pause that a sandbox leaves its newest rolling checkpoint, lest a
// recovery go back to before it.
func keepPause(record *state.Sandbox) {
	if record.Recover && record.Pause != nil {
		pauseToCheckpoint(record)
	}
}

func pauseToCheckpoint(record *state.Sandbox) {
	c := state.Checkpoint{Snapshot: *record.Pause, Rolling: true}
	c.WithHost = false
	record.Checkpoints, record.Pause = append(record.Checkpoints, c), nil
}

// undoAfter notes a rollback, so that a recovery does not take it back.
func undoAfter(record *state.Sandbox, checkpoint string) {
	at := slices.IndexFunc(record.Checkpoints, func(c state.Checkpoint) bool { return c.ID == checkpoint })
	for i := at; record.Recover && i < len(record.Checkpoints); i++ {
		record.Checkpoints[i].Undone = i > at
	}
}

func comingBack(node string) error {
	return api.Errorf(api.CodeSandboxUnavailable, "the sandbox was lost with node %s, and comes back from its last checkpoint once that node's lease is over and a node of its platform has room; try again", node)
}

// owe has the node keep trying to resume a sandbox that it has paused for reasons of its own.
func (sb *sandbox) owe() {
	sb.mu.Lock()
	defer sb.mu.Unlock()
	sb.owed = pausedWithHost(sb.record)
}

// carryOn runs a sandbox that nobody asked to stop. It calls fetched, if that is set, just
// before it asks for room. After a failure that will not pass, the sandbox is left to its
// tenant. The caller holds sb.operating.
func (m *Manager) carryOn(ctx context.Context, sb *sandbox, fetched func()) error {
	record := sb.get()
	from, c := record.Pause, recoveryPoint(record)
	if record.LostOn != "" && c != nil {
		from = &c.Snapshot
	} else if record.LostOn != "" {
		return m.giveUp(sb, "its last checkpoint has been deleted")
	} else if !pausedWithHost(record) {
		return nil
	}
	opened, release, err := m.openSource(ctx, record, from, from.DiskOnly)
	if fetched != nil {
		fetched()
	}
	if err == nil {
		defer release()
		if record.LostOn == "" {
			err = m.resume(ctx, sb, false, "it was paused for a move")
		} else {
			err = m.relaunch(ctx, sb, opened, crashpoint.RollbackStarted, m.recovery(record, c))
		}
	}
	if unlessGone(err) == nil || mayPass(err) {
		return err
	}
	if refusal := m.giveUp(sb, problem.From(err, api.CodeInternal).Detail); refusal != nil {
		return refusal
	}
	return err
}

func (m *Manager) recovery(lost *state.Sandbox, c *state.Checkpoint) change {
	recovery := &api.Recovery{At: m.now(), FromNode: lost.LostOn, Checkpoint: c.ID, CheckpointAt: c.Taken, Count: 1}
	if lost.Recovered != nil {
		recovery.Count += lost.Recovered.Count
	}
	return change{
		amend:  func(next *state.Sandbox) { next.Recovered = recovery },
		events: []api.Event{{Type: api.EventRecovered, Checkpoint: c.ID, Reason: lost.Failure.Reason}}, committed: crashpoint.RollbackCommitted,
	}
}

func (m *Manager) giveUp(sb *sandbox, why string) error {
	sb.mu.Lock()
	sb.owed = false
	sb.mu.Unlock()
	next := sb.get().Clone()
	if next.LostOn == "" {
		return nil
	}
	next.LostOn = ""
	m.markFailed(next, api.Failure{Reason: next.Failure.Reason + ", and could not recover: " + why})
	return m.commit(sb, change{record: next, events: event(api.EventFailed, next.Failure.Reason)})
}
