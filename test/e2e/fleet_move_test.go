package e2e

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
)

// A shorter lease would lapse on a busy machine.
const (
	testLease, testMargin = 9 * time.Second, 2 * time.Second
	shortLeases           = "[cluster]\nlease = \"9s\"\nlease_margin = \"2s\"\n"
)

// recovering opts in, and leaves the checkpoints to the test.
var recovering = api.Lifecycle{Recover: true, CheckpointIntervalSeconds: 3600}

// createOn makes a sandbox on a node, which the test then uses through m.
func (m *member) createOn(t testing.TB, on *member, lifecycle api.Lifecycle) (b box) {
	t.Helper()
	request := api.CreateRequest{Template: busybox, Placement: api.Placement{Node: on.id}, Lifecycle: lifecycle}
	return box{*whenAvailable(t, func() (*api.Sandbox, error) { return m.CreateSandbox(t.Context(), request) }), m.testNode, t}
}

// whenAvailable repeats a call for as long as the fleet says that it may yet work.
func whenAvailable[T any](t testing.TB, call func() (T, error)) (result T) {
	t.Helper()
	eventually(t, func() (err error) {
		if result, err = call(); err != nil && api.RetryOf(err) == api.RetryNever {
			t.Fatal(err)
		}
		return err
	})
	return result
}

// patiently is sh for a sandbox that may be standing still.
func (b box) patiently(script string) string {
	b.t.Helper()
	return whenAvailable(b.t, func() (*api.ExecResult, error) { return b.exec(api.ExecRequest{Shell: script}) }).Stdout
}

// awaitRecovery waits until a sandbox runs, having come back for the nth time.
func (b box) awaitRecovery(nth int) (s *api.Sandbox) {
	b.t.Helper()
	eventually(b.t, func() (err error) {
		if s, err = b.node.GetSandbox(b.t.Context(), b.ID); err == nil && (s.State != api.StateRunning || s.Recovered == nil || s.Recovered.Count < nth) {
			return fmt.Errorf("%s is %s on %s, and has recovered as %+v", b.ID, s.State, s.Node, s.Recovered)
		}
		return err
	})
	return s
}

// awaitHolding waits until a node has exactly these sandboxes, and so many VMs.
func (m *member) awaitHolding(t testing.TB, vms int, ids ...string) {
	t.Helper()
	eventually(t, func() error {
		var has []string
		for _, s := range must(m.OnNode(m.id).ListSandboxes(t.Context(), api.ListOptions{}))(t).Sandboxes {
			has = append(has, s.ID)
		}
		if running := len(m.vmPIDs()); running != vms || !slices.Equal(has, ids) {
			return fmt.Errorf("the node %s has %d VMs and %v, not %d and %v", m.name, running, has, vms, ids)
		}
		return nil
	})
}

// awaitObjects waits until the store has so many objects under a prefix.
func (f *testFleet) awaitObjects(t testing.TB, prefix string, count int) {
	t.Helper()
	eventually(t, func() error {
		if objects := must(f.objects.List(t.Context(), prefix))(t); len(objects) != count {
			return fmt.Errorf("under %s the store has %v, not %d objects", prefix, objects, count)
		}
		return nil
	})
}

// drain returns what became of each sandbox, and an error if any had to stay.
func (m *member) drain(t testing.TB, node *member) (events map[string]api.DrainEvent, stayed error) {
	events = map[string]api.DrainEvent{}
	err := m.Drain(t.Context(), node.id, func(e api.DrainEvent) {
		if events[e.Sandbox] = e; e.Error != nil {
			stayed = e.Error
		}
	})
	return events, cmp.Or(err, stayed)
}

// stage runs a subtest on which the next ones build.
func stage(t *testing.T, name string, run func(*testing.T)) {
	if !t.Run(name, run) {
		t.FailNow()
	}
}

// startCounter starts a process that counts in its memory. The returned function checks
// that the very same one has gone on from where it last was.
func (b box) startCounter() (wantCounting func()) {
	b.sh(`(i=0; while :; do i=$((i+1)); echo $i >>/run/count; sleep 0.5; done) >/dev/null 2>&1 &`)
	last := 0
	return func() {
		b.t.Helper()
		lines := must(strconv.Atoi(b.sh(`n=$(wc -l </run/count); until [ $(wc -l </run/count) -gt $n ]; do sleep 0.2; done
			awk '$1 != NR { exit 1 } END { print NR }' /run/count`)))(b.t)
		if lines <= last {
			b.t.Errorf("the counter is at %d, and was at %d", lines, last)
		}
		last = lines
	}
}

