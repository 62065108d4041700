package sandbox

import (
	"log/slog"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/sandbox/clock"
	"github.com/kilnvm/kiln/node/internal/sandbox/expiry"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

const day = 24 * time.Hour

func pausedAt(at time.Time) *state.Sandbox {
	return &state.Sandbox{State: api.StatePaused, ExpiresAt: state.Never, Pause: &state.Snapshot{Taken: at}}
}

func TestNothingIsDueByADoubtfulClock(t *testing.T) {
	db, err := state.Open(filepath.Join(t.TempDir(), "kiln.db"))
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	tenants, err := tenancy.Open(db)
	if err != nil {
		t.Fatal(err)
	}
	host, uptime := clock.Host{BootID: "one", Booted: time.Now()}, time.Duration(0)
	now := func() time.Time { return host.Booted.Add(uptime) }
	roomy := admission.Usage{Total: 1 << 40}
	log := slog.New(slog.DiscardHandler)
	gate := admission.New(admission.Policy{}, func() admission.Host { return admission.Host{Memory: roomy, Disk: roomy} })
	r := &recorder{db: db, table: newTable(), room: &room{gate: gate, tenants: tenants}, owner: owner.New(db.NodeID, nil, nil, log), tasks: &tasks{life: t.Context()}, now: now}
	policy := expiry.Policy{Retention: 30 * day, CheckpointRetention: 7 * day}
	steady := clock.Open(filepath.Join(t.TempDir(), "clock.json"), now, func() clock.Host { return host }, log)
	keeper, directory := &housekeeper{steps: lifecycle{recorder: r}, expiry: policy, clock: steady}, &Directory{recorder: r, expiry: policy, clock: steady}
	const keptWhole = 10
	timed := &state.Sandbox{Lifecycle: api.Lifecycle{TimeoutSeconds: 7200}}
	enter(timed, api.StateRunning, now())
	rolled := pausedAt(now())
	for i := range keptWhole + 1 {
		rolled.Checkpoints = append(rolled.Checkpoints, state.Checkpoint{Rolling: true, Snapshot: state.Snapshot{ID: string(rune('a' + i)), Taken: now().Add(time.Duration(i-keptWhole) * time.Hour)}})
	}
	for name, record := range map[string]*state.Sandbox{"old": pausedAt(now().Add(-31 * day)), "rolled": rolled, "timed": timed} {
		record.ID = name
		r.table.add(r.newSandbox(record))
	}
	want := func(when, due, warning string) {
		t.Helper()
		for name, sb := range r.table.byID {
			if got := keeper.due(sb) != nil; got != strings.Contains(due, name) {
				t.Errorf("%s, that something is due for %s is %t", when, name, got)
			}
		}
		if got := strings.Join(directory.Warnings(), ""); !strings.Contains(got, warning) || warning == "" && got != "" {
			t.Errorf("%s, the warning is %q", when, got)
		}
	}
	want("with no time daemon", "", "not synchronised")
	host.Booted, host.Synchronised = host.Booted.Add(400*day), true
	want("after a jump", "", "jumped")
	uptime += time.Hour
	want("once the clock has settled", "old", "")
	host.Synchronised, uptime = false, 2*time.Hour
	want("after two measured hours", "timed", "not synchronised")
}
