package sandbox

import (
	"context"
	"math"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/undo"
)

const (
	// littleToSend is as many bytes as a move sends while its sandbox stands still, rather
	// than take another capture.
	littleToSend = 16 << 20
	// maxRounds bounds the captures ahead of one move.
	maxRounds = 3
)

// sendAhead stores most of a sandbox while it runs, so that the pause of its move has little left
// to send. Each round sends what has changed during the last. One that fails costs only time, so
// the error is that of the flush which follows it.
func (m *Maintenance) sendAhead(ctx context.Context, sb *sandbox) error {
	if !m.hasMuchToSend(sb) {
		return nil
	}
	for round, last := 1, int64(math.MaxInt64); ; round++ {
		sent, err := m.sendRound(ctx, sb)
		if unlessGone(err) != nil && ctx.Err() == nil {
			m.steps.log.Warn("cannot send a sandbox ahead of its move, so it will stand still for longer", "sandbox", sb.id, "error", err)
		}
		if err := m.flush(ctx, sb); err != nil {
			return err
		}
		if err != nil || sent <= littleToSend || sent > last/4*3 || round == maxRounds {
			return nil
		}
		last = sent
	}
}

func (m *Maintenance) hasMuchToSend(sb *sandbox) bool {
	record, vm := sb.current()
	cache := m.uploader.snapshots
	return vm != nil && !cache.PrivateStore && !slices.ContainsFunc(basesOf(record), func(id string) bool {
		changed, known := vm.ChangedSince(cache.Path(id))
		return known && changed <= littleToSend
	})
}

// sendRound captures a running sandbox, uploads that, and makes it the sandbox's base.
//
// The snapshot is none of the sandbox's own, so no view, event or quota knows of it. Until it is
// whole it is listed as dropped, here and in the store, so whoever has the sandbox after a failure
// deletes it. sb.storing keeps this node from doing so meanwhile.
func (m *Maintenance) sendRound(ctx context.Context, sb *sandbox) (sent int64, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(sb.life, cancel)()
	if err := sb.storing.Lock(ctx); err != nil {
		return 0, err
	}
	defer sb.storing.Unlock()
	var u undo.Stack
	defer u.Run()
	var id string
	err = m.steps.exclusively(ctx, sb, func(ctx context.Context, sb *sandbox) (err error) {
		if sb.get().State == api.StateRunning {
			id, err = m.steps.captureAhead(ctx, &u, sb)
		}
		return err
	})
	if err != nil || id == "" {
		return 0, err
	}
	defer m.steps.room.disk.Refund(sb.id, id)
	if err := sb.owner.Publish(ctx); err != nil {
		return 0, err
	}
	record := sb.get()
	contents, err := m.uploader.saveVolumesOf(ctx, record, id, false)
	if err != nil {
		return 0, err
	}
	if sent, err = m.uploader.snapshots.Upload(ctx, record.Tenant, id, append(contents, basesOf(record)...)...); err != nil {
		return 0, err
	}
	crashpoint.Reach(crashpoint.UploadDone)
	err = m.steps.exclusively(ctx, sb, func(_ context.Context, sb *sandbox) error {
		next := sb.get().Clone()
		dropBase(&next.Store)
		next.Store.Base, next.Store.ParentBase = id, ""
		next.Store.Dropped = slices.DeleteFunc(next.Store.Dropped, func(other string) bool { return other == id })
		return m.steps.commit(sb, change{record: next})
	})
	if err == nil {
		u.Keep()
	}
	return sent, err
}

// captureAhead takes a snapshot, and saves it as dropped. u removes its folder.
func (l lifecycle) captureAhead(ctx context.Context, u *undo.Stack, sb *sandbox) (id string, err error) {
	next := sb.get().Clone()
	_, s, err := l.capture(ctx, u, sb, next, capture{patience: guestPatience, captured: crashpoint.CheckpointCaptured})
	if err != nil {
		return "", err
	}
	next.Store.Dropped = append(next.Store.Dropped, s.ID)
	return s.ID, l.commit(sb, change{record: next, committed: crashpoint.CheckpointCommitted})
}
