package sandbox

import (
	"context"
	"errors"

	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A Rescuer takes over the sandboxes that recover, from nodes that have died.
type Rescuer struct {
	// Labels are this node's, which must include those that a sandbox was placed by.
	Labels map[string]string

	taker *taker
}

var errNotForRescue = errors.New("the sandbox is not for this node to recover")

// Rescue takes a sandbox from a dead node and runs it, if it is meant to run and fits here.
// again says that a later call may do better.
func (r *Rescuer) Rescue(ctx context.Context, h owner.Holding) (again bool, err error) {
	err = unlessGone(r.rescue(ctx, h))
	if errors.Is(err, errNotForRescue) || isMove(err) { // or its node is back
		return false, nil
	}
	return err != nil && mayPass(err), err
}

func (r *Rescuer) rescue(ctx context.Context, h owner.Holding) error {
	steps := lifecycle{recorder: r.taker.recorder}
	if sb, err := steps.table.find(ctx, h.Tenant, h.ID); err == nil {
		if err := steps.recheck(ctx, sb); !errors.Is(err, errNotHere) {
			return err
		}
	}
	var room undo.Stack
	defer room.Run()
	sb, err := r.taker.findOrTake(ctx, h.Tenant, h.ID, func(ctx context.Context, s stored) error {
		room.Run() // that of an attempt which lost its race
		if s.owner.Epoch > h.Epoch+1 {
			steps.owner.DropHolding(h)
		}
		if s.owner.Node != h.Node && s.owner.Node != steps.db.NodeID || !r.fits(s.Sandbox) {
			return errNotForRescue
		}
		if err := r.taker.ifOfferedOrOrphan(ctx, s); err != nil {
			return err
		}
		if s.Sandbox.Pause == nil {
			s.Sandbox.LostOn = h.Node
		}
		return steps.room.admit(&room, s.Sandbox, 1)
	})
	if err != nil {
		return err
	}
	return steps.exclusively(ctx, sb, func(ctx context.Context, sb *sandbox) error { return steps.recover(ctx, sb, &room) })
}

// fits reports that a sandbox is meant to run, and could on this node.
func (r *Rescuer) fits(record *state.Sandbox) bool {
	from := record.Pause
	if mayRecover(record) {
		from = &record.RecoveryPoint().Snapshot
	} else if !record.PausedWithHost() {
		return false
	}
	for key, want := range record.NodeLabels {
		if value, has := r.Labels[key]; !has || value != want {
			return false
		}
	}
	return r.taker.recorder.launcher.CheckPlatform(from) == nil
}
