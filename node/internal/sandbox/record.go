package sandbox

import (
	"cmp"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
)

// The functions of this file make or change a record that is not yet saved.

// enter puts a record into a state, and restarts its clock.
func enter(record *state.Sandbox, s api.State, now time.Time) {
	if s != record.State {
		record.Pressure = nil
	}
	record.State, record.Failure, record.ExpiresAt = s, nil, time.Time{}
	if s != api.StateRunning {
		record.ExpiresAt = state.Never
		return
	}
	record.Pause, record.LostOn = nil, ""
	if record.TimeoutSeconds > 0 {
		record.ExpiresAt = now.UTC().Add(seconds(record.TimeoutSeconds))
	}
}

func seconds(n int64) time.Duration { return time.Duration(n) * time.Second }

func markFailed(record *state.Sandbox, failure api.Failure, now time.Time) {
	enter(record, api.StateFailed, now)
	failure.At = now.UTC()
	record.Failure = &failure
}

// offspring is what a new sandbox inherits from the one whose snapshot it starts from.
func offspring(parent *state.Sandbox) *state.Sandbox {
	return &state.Sandbox{
		Tenant: parent.Tenant, Template: parent.Template, BuildID: parent.BuildID, BakeID: parent.BakeID, Parent: parent.ID,
		Labels: parent.Labels, NodeLabels: parent.NodeLabels, Size: parent.Size, Lifecycle: parent.Lifecycle, Access: parent.Access, Secrets: parent.Secrets,
		Identity: parent.Identity, Start: parent.Start, Kernel: parent.Kernel, Names: parent.Names, Hardware: parent.Hardware, Mounts: slices.Clone(parent.Mounts),
		Store: state.StoreStatus{ParentBase: cmp.Or(newestUploaded(parent), parent.Store.Base, parent.Store.ParentBase)},
	}
}

// tombstone keeps only what is needed to clear the store.
func tombstone(record *state.Sandbox) *state.Sandbox {
	return &state.Sandbox{
		ID: record.ID, Tenant: record.Tenant, State: state.Deleted, Lifecycle: api.Lifecycle{Recover: record.Recover},
		Sequence: record.Sequence, Request: record.Request, Serves: record.Serves, Store: record.Clone().Store,
	}
}

// dropSnapshots finds the snapshots that next has lost, and notes in it what the store must
// lose too.
func dropSnapshots(old, next *state.Sandbox) (ids []string) {
	status := &next.Store
	for _, snapshot := range old.Snapshots() {
		if next.Snapshot(snapshot.ID) != nil {
			continue
		}
		ids = append(ids, snapshot.ID)
		if snapshot == old.Pause && snapshot.Uploaded {
			dropBase(status)
			status.Base = snapshot.ID
		} else if status.Begun {
			status.Dropped = append(status.Dropped, snapshot.ID)
		}
	}
	if next.State == state.Deleted {
		dropBase(status)
	}
	return ids
}

func dropBase(status *state.StoreStatus) {
	if status.Base != "" {
		status.Base, status.Dropped = "", append(status.Dropped, status.Base)
	}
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
