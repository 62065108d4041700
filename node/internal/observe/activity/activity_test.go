package activity

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
)

var owner = Tenant{Name: "owner"}

func TestAFollowerGetsEachLineOnceAndThenTheEnd(t *testing.T) {
	const count = 1000
	b := New("node00").Begin(owner.Name, "web")
	go func() {
		for i := range count {
			b.Log(fmt.Sprint(i))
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
	r := New("node00")
	running := r.Begin(owner.Name, "long")
	for range 3 * maxStarts {
		r.Started(api.Sandbox{Tenant: owner.Name}, time.Second)
		r.Begin(owner.Name, "short").End(api.BuildEvent{Template: &api.Template{}})
		running.Log(strings.Repeat("x", 1000))
	}
	one := r.Of(owner)
	for _, a := range []api.Activity{one, Merge([]api.Activity{one, one})} {
		if len(a.Starts) != maxStarts || len(a.Builds) > maxEnded+2 || a.Builds[0].State != api.BuildRunning {
			t.Errorf("%d starts and %d builds, of which the first is %+v", len(a.Starts), len(a.Builds), a.Builds[0])
		}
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
	r := New("node00")
	r.Started(api.Sandbox{Tenant: owner.Name}, time.Second)
	for range 2 * maxStarts {
		r.Started(api.Sandbox{Tenant: "noisy"}, time.Second)
	}
	if quiet, noisy := len(r.Of(owner).Starts), len(r.Of(Tenant{Name: "noisy"}).Starts); quiet != 1 || noisy != maxStarts-1 {
		t.Errorf("they have %d and %d starts", quiet, noisy)
	}
}

func TestNeitherAStrangerNorASuccessorSeesIt(t *testing.T) {
	r := New("node00")
	r.Started(api.Sandbox{Tenant: owner.Name, CreatedAt: time.Now()}, time.Second)
	id := r.Begin(owner.Name, "web").view.ID
	for _, other := range []Tenant{{Name: "stranger"}, {Name: owner.Name, Since: time.Now().Add(time.Second)}} {
		if _, err := r.Find(other, id); err == nil || len(r.Of(other).Starts)+len(r.Of(other).Builds) > 0 {
			t.Errorf("%+v sees %+v", other, r.Of(other))
		}
	}
}
