package sandbox

import (
	"log/slog"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/sandbox/clock"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

const day = 24 * time.Hour

func pausedAt(at time.Time) *state.Sandbox {
	return &state.Sandbox{Sandbox: api.Sandbox{State: api.StatePaused, ExpiresAt: state.Never}, Pause: &state.Snapshot{Taken: at}}
}

func TestTheMostSpecificRetentionWins(t *testing.T) {
	for _, c := range []struct{ sandbox, tenant, node, want int64 }{
		{0, 0, 0, 0}, {0, 0, 30, 30}, {0, 60, 30, 60}, {90, 60, 30, 90}, {10, api.KeepForever, 0, 10},
		{0, api.KeepForever, 30, 0}, {api.KeepForever, 60, 30, 0},
	} {
		record := pausedAt(time.Now())
		record.RetentionSeconds = c.sandbox
		if d := deadlineOf(record, state.Tenant{RetentionSeconds: c.tenant}, seconds(c.node)); d.length != seconds(c.want) {
			t.Errorf("%+v gives %v", c, d.length)
		}
	}
}

func TestWhatWaitsToRunHasNoRetention(t *testing.T) {
	withHost, lost := pausedAt(time.Now()), &state.Sandbox{Sandbox: api.Sandbox{State: api.StateFailed}, LostOn: "dead"}
	withHost.Pause.WithHost = true
	for _, record := range []*state.Sandbox{withHost, lost} {
		if d := deadlineOf(record, state.Tenant{}, day); d.length != 0 {
			t.Errorf("%+v is kept for %v", record, d.length)
		}
	}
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
	m := &Manager{sandboxes: map[string]*sandbox{}, Config: Config{
		DB: db, Tenants: tenants, Now: now, Retention: 30 * day, CheckpointRetention: 7 * day,
		Gate:  admission.New(admission.Policy{}, func() admission.Host { return admission.Host{Memory: roomy, Disk: roomy} }),
		Clock: clock.Open(filepath.Join(t.TempDir(), "clock.json"), now, func() clock.Host { return host }, slog.New(slog.DiscardHandler)),
	}}
	timed := &state.Sandbox{Sandbox: api.Sandbox{Lifecycle: api.Lifecycle{TimeoutSeconds: 7200}}}
	m.enter(timed, api.StateRunning)
	rolled := pausedAt(now())
	for i := range keptWhole + 1 {
		rolled.Checkpoints = append(rolled.Checkpoints, state.Checkpoint{Rolling: true, Snapshot: state.Snapshot{ID: string(rune('a' + i)), Taken: now().Add(time.Duration(i-keptWhole) * time.Hour)}})
	}
	for name, record := range map[string]*state.Sandbox{"old": pausedAt(now().Add(-31 * day)), "rolled": rolled, "timed": timed} {
		m.sandboxes[name] = &sandbox{record: record}
	}
	want := func(when, due, warning string) {
		t.Helper()
		for name, sb := range m.sandboxes {
			if got := m.due(sb) != nil; got != strings.Contains(due, name) {
				t.Errorf("%s, that something is due for %s is %t", when, name, got)
			}
		}
		if got := strings.Join(m.Warnings(), ""); !strings.Contains(got, warning) || warning == "" && got != "" {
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
