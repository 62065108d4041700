package expiry

import (
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
)

const day = 24 * time.Hour

func pausedAt(at time.Time) *state.Sandbox {
	return &state.Sandbox{State: api.StatePaused, ExpiresAt: state.Never, Pause: &state.Snapshot{Taken: at}}
}

func TestTheMostSpecificRetentionWins(t *testing.T) {
	for _, c := range []struct{ sandbox, tenant, node, want int64 }{
		{0, 0, 0, 0}, {0, 0, 30, 30}, {0, 60, 30, 60}, {90, 60, 30, 90}, {10, api.KeepForever, 0, 10},
		{0, api.KeepForever, 30, 0}, {api.KeepForever, 60, 30, 0},
	} {
		record := pausedAt(time.Now())
		record.RetentionSeconds = c.sandbox
		if d := (Policy{Retention: seconds(c.node)}).DeadlineOf(record, state.Tenant{RetentionSeconds: c.tenant}); d.length != seconds(c.want) {
			t.Errorf("%+v gives %v", c, d.length)
		}
	}
}

func TestWhatWaitsToRunHasNoRetention(t *testing.T) {
	withHost, lost := pausedAt(time.Now()), &state.Sandbox{State: api.StateFailed, LostOn: "dead"}
	withHost.Pause.WithHost = true
	for _, record := range []*state.Sandbox{withHost, lost} {
		if d := (Policy{Retention: day}).DeadlineOf(record, state.Tenant{}); d.length != 0 {
			t.Errorf("%+v is kept for %v", record, d.length)
		}
	}
}
