package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/sandbox/launch"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A taker brings sandboxes to this node from the store.
type taker struct {
	recorder *recorder
	uploader *uploader
	taking   keylock.Set // by sandbox id
}

// A precondition says why a sandbox is not to be taken. It may change the record that this
// node will start from.
type precondition func(context.Context, stored) error

// operate runs f as the sandbox's only operation, taking the sandbox first if it is on offer.
func (t *taker) operate(ctx context.Context, tenant, id string, f func(context.Context, *sandbox) error) (*sandbox, error) {
	for {
		sb, err := t.findOrTake(ctx, tenant, id, t.ifOffered)
		if err == nil {
			err = sb.awaitMove(ctx)
		}
		if err != nil {
			return nil, err
		}
		if err := t.recorder.exclusively(ctx, sb, f); !errors.Is(err, errNotHere) {
			return sb, err
		}
	}
}

func (t *taker) findOrTake(ctx context.Context, tenant, id string, check precondition) (*sandbox, error) {
	sb, err := t.recorder.table.find(ctx, tenant, id)
	if !errors.Is(err, errNotHere) {
		return sb, err
	}
	unlock, err := t.taking.Lock(ctx, id)
	if err != nil {
		return nil, err
	}
	defer unlock()
	err = store.RetryConflicts(ctx, func() (err error) {
		if sb, err = t.recorder.table.find(ctx, tenant, id); errors.Is(err, errNotHere) {
			sb, err = t.take(ctx, tenant, id, check)
		}
		return err
	})
	return sb, err
}

func (t *taker) take(ctx context.Context, tenant, id string, check precondition) (sb *sandbox, err error) {
	r := t.recorder
	s, err := readStored(ctx, r.owner, tenant, id)
	if err == nil {
		err = check(ctx, s)
	}
	if former := r.table.get(id); err == nil && former != nil {
		err = t.uploader.sync(ctx, former) // the tombstone of an earlier stay
	}
	if err != nil {
		return nil, err
	}
	record := s.Sandbox
	err = r.owner.Take(ctx, keyOf(record), s.owner, record.Store.Status, func(status owner.Status) error {
		// Its former node may have had another retention, and another clock.
		record.Node, record.Sequence, record.RetainedFrom, record.Store.Status = r.db.NodeID, 0, r.now().UTC(), status
		sb = r.newSandbox(record)
		sb.mustRun = record.PausedWithHost() // its former node can no longer resume it
		err := r.insert([]*sandbox{sb}, api.Event{Type: api.EventMoved, Reason: "taken from the store"}, "")
		if err != nil {
			sb.end()
		}
		return err
	})
	if lease, ok := errors.AsType[*owner.LeaseError](err); ok {
		wait := int64(lease.Left/time.Second) + 1
		refusal := api.Errorf(api.CodeSandboxUnavailable, "the sandbox is on node %s, which does not answer but may still hold its lease; try again in %d s", lease.Node, wait)
		refusal.RetryAfterSeconds = wait
		return nil, refusal
	}
	return sb, err
}

// ifOffered allows the taking of a sandbox that the store has whole.
func (t *taker) ifOffered(_ context.Context, s stored) error {
	switch node := s.owner.Node; {
	case s.owner.Is(owner.Offered):
		return nil
	case !t.recorder.owner.IsOrphan(s.owner):
		return movedTo(node, "the sandbox is on node %s, which may have more of it than the store has; ask that node, or if it is lost, create a sandbox from a stored checkpoint", node)
	case mayRecover(s.Sandbox):
		return comingBack(node)
	default:
		return api.Errorf(api.CodeSandboxUnavailable, "the sandbox is on node %s, which does not answer; wait for that node, or delete the sandbox, after creating another from any stored checkpoint of it", node)
	}
}

// ifOfferedOrOrphan also allows the taking of a sandbox that no node answers for, once its
// owner's lease is over. It arrives as one that has failed.
func (t *taker) ifOfferedOrOrphan(ctx context.Context, s stored) error {
	if !t.recorder.owner.IsOrphan(s.owner) {
		return t.ifOffered(ctx, s)
	}
	markFailed(s.Sandbox, api.Failure{Reason: fmt.Sprintf("it was lost with node %s", s.owner.Node)}, t.recorder.now())
	return nil
}

// takeToResume takes a stored sandbox only once it is known to fit and its pause has been
// fetched. So a node that would refuse it leaves it with the one that has the local copy, and
// rivals cannot keep taking it from under each other's fetches. u lets go of the pause.
func (t *taker) takeToResume(ctx context.Context, u *undo.Stack, room *ticket, tenant, id string, request api.ResumeRequest) error {
	_, err := t.findOrTake(ctx, tenant, id, func(ctx context.Context, s stored) error {
		if err := t.ifOffered(ctx, s); err != nil {
			return err
		}
		record, err := lifecycle{recorder: t.recorder}.resumed(s.Sandbox, request)
		if err == nil {
			err = room.take(ctx, record, 1)
		}
		if err != nil {
			return err
		}
		from, err := t.recorder.launcher.OpenPause(ctx, u, launch.Want{Record: record, Boot: request.Boot, Borrow: true})
		if err != nil {
			// A rival that has run it since may have dropped the pause.
			if now, _ := t.recorder.owner.Read(ctx, tenant, id); now != nil && (now.Epoch != s.owner.Epoch || !now.Is(owner.Offered)) {
				return store.ErrConflict
			}
			return err
		}
		t.recorder.launcher.LoadAhead(u, tenant, from)
		return nil
	})
	return err
}

// ifNoVolumeIsLost is ifOfferedOrOrphan, but for an orphan that has no fence, and so may still be
// writing its volumes.
func (t *taker) ifNoVolumeIsLost(ctx context.Context, s stored) error {
	i := slices.IndexFunc(s.Sandbox.Mounts, state.Mount.Writes)
	if i >= 0 && !s.Sandbox.Recover && !s.Sandbox.Serves && t.recorder.owner.IsOrphan(s.owner) && s.owner.Node != t.recorder.db.NodeID {
		return api.Errorf(api.CodeSandboxUnavailable, "the sandbox's node, %s, does not answer, and may have more of the volume %s than was saved; "+
			"wait for the node, or give that up by `kiln volume release %[2]s`", s.owner.Node, s.Sandbox.Mounts[i].Volume)
	}
	return t.ifOfferedOrOrphan(ctx, s)
}
