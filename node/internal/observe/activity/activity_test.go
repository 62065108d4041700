package activity

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
)

var owner = Tenant{Name: "owner"}

func open(t *testing.T, dir string) *Recent {
	t.Helper()
	builds, err := OpenBuilds("node00", dir, slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	return New(builds)
}

func begin(t *testing.T, r *Recent, tenant, template string) *Build {
	t.Helper()
	b, err := r.Builds.Begin(tenant, template)
	if err != nil {
		t.Fatal(err)
	}
	return b
}

var succeeded = api.BuildEvent{Template: &api.Template{}}

func TestAFollowerGetsEachLineOnceAndThenTheEnd(t *testing.T) {
	const count = 1000
	b := begin(t, open(t, t.TempDir()), owner.Name, "web")
	go func() {
		for i := range count {
			b.Print(fmt.Sprint(i))
		}
		b.End(api.BuildEvent{Error: api.Errorf(api.CodeBuildFailed, "no")})
	}()
	seen := 0
	err := b.Send(t.Context(), true, func(e api.BuildEvent) bool {
		if seen < count && e.Log != fmt.Sprint(seen) || seen == count && e.Error == nil {
			t.Fatalf("event %d is %+v", seen, e)
		}
		seen++
		return true
	})
	if err != nil || seen != count+1 {
		t.Errorf("%d events, %v", seen, err)
	}
}

func TestAllThatIsKeptIsBounded(t *testing.T) {
	r := open(t, t.TempDir())
	running := begin(t, r, owner.Name, "long")
	for range maxStarts + 100 {
		r.Started(api.Sandbox{Tenant: owner.Name}, time.Second)
		begin(t, r, owner.Name, "short").End(succeeded)
		running.Print(strings.Repeat("x", 1000))
	}
	one := r.Of(owner)
	for _, a := range []api.Activity{one, Merge([]api.Activity{one, one})} {
		if len(a.Starts) != maxStarts || len(a.Builds) > maxEnded+2 || a.Builds[0].State != api.BuildRunning {
			t.Errorf("%d starts and %d builds, of which the first is %+v", len(a.Starts), len(a.Builds), a.Builds[0])
		}
	}
	if kept := len(r.Builds.all); kept > maxKept/minCost+1 {
		t.Errorf("%d builds are kept", kept)
	}
	var log strings.Builder
	_ = running.Send(t.Context(), false, func(e api.BuildEvent) bool {
		log.WriteString(e.Log)
		return true
	})
	if log.Len() > maxLog || !strings.Contains(log.String(), "no longer kept") {
		t.Errorf("the log has %d bytes, and starts %.60q", log.Len(), log.String())
	}
}

func TestOneTenantsStartsDoNotPushOutAnothers(t *testing.T) {
	r := open(t, t.TempDir())
	r.Started(api.Sandbox{Tenant: owner.Name}, time.Second)
	for range 2 * maxStarts {
		r.Started(api.Sandbox{Tenant: "noisy"}, time.Second)
	}
	if quiet, noisy := len(r.Of(owner).Starts), len(r.Of(Tenant{Name: "noisy"}).Starts); quiet != 1 || noisy != maxStarts-1 {
		t.Errorf("they have %d and %d starts", quiet, noisy)
	}
}

func TestNeitherAStrangerNorASuccessorSeesIt(t *testing.T) {
	r := open(t, t.TempDir())
	r.Started(api.Sandbox{Tenant: owner.Name, CreatedAt: time.Now()}, time.Second)
	id := begin(t, r, owner.Name, "web").record.ID
	for _, other := range []Tenant{{Name: "stranger"}, {Name: owner.Name, Since: time.Now().Add(time.Second)}} {
		if _, err := r.Builds.Find(other, id); err == nil || len(r.Of(other).Starts)+len(r.Of(other).Builds) > 0 {
			t.Errorf("%+v sees %+v", other, r.Of(other))
		}
	}
}

func TestAFloodOfBuildsLeavesAnotherTenantItsLogsAndAPlace(t *testing.T) {
	r := open(t, t.TempDir())
	quiet := begin(t, r, owner.Name, "quiet")
	quiet.End(succeeded)
	for range 2 * maxKept / maxLog {
		b := begin(t, r, "noisy", "loud")
		b.Print(strings.Repeat("x", maxLog-lineCost))
		b.End(succeeded)
	}
	if _, err := r.Builds.Find(owner, quiet.record.ID); err != nil {
		t.Error(err)
	}
	var err error
	for i := 0; err == nil && i < maxUnderWay; i++ {
		_, err = r.Builds.Begin("noisy", "endless")
	}
	if api.CodeOf(err) != api.CodeQuotaExceeded {
		t.Errorf("the flood ended with %v", err)
	}
	begin(t, r, owner.Name, "quiet")
}

func TestAKeptBuildOutlivesTheTrackerWithItsOffsets(t *testing.T) {
	dir := t.TempDir()
	b := begin(t, open(t, dir), owner.Name, "web")
	if err := b.Keep("alias", "the order"); err != nil {
		t.Fatal(err)
	}
	printed := 0
	for round := range 3 {
		for range 300 {
			b.Print(fmt.Sprint(printed, strings.Repeat(" ", 4<<10)))
			printed++
		}
		if round == 2 {
			b.End(succeeded)
		}
		f, err := os.OpenFile(b.path(), os.O_APPEND|os.O_WRONLY, 0)
		if err != nil {
			t.Fatal(err)
		}
		_, _ = f.WriteString(`{"time": "a torn li`)
		_ = f.Close()

		r := open(t, dir)
		if b, err = r.Builds.Find(owner, "alias"); err != nil {
			t.Fatal(err)
		}
		var order string
		missed, lines := b.Log().Read(printed-1, 10)
		if err := b.Order(&order); err != nil || order != "the order" || missed != 0 || len(lines) != 1 || strings.TrimSpace(lines[0].Text) != fmt.Sprint(printed-1) {
			t.Fatalf("round %d: the order is %q (%v), and the log ends with %.20v", round, order, err, lines)
		}
		if unfinished := len(r.Builds.Unfinished()) == 1; unfinished != (round < 2) {
			t.Errorf("round %d: unfinished is %v", round, unfinished)
		}
	}
	if info, err := os.Stat(b.path()); err != nil || info.Size() > 2*maxLog {
		t.Errorf("its file is %+v, %v", info, err)
	}
	if err := b.builds.Purge(t.Context(), owner.Name); err != nil || len(open(t, dir).Builds.all) > 0 {
		t.Errorf("it has outlived its tenant: %v", err)
	}
}

func TestADamagedRecordIsDroppedAndANewerOneRefused(t *testing.T) {
	for content, want := range map[string]string{`{"format": 1, "id`: "<nil>", `{"format": 2}`: "upgrade Kiln"} {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, strings.Repeat("a", 26)), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		if s, err := OpenBuilds("node00", dir, slog.New(slog.DiscardHandler)); !strings.Contains(fmt.Sprint(err), want) || len(s.all) > 0 {
			t.Errorf("%s: %v", content, err)
		}
	}
}
