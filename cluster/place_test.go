package cluster

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/kilnvm/kiln/api"
)

// viewOf knows nodes that are ready unless they say otherwise.
func viewOf(t testing.TB, nodes ...modelNode) *view {
	t.Helper()
	v := newView(time.Now)
	for _, n := range nodes {
		if n.whole = 100; n.state == "" {
			n.state = Ready
		}
		if err := v.alive(n.id, netip.MustParseAddrPort("192.0.2.1:1"), n.measure()); err != nil {
			t.Fatal(err)
		}
	}
	return v
}

// order lists the nodes that are tried if all refuse.
func order(v *view, want Want) string {
	var ids []string
	want.Size = unit
	v.place(want, rand.New(rand.NewPCG(1, 1)).IntN, func([]string) {}, func(m Member) bool {
		ids = append(ids, m.ID)
		return true
	})
	return strings.Join(ids, " ")
}

func TestTheOrderOfCandidates(t *testing.T) {
	intel := api.Platform{VMM: "firecracker", Version: "1.16.1", Format: "8", CPU: strings.Repeat("x", 50) + "intel"}
	amd, patched := intel, intel
	amd.CPU, patched.Version = strings.Repeat("x", 50)+"amd", "1.16.2"
	nodes := []modelNode{
		{id: "empty", card: card{platform: intel, labels: map[string]string{"zone": "a", "gpu": ""}}},
		{id: "warm", reserved: 10, templates: []string{"t"}, card: card{platform: amd, labels: map[string]string{"zone": "a"}}},
		{id: "busy", reserved: 60, templates: []string{"t"}, card: card{platform: patched, labels: map[string]string{"zone": "b"}}},
		{id: "full", reserved: 100, templates: []string{"t"}},
		{id: "cordoned", card: card{state: Cordoned}}, {id: "future", card: card{state: "sleeping"}},
		{id: "left", card: card{leaving: 1}}, {id: "dead"},
	}
	for _, c := range []struct {
		want  Want
		order string
	}{
		{Want{}, "empty warm busy full"},
		{Want{Warm: "t"}, "warm empty busy full"},
		{Want{Prefer: "busy", Warm: "t"}, "busy warm empty full"},
		{Want{Prefer: "full"}, "empty warm busy full"},
		{Want{Prefer: "dead"}, "empty warm busy full"},
		{Want{Prefer: "busy", Not: []string{"busy", "empty"}}, "warm full"},
		{Want{Labels: map[string]string{"zone": "a"}}, "empty warm"},
		{Want{Labels: map[string]string{"zone": "a", "gpu": ""}}, "empty"},
		{Want{Labels: map[string]string{"zone": "c"}}, ""},
		{Want{Platform: &intel}, "empty busy"},
	} {
		v := viewOf(t, nodes...)
		v.gone("dead")
		if got := order(v, c.want); got != c.order {
			t.Errorf("%+v: got %q, want %q", c.want, got, c.order)
		}
		if slices.ContainsFunc(v.all, func(e *entry) bool { return e.sending != amount{} || e.sent != amount{} }) {
			t.Errorf("%+v: a refusal has left a count behind", c.want)
		}
	}
}

func TestTheLastRoomIsFound(t *testing.T) {
	nodes := make([]modelNode, 1000)
	for i := range nodes {
		nodes[i] = modelNode{id: fmt.Sprint("n", i), reserved: 100}
	}
	nodes[617].reserved = 99
	tried := strings.Fields(order(viewOf(t, nodes...), Want{}))
	if len(tried) != maxAttempts || tried[0] != "n617" || len(slices.Compact(slices.Sorted(slices.Values(tried)))) != maxAttempts {
		t.Errorf("tried %v, want n617 and then seven others", tried)
	}
}

func TestANodeThatStaysSilentComesLast(t *testing.T) {
	silent, well := modelNode{id: "silent"}, modelNode{id: "well", reserved: 50}
	v, now := viewOf(t, silent, well), time.Now()
	v.now = func() time.Time { return now }
	well.state, well.whole, well.stamp = Ready, 100, 5
	for _, want := range []string{"silent", "well"} {
		var first string
		v.place(Want{Size: unit}, rand.IntN, func([]string) { v.answered("well", well.measure()) }, func(m Member) bool {
			first = m.ID
			return false
		})
		if first != want {
			t.Errorf("%s comes first, want %s", first, want)
		}
		now = now.Add(2 * time.Second)
	}
}

func TestPlacementAsksForFiguresThatGossipHasNotBrought(t *testing.T) {
	t.Parallel()
	a := start(t, Config{ID: "a"})
	nodes := []*testNode{a}
	for _, id := range []string{"b", "c"} {
		nodes = append(nodes, start(t, Config{ID: id, Join: []string{a.config.Gossip}}, hurry, func(c *Cluster, _ *memberlist.Config) { c.timing.measure = time.Hour }))
	}
	for _, emptiest := range []*testNode{nodes[1], nodes[2], a, nodes[2]} {
		for _, n := range nodes {
			n.status.Store(&Status{State: Ready, Capacity: room(90, 100)})
		}
		emptiest.status.Store(&Status{State: Ready, Capacity: room(1, 100)})
		// On a busy machine a node may be thought dead for a moment.
		eventually(t, func() error {
			for m := range a.Place(t.Context(), Want{Size: unit}) {
				if m.ID == emptiest.ID() && m.Capacity == room(1, 100) {
					return nil
				}
				return fmt.Errorf("placed on %+v, want %s", m, emptiest.ID())
			}
			return fmt.Errorf("no candidate")
		})
	}
}

func BenchmarkPlace(b *testing.B) {
	nodes := make([]modelNode, 5000)
	for i := range nodes {
		nodes[i] = modelNode{id: fmt.Sprint("n", i), templates: []string{"t"}}
	}
	v := viewOf(b, nodes...)
	for name, template := range map[string]string{"all warm": "t", "none warm": "u"} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				v.place(Want{Warm: template}, rand.IntN, func([]string) {}, func(Member) bool { return false })
			}
		})
	}
}
