package expiry

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/kilnvm/kiln/node/internal/state"
)

// Nine days of checkpoints, at each interval, thinned after each one.
func TestThinning(t *testing.T) {
	const week = 7 * 24 * time.Hour
	for _, interval := range []time.Duration{37 * time.Second, 5 * time.Minute, 3 * time.Hour} {
		start := time.Date(2030, 1, 1, 3, 21, 0, 0, time.UTC)
		kept, now := []state.Checkpoint{{Name: "named", Snapshot: state.Snapshot{ID: "named", Taken: start}}}, start
		for now.Sub(start) < 9*24*time.Hour {
			now = now.Add(interval)
			kept = append(kept, state.Checkpoint{Rolling: true, Snapshot: state.Snapshot{ID: fmt.Sprint(now), Taken: now}})
			doomed := (Policy{CheckpointRetention: week}).Thin(&state.Sandbox{Checkpoints: kept}, now.Sub)
			kept = slices.DeleteFunc(kept, func(c state.Checkpoint) bool { return slices.Contains(doomed, c.ID) })
			if len(kept) > 50 {
				t.Fatalf("every %v: %d checkpoints are kept", interval, len(kept))
			}
		}
		named, rolling := kept[0], kept[1:]
		if oldest := now.Sub(rolling[0].Taken); named.Name == "" || oldest > week || oldest < week-24*time.Hour {
			t.Errorf("every %v: the first is %+v, and the oldest rolling one is %v old", interval, named, oldest)
		}
		for i, c := range rolling[:len(rolling)-1] {
			allowed := interval
			if i < len(rolling)-keptWhole {
				allowed += spacing(now.Sub(c.Taken))
			}
			if gap := rolling[i+1].Taken.Sub(c.Taken); gap > allowed {
				t.Errorf("every %v: a gap of %v follows the checkpoint that is %v old", interval, gap, now.Sub(c.Taken))
			}
		}
	}
}

func TestTheNewestCheckpointsStayHoweverOld(t *testing.T) {
	record := &state.Sandbox{}
	for i := range keptWhole + 3 {
		// It was rolled back to the second.
		record.Checkpoints = append(record.Checkpoints, state.Checkpoint{Rolling: true, Undone: i > 1, Snapshot: state.Snapshot{ID: fmt.Sprint(i)}})
	}
	if doomed := (Policy{CheckpointRetention: time.Hour}).Thin(record, func(time.Time) time.Duration { return 1000 * time.Hour }); !slices.Equal(doomed, []string{"0", "2"}) {
		t.Errorf("%q are thinned out", doomed)
	}
}
