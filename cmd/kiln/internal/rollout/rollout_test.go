package rollout

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/bootslot/bootslottest"
)

var (
	old         = bootslot.Release{Version: "1", SnapshotFormat: "8", HostKernel: "6.12"}
	patch       = bootslot.Release{Version: "2", SnapshotFormat: "8", HostKernel: "6.12"}
	newFormat   = bootslot.Release{Version: "2", SnapshotFormat: "9", HostKernel: "6.12"}
	newKernel   = bootslot.Release{Version: "2", SnapshotFormat: "8", HostKernel: "6.18"}
	oldPlatform = platformOf(old)
)

func platformOf(r bootslot.Release) api.Platform {
	return api.Platform{VMM: "firecracker", Format: r.SnapshotFormat, HostKernel: r.HostKernel, Network: "tap"}
}

// A host is a stand-in for an appliance, which reboots in no time. test/appliance has real ones.
type host struct {
	api.ClusterNode
	running, staged bootslot.Release
	boots           int
	plain           bool // not an appliance
	failsTrial      bool
	forced          bool
}

// A fleet serves the API of hosts named a, b, c and so on, through a.
type fleet struct {
	*Update
	mu        sync.Mutex
	hosts     map[string]*host
	sandboxes map[string][]api.Sandbox // by tenant
	builds    []api.Template
	// calls holds each change as "NODE VERB".
	calls []string
	// hook is called before each call is served, without mu. Its error is the answer.
	hook func(call string) error
}

func newFleet(t *testing.T, size int, to bootslot.Release) *fleet {
	t.Parallel()
	f := &fleet{hosts: map[string]*host{}, hook: func(string) error { return nil }}
	for i := range size {
		id := string(rune('a' + i))
		f.hosts[id] = &host{ClusterNode: api.ClusterNode{ID: id, State: api.NodeReady}, running: old}
	}
	server := httptest.NewServer(f)
	t.Cleanup(server.Close)
	client, err := api.NewClient(server.URL, "key")
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	f.Update = &Update{Client: client, Bundle: filepath.Join(dir, "bundle"), AtOnce: 1, MarkDir: filepath.Join(dir, "marks"), Say: func(string) {}}
	if err := os.WriteFile(f.Bundle, bootslottest.New(t, old).Bundle(t, to, []byte("root")), 0o600); err != nil {
		t.Fatal(err)
	}
	return f
}

func (f *fleet) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	id, verb := r.Header.Get(api.NodeHeader), filepath.Base(r.URL.Path)
	if err := f.hook(id + " " + verb); err != nil {
		w.WriteHeader(http.StatusConflict)
		_ = json.NewEncoder(w).Encode(err)
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if r.Method == http.MethodPost {
		f.calls = append(f.calls, id+" "+verb)
	}
	answer := f.answer(f.hosts[id], verb, r)
	if _, failed := answer.(*api.Error); failed {
		w.WriteHeader(http.StatusConflict)
	}
	_ = json.NewEncoder(w).Encode(answer)
}

func (f *fleet) answer(h *host, verb string, r *http.Request) any {
	switch verb {
	case "cluster":
		c := api.Cluster{Self: "a"}
		for i := range len(f.hosts) {
			c.Nodes = append(c.Nodes, f.hosts[string(rune('a'+i))].ClusterNode)
		}
		return c
	case "node":
		return api.Node{Platform: platformOf(h.running)}
	case "host":
		if h.plain {
			return api.Errorf(api.CodeNotAppliance, "no appliance")
		}
		return h.describe()
	case "update":
		h.staged, _ = bootslot.Describe(r.Body)
		if h.forced = r.URL.Query().Get("force") == "true"; !h.staged.Restores(h.running) && len(f.sandboxes) > 0 && !h.forced {
			return api.Errorf(api.CodePlatformMismatch, "it would strand sandboxes")
		}
	case "reboot":
		before := h.describe()
		if h.boots++; !h.failsTrial {
			h.running = h.staged
		}
		h.staged = bootslot.Release{}
		return before
	case "cordon":
		h.State = api.NodeCordoned
	case "uncordon":
		h.State = api.NodeReady
	case "drain":
		return api.DrainEvent{Done: true}
	case "tenants":
		return map[string]any{"tenants": []api.Tenant{{Name: "acme"}, {Name: "default"}}}
	case "templates":
		return map[string]any{"templates": f.builds}
	case "checkpoints":
		return map[string]any{"checkpoints": []api.Checkpoint{{ID: "whole"}, {ID: "disk", DiskOnly: true}}}
	case "sandboxes": // one to a page
		all, page := f.sandboxes[r.Header.Get(api.TenantHeader)], r.URL.Query().Get("page")
		if len(page) >= len(all) {
			return api.SandboxList{}
		}
		return api.SandboxList{Sandboxes: all[len(page) : len(page)+1], NextPage: page + "x"}
	}
	return struct{}{}
}

