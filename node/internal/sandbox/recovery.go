package sandbox

import (
	"context"
	"errors"
	"net/http"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/sandbox/launch"
	"github.com/kilnvm/kiln/node/internal/state"
)

// defaultRecoverySeconds is the checkpoint interval of a sandbox that recovers and names none.
const defaultRecoverySeconds = 60

// mayRecover holds for a sandbox that is to come back if its VM is lost with its host.
func mayRecover(record *state.Sandbox) bool {
	return record.Recover && (record.State == api.StateRunning || record.LostOn != "") && record.RecoveryPoint() != nil
}

func comingBack(node string) error {
	return api.Errorf(api.CodeSandboxUnavailable, "the sandbox was lost with node %s, and comes back from its last checkpoint once that node's lease is over and a node of its platform has room; try again", node)
}

// recover runs a sandbox that nobody asked to stop: one that was lost with a host, or paused
// with one. The housekeeper repeats it after a failure that may pass; after any other, the
// sandbox is left to its tenant. It gives back reserved, the caller's room for the sandbox,
// just before it asks for its own. The caller holds sb.operating.
func (l lifecycle) recover(ctx context.Context, sb *sandbox, reserved *undo.Stack) error {
	record := sb.get()
	sb.locked(func() { sb.mustRun = record.PausedWithHost() })
	s, c := record.Pause, record.RecoveryPoint()
	switch {
	case record.LostOn != "" && c == nil:
		return l.giveUp(sb, "its last checkpoint has been deleted")
	case record.LostOn != "":
		s = &c.Snapshot
	case !record.PausedWithHost():
		return nil
	}
	var opened undo.Stack
	defer opened.Run()
	from, err := l.launcher.OpenSource(ctx, &opened, launch.Want{Record: record, Snapshot: s, Boot: s.DiskOnly})
	switch reserved.Run(); {
	case err != nil:
	case record.LostOn == "":
		err = l.resume(ctx, sb, api.ResumeRequest{}, "it was paused for a move")
	default:
		recovery := &api.Recovery{At: l.now().UTC(), FromNode: record.LostOn, Checkpoint: c.ID, CheckpointAt: c.Taken, Count: 1}
		if record.Recovered != nil {
			recovery.Count += record.Recovered.Count
		}
		edit := func(next *state.Sandbox) {
			takeSizeOf(next, from)
			next.Recovered = recovery
		}
		err = l.restart(ctx, sb, from, edit, crashpoint.RollbackStarted,
			change{events: []api.Event{{Type: api.EventRecovered, Checkpoint: c.ID, Reason: record.Failure.Reason}}, committed: crashpoint.RollbackCommitted})
	}
	if unlessGone(err) == nil || mayPass(err) {
		return err
	}
	return errors.Join(err, l.giveUp(sb, problem.From(err, api.CodeInternal).Detail))
}

func (l lifecycle) giveUp(sb *sandbox, why string) error {
	sb.locked(func() { sb.mustRun = false })
	next := sb.get().Clone()
	if next.LostOn == "" {
		return nil
	}
	next.LostOn = ""
	markFailed(next, api.Failure{Reason: next.Failure.Reason + ", and could not recover: " + why}, l.now())
	return l.commit(sb, change{record: next, events: event(api.EventFailed, next.Failure.Reason)})
}

// mayPass reports that what failed could work later with no change to the sandbox.
func mayPass(err error) bool {
	status := problem.From(err, api.CodeInternal).Status
	return status == http.StatusServiceUnavailable || status == http.StatusTooManyRequests || errors.Is(err, context.Canceled)
}
