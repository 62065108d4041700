package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

func keyOf(record *state.Sandbox) owner.Key {
	return owner.Key{Tenant: record.Tenant, ID: record.ID, Recover: record.Recover}
}

// content is what a sandbox's ownership record holds.
type content struct {
	Format  int            `json:"format"`
	Sandbox *state.Sandbox `json:"sandbox"`
	// Starting means that it is shown as running only because it is not on offer.
	Starting bool `json:"starting,omitempty"`
}

// encode shows a sandbox to other nodes, less the snapshots that the store lacks.
func encode(record *state.Sandbox, as owner.State) ([]byte, error) {
	if record.State == state.Deleted && record.Disks != "" {
		return nil, errors.New("its volumes are yet to be saved") // until then, none may take them for free
	}
	shown := record.Clone()
	shown.Disks = ""
	starting := as != owner.Offered && shown.State == api.StatePaused
	if starting {
		pauseToCheckpoint(shown) // so that it is not lost if this node now dies
		shown.State = api.StateRunning
	}
	shown.Checkpoints = slices.DeleteFunc(shown.Checkpoints, func(c state.Checkpoint) bool { return !c.Uploaded })
	for _, s := range shown.Snapshots() {
		s.Stored = true
	}
	return json.Marshal(content{state.Format, shown, starting})
}

// A stored is a sandbox as the store has it.
type stored struct {
	content
	owner *owner.Record
}

func readStored(ctx context.Context, node *owner.Node, tenant, id string) (s stored, err error) {
	if !ids.Valid(id) {
		return s, notFound(id)
	}
	switch s.owner, err = node.Read(ctx, tenant, id); {
	case errors.Is(err, store.ErrNotFound):
		return s, notFound(id)
	case err != nil:
		return s, fmt.Errorf("the sandbox is not on this node, and the store cannot say more: %w", err)
	case json.Unmarshal(s.owner.Record, &s.content) != nil || s.Sandbox == nil || s.Sandbox.ID != id || s.Sandbox.Tenant != tenant:
		return s, fmt.Errorf("%w: the ownership record of %s", chunkstore.ErrDamaged, id)
	case s.Format > state.Format:
		return s, movedTo(s.owner.Node, "node %s stored the sandbox in a newer format; upgrade this node", s.owner.Node)
	}
	s.Sandbox.Node = s.owner.Node
	return s, nil
}

func movedTo(node, format string, args ...any) error {
	return &owner.MovedError{Node: node, Detail: fmt.Sprintf(format, args...)}
}

func isMove(err error) bool {
	_, moved := errors.AsType[*owner.MovedError](err)
	return moved
}

// storePatience is how long a step waits for a store that it can do without.
const storePatience = 5 * time.Second

// publishChange puts a committed change in the store, before the caller is told of it. That
// must succeed if another node could go on from the stored record. Any other record can only
// be looked at, or have its checkpoints copied, and does not hold the caller up for long.
func publishChange(ctx context.Context, sb *sandbox) error {
	if !sb.owner.CanBeTaken() {
		ctx, cancel := context.WithTimeout(ctx, storePatience)
		defer cancel()
		if err := sb.owner.Publish(ctx); errors.Is(err, owner.ErrTaken) {
			return err
		}
	} else if err := sb.owner.Publish(ctx); err != nil {
		return fmt.Errorf("this node has made the change, and will keep trying to store it, but until then another node could undo it: %w", err)
	}
	return nil
}
