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
	record := &state.Sandbox{Sandbox: api.Sandbox{Lifecycle: api.Lifecycle{Recover: true}}}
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
		if got := recoveryPoint(record); got == nil || got.ID != want || got.WithHost || record.Pause != nil {
			t.Fatalf("after step %d the recovery point is %+v, want %s", step, got, want)
		}
	}
}

func TestEachNodeIsFirstForItsShareOfADeadNodesSandboxes(t *testing.T) {
	alive, first := map[string]bool{"aaaaaa": true, "bbbbbb": true, "cccccc": true, "dddddd": true}, map[string]int{}
	for i := range 1000 {
		taken := map[int]bool{}
		for node := range alive {
			r := rank(fmt.Sprint(i), node, alive)
			if taken[r] = true; r == 0 {
				first[node]++
			}
		}
		if len(taken) != len(alive) {
			t.Fatalf("the nodes share ranks: %v", taken)
		}
	}
	for node := range alive {
		if first[node] < 200 {
			t.Errorf("the shares are %v", first)
		}
	}
}