func (h *host) describe() api.Host {
	described := api.Host{BootID: fmt.Sprint(h.boots), Running: api.Slot{Name: h.running.Version, Version: h.running.Version, State: api.SlotGood, Sentinel: h.running.Sentinel}}
	if h.staged.Version != "" {
		described.Other = api.Slot{Name: h.staged.Version, Version: h.staged.Version, State: api.SlotNext}
	}
	return described
}

func (f *fleet) run(ctx context.Context) error {
	p, err := f.Plan(ctx)
	if err != nil {
		return err
	}
	return f.Run(ctx, p)
}

// expect checks an outcome, and each host as in "1 2 2!", where ! is a cordon.
func (f *fleet) expect(t *testing.T, err error, wantErr, wantHosts string) {
	t.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	var hosts []string
	for i := range len(f.hosts) {
		h := f.hosts[string(rune('a'+i))]
		hosts = append(hosts, h.running.Version+map[api.NodeState]string{api.NodeCordoned: "!"}[h.State])
	}
	if got := strings.Join(hosts, " "); got != wantHosts || (err == nil) != (wantErr == "") || !strings.Contains(fmt.Sprint(err), wantErr) {
		t.Fatalf("got %q and %v, want %q and %q; the calls were %q", got, err, wantHosts, wantErr, f.calls)
	}
}

func TestTheOrderOfAnUpdate(t *testing.T) {
	f := newFleet(t, 3, patch)
	f.hosts["b"].Sandboxes, f.hosts["c"].Sandboxes = 9, 2
	f.expect(t, f.run(t.Context()), "", "2 2 2")
	var want []string
	for _, id := range []string{"c", "b", "a"} {
		for verb := range strings.FieldsSeq("update cordon drain reboot uncordon") {
			want = append(want, id+" "+verb)
		}
	}
	if f.expect(t, f.run(t.Context()), "", "2 2 2"); !slices.Equal(f.calls, want) {
		t.Errorf("two runs made the calls %q, want %q", f.calls, want)
	}
}

func TestAtMostSoManyAtOnce(t *testing.T) {
	f := newFleet(t, 8, patch)
	var (
		mu        sync.Mutex
		out, most = map[string]bool{}, map[string]int{}
		three     = make(chan struct{})
	)
	together := sync.OnceFunc(func() { close(three) })
	f.AtOnce, f.hook = 3, func(call string) error {
		id, verb, _ := strings.Cut(call, " ")
		mu.Lock()
		switch verb {
		case "update":
			out[id] = true
		case "uncordon":
			delete(out, id)
		}
		for id := range out {
			most[id] = max(most[id], len(out))
		}
		if len(out) == 3 {
			together()
		}
		mu.Unlock()
		if verb == "drain" && id != "b" {
			select {
			case <-three:
			case <-time.After(time.Minute):
			}
		}
		return nil
	}
	f.expect(t, f.run(t.Context()), "", "2 2 2 2 2 2 2 2")
	if most["b"] != 1 || most["a"] != 1 || most["c"] != 3 || max(most["d"], most["e"], most["f"], most["g"], most["h"]) != 3 {
		t.Errorf("the most hosts out beside each were %v; want the canary b and the entry a alone, and else up to 3", most)
	}
}

func TestAFailureStopsItAndItGoesOn(t *testing.T) {
	for verb, left := range map[string]string{"update": "1", "cordon": "1", "drain": "1!", "reboot": "1!", "uncordon": "2!"} {
		t.Run(verb, func(t *testing.T) {
			f := newFleet(t, 5, patch)
			f.hosts["e"].State = api.NodeCordoned // by the operator, so it must stay so
			failing := true
			f.hook = func(call string) error {
				if failing && call == "c "+verb {
					return api.Errorf(api.CodeUnauthorized, "a fault")
				}
				return nil
			}
			f.expect(t, f.run(t.Context()), "node c: ", "1 2 "+left+" 1 1!")
			failing = false
			f.expect(t, f.run(t.Context()), "", "2 2 2 2 2!")
			for id, h := range f.hosts {
				if h.boots != 1 {
					t.Errorf("%s has rebooted %d times", id, h.boots)
				}
			}
		})
	}
}

func TestABadCanaryHoldsTheRestBack(t *testing.T) {
	f := newFleet(t, 4, patch)
	f.AtOnce, f.hosts["b"].failsTrial = 10, true
	f.expect(t, f.run(t.Context()), "failed its trial", "1 1! 1 1")

	f.hosts["b"].State = api.NodeDown
	f.expect(t, f.run(t.Context()), "has not come back", "1 1 1 1")

	f.hosts["b"].State, f.hosts["b"].failsTrial, f.Soak = api.NodeCordoned, false, time.Hour
	f.Say = func(line string) {
		if strings.Contains(line, "watching") {
			f.mu.Lock()
			defer f.mu.Unlock()
			f.hosts["b"].boots++
		}
	}
	f.expect(t, f.run(t.Context()), "rebooted unasked", "1 2 1 1")

	f.Soak = time.Nanosecond
	f.expect(t, f.run(t.Context()), "", "2 2 2 2")
}

