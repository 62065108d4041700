package decisions

import (
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
)

func open(t *testing.T, dir string, bound int64) *Log {
	t.Helper()
	l, err := Open(dir, bound)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(l.Close)
	return l
}

func add(t *testing.T, l *Log, d api.EgressDecision) {
	t.Helper()
	if err := l.Add(d); err != nil {
		t.Fatal(err)
	}
}

func ports(t *testing.T, l *Log, o api.EgressLogOptions) (all []uint16) {
	t.Helper()
	if err := l.Read(t.Context(), o, func(d api.EgressDecision) bool {
		all = append(all, d.Port)
		return true
	}); err != nil {
		t.Fatal(err)
	}
	return all
}

func TestSelection(t *testing.T) {
	l := open(t, t.TempDir(), 1<<20)
	add(t, l, api.EgressDecision{Port: 1, Tenant: "a", Sandbox: "s", Name: "a.test", Source: "[2001:db8::1]:4000", Allowed: true})
	add(t, l, api.EgressDecision{Port: 2, Tenant: "b", Sandbox: "t", Address: "192.0.2.1"})
	for o, want := range map[api.EgressLogOptions]uint16{
		{Tenant: "b"}: 2, {Sandbox: "s"}: 1, {Tenant: "b", Sandbox: "s"}: 0, {Host: "A.test."}: 1, {Host: "192.0.2.1"}: 2,
		{SourcePort: 4000}: 1, {Denied: true}: 2, {Since: time.Now().Add(time.Hour)}: 0, {Until: time.Now().Add(-time.Hour)}: 0,
	} {
		if got := append(ports(t, l, o), 0); got[0] != want || len(got) > 2 {
			t.Errorf("%+v selects %v, want %d", o, got, want)
		}
	}
}
