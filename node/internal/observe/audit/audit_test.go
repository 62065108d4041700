package audit

import (
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
)

func open(t *testing.T, reads bool) *Trail {
	trail, err := Open(t.TempDir(), 1<<20, reads, slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(trail.Close)
	return trail
}

func count(t *testing.T, trail *Trail, o api.AuditOptions) (kept, omitted int64) {
	if err := trail.Read(t.Context(), o, func(e api.AuditEntry) bool {
		kept, omitted = kept+1, omitted+e.Omitted
		return true
	}); err != nil {
		t.Fatal(err)
	}
	return kept, omitted
}

func TestReadsAreKeptIfRefusedOrAskedFor(t *testing.T) {
	for reads, want := range map[bool]int64{false: 1, true: 2} {
		trail := open(t, reads)
		trail.Record(t.Context(), api.AuditEntry{Key: "k", Status: 200}, true)
		trail.Record(t.Context(), api.AuditEntry{Key: "k", Status: 403}, true)
		if kept, _ := count(t, trail, api.AuditOptions{}); kept != want {
			t.Errorf("with reads %v, %d calls are kept, want %d", reads, kept, want)
		}
	}
}

func TestCallsWithNoKeyCannotPushOthersOut(t *testing.T) {
	const flood = 50_000
	trail := open(t, false)
	trail.Record(t.Context(), api.AuditEntry{Key: "k", Status: 201}, false)
	for range flood {
		trail.Record(t.Context(), api.AuditEntry{Status: 401}, false)
	}
	trail.Record(t.Context(), api.AuditEntry{Key: "k", Status: 204}, false)
	if kept, _ := count(t, trail, api.AuditOptions{Key: "k"}); kept != 2 {
		t.Errorf("%d of the key's 2 calls are kept", kept)
	}
	if kept, omitted := count(t, trail, api.AuditOptions{}); kept+omitted != flood+2 {
		t.Errorf("%d calls are kept and %d counted, of %d", kept, omitted, flood+2)
	}
}

func TestCallsToPortsCannotPushOthersOut(t *testing.T) {
	trail := open(t, false)
	trail.Record(t.Context(), api.AuditEntry{Key: "k"}, false)
	for range 50_000 {
		trail.Record(t.Context(), api.AuditEntry{Key: api.KeySandboxToken, Port: api.AgentPort}, false)
	}
	if kept, _ := count(t, trail, api.AuditOptions{Key: "k"}); kept != 1 {
		t.Error("the key's call is gone")
	}
}

func TestCallsToPortsAreReadAmongTheOthers(t *testing.T) {
	trail := open(t, false)
	for i, port := range []int{api.AgentPort, 0, 0, api.AgentPort, 0, api.InterpreterPort, api.AgentPort} {
		trail.Record(t.Context(), api.AuditEntry{Time: time.Unix(int64(i), 0), Key: "k", Port: port, Status: i}, false)
	}
	var order []int
	err := trail.Read(t.Context(), api.AuditOptions{}, func(e api.AuditEntry) bool {
		order = append(order, e.Status)
		return true
	})
	if err != nil || !slices.Equal(order, []int{0, 1, 2, 3, 4, 5, 6}) {
		t.Errorf("the order is %v: %v", order, err)
	}
}