func TestHostsThatAreLeftOut(t *testing.T) {
	f := newFleet(t, 4, patch)
	f.hosts["b"].plain, f.hosts["c"].State, f.hosts["d"].Labels = true, api.NodeDown, map[string]string{"zone": "x"}
	f.Only.Node = "b"
	f.expect(t, f.run(t.Context()), "no appliance is among", "1 1 1 1")
	f.Only = api.Placement{Labels: map[string]string{"zone": "x"}}
	f.expect(t, f.run(t.Context()), "", "1 1 1 2")
	f.Only = api.Placement{}
	f.expect(t, f.run(t.Context()), "c is down", "2 1 1 2")
	if err := os.WriteFile(f.Bundle, []byte("a disk image"), 0o600); err != nil {
		t.Fatal(err)
	}
	f.expect(t, f.run(t.Context()), "not an update bundle", "2 1 1 2")
}

func TestATrialWithASentinelNeedsNoForceAndGetsNone(t *testing.T) {
	for name, to := range map[string]bootslot.Release{"patch": patch, "format": newFormat, "kernel": newKernel} {
		t.Run(name, func(t *testing.T) {
			to.Sentinel = true
			f := newFleet(t, 2, to)
			f.hosts["a"].running.Sentinel, f.hosts["b"].running.Sentinel = true, true
			f.sandboxes = map[string][]api.Sandbox{"acme": {{State: api.StatePaused, Platform: oldPlatform}}}
			if f.expect(t, f.run(t.Context()), "", "2 2"); f.hosts["a"].forced || f.hosts["b"].forced || !slices.Contains(f.calls, "a drain") {
				t.Errorf("a host was told to pass its trial in any case, or was not drained: %q", f.calls)
			}
		})
	}
}

func TestNoDrainWithNowhereToStay(t *testing.T) {
	for name, c := range map[string]struct {
		size int
		to   bootslot.Release
		flag bool
	}{"alone": {1, patch, false}, "another snapshot format": {3, newFormat, false}, "as asked": {3, patch, true}} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t, c.size, c.to)
			f.NoDrain, f.sandboxes = c.flag, map[string][]api.Sandbox{"acme": {{State: api.StatePaused, Platform: oldPlatform}}}
			f.expect(t, f.run(t.Context()), "", strings.TrimSpace(strings.Repeat("2 ", c.size)))
			if slices.Contains(f.calls, "a drain") || slices.Contains(f.calls, "b drain") {
				t.Errorf("the calls were %q", f.calls)
			}
		})
	}
}

func TestSnapshotsThatWouldBeStranded(t *testing.T) {
	f := newFleet(t, 3, newKernel)
	lostAlready := api.Platform{VMM: "firecracker", HostKernel: "5.10"}
	f.sandboxes = map[string][]api.Sandbox{
		"acme": {
			{ID: "s1", State: api.StateRunning, Platform: oldPlatform}, {ID: "s2", State: api.StatePaused, Platform: lostAlready},
			{ID: "s3", State: api.StatePaused, Platform: oldPlatform, DiskOnly: true},
		},
		"default": {{ID: "s4", State: api.StatePaused, Platform: oldPlatform}},
	}
	f.builds = []api.Template{{BuildID: "baked", Platform: oldPlatform}, {BuildID: "saved", Platform: oldPlatform, FromCheckpoint: true}}
	p, err := f.Plan(t.Context())
	if want := (Stranded{Running: 1, Paused: 1, Checkpoints: 3, Templates: 1}); err != nil || p.Stranded != want || f.calls != nil {
		t.Fatalf("got %+v, %v after the calls %q; want %+v and none", p, err, f.calls, want)
	}
	f.expect(t, f.run(t.Context()), "last compatible node: 6", "1 1 1")

	f.Only.Node = "b" // the others can still run them all
	f.expect(t, f.run(t.Context()), "", "1 2 1")
	f.Only.Node, f.Force = "", true
	f.expect(t, f.run(t.Context()), "", "2 2 2")
}

func TestASandboxMadeMeanwhileIsNotStranded(t *testing.T) {
	f := newFleet(t, 3, newKernel)
	f.hook = func(call string) error {
		f.mu.Lock()
		defer f.mu.Unlock()
		if call == "c uncordon" {
			f.sandboxes = map[string][]api.Sandbox{"acme": {{ID: "s", State: api.StateRunning, Platform: oldPlatform}}}
		}
		return nil
	}
	f.expect(t, f.run(t.Context()), "last compatible node: 2", "1 2 2")
}
