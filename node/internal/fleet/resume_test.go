package fleet

import (
	"sync"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/node/internal/fleet/rpc"
)

func TestWhereAStoredSandboxResumes(t *testing.T) {
	w := newWorld(t, 3)
	a, b, c := w.nodes[0], w.nodes[1], w.nodes[2]
	id := a.create(t).ID
	resume := func(through *node) (api.Sandbox, error) {
		w.pause(id)
		return through.Resume(t.Context(), tenant, id, api.ResumeRequest{})
	}
	equal(t, "where it is", must(resume(a))(t).Node, a.self)
	a.refuseWith(api.CodeMemoryPressure)
	b.refuseWith(api.CodePlatformMismatch)
	equal(t, "if that node is full", must(resume(a))(t).Node, c.self)
	check(t, c.Cordon())
	equal(t, "if it is cordoned and no other will do", must(resume(c))(t).Node, c.self)
	b.refuse.Store(nil)
	equal(t, "if it is cordoned", must(resume(c))(t).Node, b.self)

	b.refuseWith(api.CodeNoCapacity)
	wantError(t, failure(resume(b)), api.CodeNoCapacity, api.RetryHere)
	b.stop()
	a.refuse.Store(nil)
	w.settle()
	equal(t, "if it is down", must(resume(c))(t).Node, a.self)
}

func TestTrafficWakesTheSandboxOfANodeThatIsDown(t *testing.T) {
	w := newWorld(t, 3)
	a, b, c := w.nodes[0], w.nodes[1], w.nodes[2]
	id := must(a.Create(t.Context(), tenant, api.CreateRequest{Placement: api.Placement{Node: b.self}, Lifecycle: api.Lifecycle{AutoResume: true}}))(t).ID
	w.pause(id)
	b.stop()
	check(t, a.Cordon())
	w.settle()
	a.reach(t, id, "Test-Tenant", "", "Test-Token", "wrong")
	equal(t, "starts for a wrong token", a.starts.Load()+c.starts.Load(), 0)
	equal(t, "the node", a.reach(t, id, "Test-Tenant", "", "Test-Token", "right"), c.self)
}

func TestACordonOutlastsARestart(t *testing.T) {
	w := newWorld(t, 2)
	a, b := w.nodes[0], w.nodes[1]
	restarted := func() cluster.State {
		config := b.Config
		config.Peers = rpc.New()
		return must(New(config))(t).State()
	}
	check(t, b.Cordon())
	// Gossip has not told a yet.
	for range 10 {
		equal(t, "the node", must(a.Create(t.Context(), tenant, api.CreateRequest{}))(t).Node, a.self)
	}
	wantError(t, failure(a.Create(t.Context(), tenant, api.CreateRequest{Placement: api.Placement{Node: b.self}})), api.CodeNodeCordoned, api.RetryElsewhere)
	equal(t, "after a restart", restarted(), cluster.Cordoned)
	check(t, b.Uncordon())
	check(t, b.Uncordon())
	equal(t, "once uncordoned", restarted(), cluster.Ready)
}

func TestADrainTakesInACreateThatWasUnderWay(t *testing.T) {
	w := newWorld(t, 2)
	a, b := w.nodes[0], w.nodes[1]
	tied := must(a.Create(t.Context(), tenant, api.CreateRequest{Placement: on("a")}))(t)
	starting, finish := make(chan bool), make(chan bool)
	a.refuse.Store(new(func() error {
		close(starting)
		<-finish
		return nil
	}))
	var work sync.WaitGroup
	var late api.Sandbox
	work.Go(func() {
		late, _ = a.Create(t.Context(), tenant, api.CreateRequest{Placement: api.Placement{Node: a.self}})
	})
	<-starting
	events := map[string]api.DrainEvent{}
	drain := func() error { return a.Drain(t.Context(), func(e api.DrainEvent) { events[e.Sandbox] = e }) }
	begin := func(want api.Code) {
		work.Go(func() { equal(t, "the drain's error", api.CodeOf(drain()), want) })
		eventually(t, "the drain", func() bool { return a.State() == cluster.Draining })
	}

	begin(api.CodeInterrupted)
	wantError(t, drain(), api.CodeHostBusy, api.RetryHere)
	check(t, a.Uncordon())
	eventually(t, "its end", func() bool {
		check(t, a.Cordon())
		return a.State() == cluster.Cordoned
	})
	begin(api.CodeNodeNotFound) // since one sandbox is tied to the node by a label
	close(finish)
	work.Wait()
	equal(t, "the late one", events[late.ID], api.DrainEvent{Sandbox: late.ID, Node: b.self, State: api.StateRunning})
	wantError(t, events[tied.ID].Error, api.CodeNodeNotFound, api.RetryNever)
	w.delete(tied.ID)
	check(t, drain())
	equal(t, "the state afterwards", a.State(), cluster.Cordoned)
}

func TestPrefetchReportsEachNode(t *testing.T) {
	w := newWorld(t, 3)
	a, b, c := w.nodes[0], w.nodes[1], w.nodes[2]
	b.refuseWith(api.CodeDiskPressure)
	check(t, c.Cordon())
	w.settle()
	outcomes := func(p api.Placement) map[string]string {
		byNode := map[string]string{}
		for _, n := range must(a.Prefetch(t.Context(), tenant, api.PrefetchRequest{Placement: p}))(t) {
			if byNode[n.Node] = n.BuildID; n.Error != nil {
				byNode[n.Node] = string(n.Error.Code)
			}
		}
		return byNode
	}
	equal(t, "all that are ready", outcomes(api.Placement{}), map[string]string{a.self: "build", b.self: "disk_pressure"})
	equal(t, "by a label", outcomes(on("a")), map[string]string{a.self: "build"})
	equal(t, "a cordoned one by its id", outcomes(api.Placement{Node: c.self}), map[string]string{c.self: "build"})
	wantError(t, failure(a.Prefetch(t.Context(), tenant, api.PrefetchRequest{Placement: on("z")})), api.CodeNodeNotFound, api.RetryNever)
}
