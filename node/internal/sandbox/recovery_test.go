package sandbox

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Whatever was done to it, a sandbox recovers from the snapshot that it last passed through.
func TestTheRecoveryPointIsOnTheSandboxsOwnPast(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	record := &state.Sandbox{Lifecycle: api.Lifecycle{Recover: true}}
	for step := range 500 {
		want := fmt.Sprint(step)
		switch kind := random.IntN(3); {
		case kind == 0 && step > 0:
			want = record.Checkpoints[random.IntN(len(record.Checkpoints))].ID
			undoAfter(record, want)
		case kind == 1:
			record.Pause = &state.Snapshot{ID: want, WithHost: true}
			keepPause(record)
		default:
			record.Checkpoints = append(record.Checkpoints, state.Checkpoint{Snapshot: state.Snapshot{ID: want}})
		}
		if got := record.RecoveryPoint(); got == nil || got.ID != want || got.WithHost || record.Pause != nil {
			t.Fatalf("after step %d the recovery point is %+v, want %s", step, got, want)
		}
	}
}