func TestFleetSandboxesOutliveTheirNode(t *testing.T) {
	f := startFleet(t, shortLeases)
	a, b, ctx := f.a, f.b, t.Context()
	resting := a.createOn(t, b, api.Lifecycle{})
	resting.startKeeper("rested")
	equal(t, "the durability of a pause", resting.pause(api.PauseRequest{}).Durability, api.DurabilityStored)

	stage(t, "a drain", func(t *testing.T) {
		counter := a.createOn(t, b, api.Lifecycle{})
		wantCounting := counter.startCounter()
		wantCounting()

		for _, m := range b.others() {
			check(t, m.Cordon(ctx, m.id))
		}
		events, err := a.drain(t, b)
		if e := events[counter.ID]; err == nil || e.Error == nil || e.State != api.StateRunning || e.Node != b.id {
			t.Fatalf("with nowhere to go, the drain gave %+v and %v", events, err)
		}
		wantText(t, events[counter.ID].Error.Detail, "could not move")
		equal(t, "the node", counter.get().Node, b.id)
		wantCounting()

		for _, m := range b.others() {
			check(t, m.Uncordon(ctx, m.id))
		}
		eventually(t, func() error {
			events, err = a.drain(t, b)
			return err
		})
		moved := counter.get()
		if moved.Node == b.id || moved.State != api.StateRunning || events[counter.ID].Node != moved.Node || moved.Recovered != nil {
			t.Errorf("the drain gave %+v, and the sandbox is %+v", events, moved)
		}
		equal(t, "what became of the paused one", events[resting.ID], api.DrainEvent{Sandbox: resting.ID, Node: b.id, State: api.StatePaused})
		wantCounting()
		b.awaitHolding(t, 0, resting.ID)
		counter.delete()
		check(t, b.Uncordon(ctx, b.id))
	})

	stage(t, "a death", func(t *testing.T) {
		resting, lost, opted := resting.in(t), a.createOn(t, b, api.Lifecycle{}), a.createOn(t, b, recovering)
		wantError(t, failure(a.UpdateSandbox(ctx, opted.ID, api.UpdateRequest{CheckpointIntervalSeconds: new(int64(0))})), api.CodeInvalidRequest, "recovers")
		opted.patiently("true")
		opted.startKeeper("kept")
		check(t, failure(a.UpdateSandbox(ctx, opted.ID, api.UpdateRequest{CheckpointIntervalSeconds: new(int64(1))})))
		eventually(t, func() error {
			if list := must(a.ListCheckpoints(ctx, opted.ID))(t); len(list) == 0 {
				return fmt.Errorf("%s has no rolling checkpoint", opted.ID)
			}
			return failure(a.UpdateSandbox(ctx, opted.ID, api.UpdateRequest{CheckpointIntervalSeconds: new(int64(3600))}))
		})
		var point api.Checkpoint
		eventually(t, func() error {
			list := must(a.ListCheckpoints(ctx, opted.ID))(t)
			if point = list[len(list)-1]; point.Durability != api.DurabilityStored {
				return fmt.Errorf("the checkpoint %s is not stored", point.ID)
			}
			return nil
		})
		opted.patiently(tellKeeper("forgotten"))
		f.awaitObjects(t, "tenants/default/owners/"+lost.ID, 1)
		cursor := must(a.ListSandboxes(ctx, api.ListOptions{}))(t).Cursor

		b.kill()
		killed := time.Now()
		back := opted.awaitRecovery(1)
		t.Logf("it was back %.0f s after the kill, with a lease of %v and a margin of %v", time.Since(killed).Seconds(), testLease, testMargin)
		if r := back.Recovered; back.Node == b.id || r.FromNode != b.id || r.Checkpoint != point.ID || !r.CheckpointAt.Equal(point.CreatedAt) || r.Count != 1 {
			t.Errorf("it came back on %s as %+v, and the checkpoint is %+v", back.Node, r, point)
		}
		equal(t, "its process's word", opted.patiently(askKeeper), "kept\n")
		for e, err := range a.Events(ctx, cursor, true) {
			if check(t, err); e.Type == api.EventRecovered {
				equal(t, "the event", e.Sandbox+" "+e.Checkpoint, opted.ID+" "+point.ID)
				break
			}
		}

		lost.await(api.StateUnavailable)
		wantError(t, failure(lost.exec(api.ExecRequest{Shell: "true"})), api.CodeSandboxUnavailable, b.id)
		states := map[string]api.State{}
		for _, s := range must(a.ListSandboxes(ctx, api.ListOptions{}))(t).Sandboxes {
			states[s.ID] += s.State
		}
		equal(t, "the listing", fmt.Sprint(states), fmt.Sprint(map[string]api.State{
			lost.ID: api.StateUnavailable, resting.ID: api.StatePaused, opted.ID: api.StateRunning,
		}))
		whenAvailable(t, func() (any, error) { return nil, a.DeleteSandbox(ctx, lost.ID) })
		lost.awaitGone()
		resting.resume()
		resting.expect(askKeeper, "rested")

		b.start(t)
		b.awaitHolding(t, 0)
		equal(t, "the node after the return", opted.get().Node, back.Node)
		opted.delete()
		resting.delete()
		f.awaitObjects(t, "holdings/", 0)
		f.awaitObjects(t, "sandboxes/", 0)
	})
}

