package state

import (
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
)

func TestRestingMetersTakeTurnsAndLoseNothing(t *testing.T) {
	db, err := Open(filepath.Join(t.TempDir(), "kiln.db"))
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	start := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	now := start
	db.Now = func() time.Time { return now }
	records := []*Sandbox{{ID: "running", Tenant: DefaultTenant, State: api.StateRunning, Size: api.Size{CPUs: 1}}}
	for i := range 2*MaxRestingSealed + 7 {
		records = append(records, &Sandbox{ID: fmt.Sprint(i), Tenant: DefaultTenant, State: api.StatePaused, Pause: &Snapshot{Bytes: 1}})
	}
	if err := db.Save(records); err != nil {
		t.Fatal(err)
	}
	sealed := map[string]time.Duration{}
	for round := range 7 {
		now = now.Add(time.Minute)
		err := db.SealUsage(func(spans []Span) []Batch {
			if len(spans) != MaxRestingSealed+1 {
				t.Errorf("round %d sealed %d spans", round, len(spans))
			}
			for _, span := range spans {
				if !span.Start.Equal(start.Add(sealed[span.Sandbox])) {
					t.Errorf("a span of %s starts at %v, after %v were sealed", span.Sandbox, span.Start, sealed[span.Sandbox])
				}
				sealed[span.Sandbox] += span.End.Sub(span.Start)
			}
			return nil
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	for _, record := range records {
		if behind := now.Sub(start) - sealed[record.ID]; behind > 2*time.Minute || behind > 0 && record.State == api.StateRunning {
			t.Errorf("the %s sandbox %s is %v behind", record.State, record.ID, behind)
		}
	}
}