func TestFleetRecoveryFollowsTheSandbox(t *testing.T) {
	longFleetTest(t)
	f := newFleet(t, shortLeases, shortLeases)
	f.start(t)
	f.a.bakeBusybox(t)
	a, b, ctx := f.a, f.b, t.Context()
	opted, stopsWithHost := a.createOn(t, b, recovering), asIfTheHostStops(t)
	opted.patiently("true")
	opted.startKeeper("early")

	stage(t, "a restart of the node loses nothing", func(t *testing.T) {
		check(t, a.Cordon(ctx, a.id)) // lest a slow restart count as a death
		b.restart(t)
		equal(t, "the word", opted.in(t).patiently(askKeeper), "early\n")
		equal(t, "the recovery", opted.in(t).get().Recovered, nil)
	})

	stage(t, "after a restart of the host, a rollback stands", func(t *testing.T) {
		opted := opted.in(t)
		early := opted.checkpoint(api.CheckpointRequest{})
		opted.patiently(tellKeeper("undone"))
		opted.checkpoint(api.CheckpointRequest{})
		whenAvailable(t, func() (*api.Sandbox, error) {
			return a.Rollback(ctx, opted.ID, api.RollbackRequest{Checkpoint: early.ID})
		})
		b.kill()
		b.start(t, stopsWithHost...)
		back := opted.awaitRecovery(1)
		equal(t, "where and whence", back.Node+" "+back.Recovered.Checkpoint, b.id+" "+early.ID)
		equal(t, "the word", opted.patiently(askKeeper), "early\n")
	})

	stage(t, "a move that meets an outage", func(t *testing.T) {
		proxy := f.store(t)
		plain := a.createOn(t, b, api.Lifecycle{})
		plain.startKeeper("kept")
		check(t, a.Uncordon(ctx, a.id))
		proxy.Down()
		events, err := b.drain(t, b)
		if e := events[plain.ID]; err == nil || e.Error == nil || e.Error.Code != api.CodeStoreUnavailable || e.State != api.StateRunning {
			t.Errorf("the drain gave %+v and %v", events, err)
		}
		plain.expect(askKeeper, "kept")
		proxy.Up()
		plain.delete()
	})

	stage(t, "a host that stops for good hands over its pause", func(t *testing.T) {
		opted := opted.in(t)
		opted.patiently(tellKeeper("last"))
		b.stop(syscall.SIGTERM)
		eventually(t, func() error {
			s, err := a.GetSandbox(ctx, opted.ID)
			if err == nil && (s.State != api.StateRunning || s.Node != a.id) {
				return fmt.Errorf("it is %s on %s", s.State, s.Node)
			}
			return err
		})
		equal(t, "the word", opted.patiently(askKeeper), "last\n")
		equal(t, "the recoveries", opted.get().Recovered.Count, 1)
	})
}

func TestOnlyAFleetRecovers(t *testing.T) {
	request := api.CreateRequest{Template: busybox, Lifecycle: recovering}
	wantError(t, failure(shared(t).CreateSandbox(t.Context(), request)), api.CodeNotInFleet, "--gossip")
}
