package e2e

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/ownertest"
)

// A chronicle records a fleet from outside: each ownership record as the store accepts it,
// and each beat that a guest sends to a server, with the node that it came through.
type chronicle struct {
	ownertest.History
	fleet *testFleet

	mu   sync.Mutex
	last map[string]ownertest.Act // by sandbox
}

const (
	beatHost, beatPort = "203.0.113.10", "9000"
	// beatDelay is the longest that a beat may take from its node to the record. It is
	// less than the lease, for which a taker waits.
	beatDelay = 3 * time.Second
)

// startBeating sends a count that lives in one process's memory, over a connection that
// stays open for as long as it can.
const startBeating = `name=$(hostname); (i=0; while :; do i=$((i+1)); echo $name $i; sleep 0.5; done |
	while :; do nc ` + beatHost + ` ` + beatPort + `; sleep 0.5; done) >/dev/null 2>&1 &`

func newChronicle(t testing.TB, f *testFleet) *chronicle {
	w := &chronicle{fleet: f, last: map[string]ownertest.Act{}}
	f.store(t).Witness(w.AddObject)
	nodes := map[string]string{}
	for _, m := range f.members {
		nodes[m.address.String()] = m.id
	}
	go acceptEach(f.listen(t, beatHost+":"+beatPort), func(conn net.Conn) {
		for lines := bufio.NewReader(conn); ; {
			line, err := lines.ReadString('\n')
			if err != nil {
				return
			}
			id, act := "", ownertest.Act{Node: nodes[conn.RemoteAddr().(*net.TCPAddr).IP.String()]}
			if _, err := fmt.Sscanln(line, &id, &act.Count); err == nil {
				w.mu.Lock()
				w.Add(id, time.Now().Add(-beatDelay), act)
				w.last[id] = act
				w.mu.Unlock()
			}
		}
	})
	return w
}

func (w *chronicle) lastBeat(b box) ownertest.Act {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.last[b.ID]
}

// awaitBeat waits for a new beat through a node, and returns its count.
func (w *chronicle) awaitBeat(t testing.TB, b box, on *member) (count int) {
	t.Helper()
	before := w.lastBeat(b)
	eventually(t, func() error {
		act := w.lastBeat(b)
		if count = act.Count; act == before || act.Node != on.id {
			return fmt.Errorf("%s does not beat on %s (%s); its last beat was %+v", b.ID, on.name, on.id, act)
		}
		return nil
	})
	return count
}

// owner returns the latest ownership record.
func (w *chronicle) owner(b box) (latest ownertest.Write) {
	for _, e := range w.Events(b.ID) {
		if write, ok := e.(ownertest.Write); ok && write.Counter > latest.Counter {
			latest = write
		}
	}
	return latest
}

func (w *chronicle) home(t testing.TB, b box) *member { return w.fleet.byID(t, w.owner(b).Node) }

// via returns the sandbox as it is used through a node.
func (b box) via(t testing.TB, m *member) box { return box{b.Sandbox, m.testNode, t} }

// pause stores a sandbox, and records that it did.
func (w *chronicle) pause(t testing.TB, b box) {
	t.Helper()
	home := w.home(t, b)
	count, began := w.awaitBeat(t, b, home), time.Now()
	paused := whenAvailable(t, func() (*api.Sandbox, error) { return home.Pause(t.Context(), b.ID, api.PauseRequest{}) })
	equal(t, "the durability", paused.Durability, api.DurabilityStored)
	w.Add(b.ID, began, ownertest.Stored{Count: count})
}

// resume has all the given nodes try to take a sandbox at once, and records each success.
func (w *chronicle) resume(t testing.TB, b box, nodes ...*member) {
	t.Helper()
	eventually(t, func() error {
		var racers sync.WaitGroup
		failures := make([]error, len(nodes))
		for i, m := range nodes {
			racers.Go(func() {
				began := time.Now()
				s, err := m.OnNode(m.id).Resume(t.Context(), b.ID, api.ResumeRequest{})
				if failures[i] = err; err == nil {
					w.Add(b.ID, began, ownertest.Act{Node: s.Node})
				} else if api.RetryOf(err) == api.RetryNever {
					t.Errorf("a resume through %s: %v", m.name, err)
				}
			})
		}
		if racers.Wait(); slices.Contains(failures, nil) || t.Failed() {
			return nil
		}
		return fmt.Errorf("no resume succeeded: %v", failures)
	})
}

// awaitDown waits until m takes the others for dead.
func (m *member) awaitDown(t testing.TB, others ...*member) {
	t.Helper()
	eventually(t, func() error {
		for _, n := range must(m.Cluster(t.Context()))(t).Nodes {
			if n.State != api.NodeDown && slices.ContainsFunc(others, func(o *member) bool { return o.id == n.ID }) {
				return fmt.Errorf("the node %s still sees %s", m.name, n.ID)
			}
		}
		return nil
	})
}

// standStill takes the store down, and waits until m has halted a sandbox that recovers. It
// makes no call to learn that, since one that is under way at the halt waits for the store.
func (m *member) standStill(t testing.TB) {
	t.Helper()
	halts := func() int { return strings.Count(m.log(), "the sandbox stands still until") }
	before := halts()
	m.fleet.store(t).Down()
	eventually(t, func() error {
		if halts() == before {
			return fmt.Errorf("the node %s has halted no sandbox", m.name)
		}
		return nil
	})
}

func TestFleetRunsNoSandboxTwice(t *testing.T) {
	if os.Getenv("KILN_TEST_LAB") != "" {
		longFleetTest(t) // which brings the S3 server
	}
	f := startFleet(t, shortLeases)
	w := newChronicle(t, f)
	plain, opted := f.a.createOn(t, f.a, api.Lifecycle{}), f.a.createOn(t, f.a, recovering)
	for _, b := range []box{plain, opted} {
		b.patiently(startBeating)
		f.awaitObjects(t, "tenants/default/owners/"+b.ID, 1)
	}
	opted.startKeeper("first")
	w.pause(t, opted)
	w.resume(t, opted, f.a)

	recoveries := 0
	// wantRecovery waits until another node runs the sandbox, and gives that copy a word.
	wantRecovery := func(t *testing.T, from *member, word string) {
		recoveries++
		b := opted.via(t, from.others()[0])
		back := b.awaitRecovery(recoveries)
		if recoveries = back.Recovered.Count; back.Node == from.id {
			t.Fatalf("it came back on %s", from.name)
		}
		w.awaitBeat(t, opted, f.byID(t, back.Node))
		b.patiently(tellKeeper(word))
	}
	// wantNoStaleCopy asks the former owner for the word that only the new copy has.
	wantNoStaleCopy := func(t *testing.T, former *member, word string) {
		equal(t, "the word, through the former owner", opted.via(t, former).patiently(askKeeper), word+"\n")
		if w.home(t, plain) == former {
			former.awaitHolding(t, 1, plain.ID)
		} else {
			former.awaitHolding(t, 0)
		}
	}
	step := func(name string, run func(*testing.T)) {
		stage(t, name, func(t *testing.T) {
			defer func() { check(t, w.Check()) }()
			run(t)
		})
		f.awaitMembers(t)
	}

	step("suspicion alone moves nothing", func(t *testing.T) {
		before, home := w.owner(opted), w.home(t, opted)
		home.cutFromPeers(t)
		for _, m := range home.others() {
			m.awaitDown(t, home)
		}
		time.Sleep(testLease + 3*testMargin)
		wantError(t, home.others()[0].DeleteSandbox(t.Context(), plain.ID), api.CodeSandboxUnavailable, "may still hold its lease")
		w.awaitBeat(t, opted, home)
		equal(t, "the epoch", w.owner(opted).Epoch, before.Epoch)
	})

	step("a node cut off from all", func(t *testing.T) {
		home := w.home(t, opted)
		w.pause(t, opted) // the recovery must not go back to the pause before
		w.resume(t, opted, home)
		w.awaitBeat(t, opted, home)
		heal := home.isolate(t)
		wantRecovery(t, home, "second")
		stale := opted.via(t, home)
		wantError(t, failure(stale.exec(api.ExecRequest{Shell: "true"})), api.CodeSandboxUnavailable)
		wantError(t, failure(home.Dial(t.Context(), opted.ID, 80)), api.CodeSandboxUnavailable)
		w.awaitBeat(t, plain, home)
		heal()
		wantNoStaleCopy(t, home, "second")
	})

	step("a frozen node", func(t *testing.T) {
		home := w.home(t, opted)
		w.awaitBeat(t, opted, home)
		thaw := sync.OnceFunc(home.freeze(t))
		defer thaw()
		wantRecovery(t, home, "third")
		time.Sleep(beatDelay) // so that no beat which the thaw lets out could pass for an old one
		thaw()
		wantNoStaleCopy(t, home, "third")
	})

	step("an outage of the store", func(t *testing.T) {
		before, home := w.owner(opted), w.home(t, opted)
		home.cli(t, "cluster", "prefetch", busybox) // a recovery needs no template, so its node may lack it
		b, underWay := opted.via(t, home), make(chan error, 1)
		go func() {
			underWay <- failure(b.exec(api.ExecRequest{Shell: "touch /run/began; until [ -e /run/end ]; do sleep 0.2; done"}))
		}()
		b.patiently("until [ -e /run/began ]; do sleep 0.2; done")
		home.standStill(t)
		wantError(t, failure(b.exec(api.ExecRequest{Shell: "true"})), api.CodeSandboxUnavailable, "stands still")
		f.a.createOn(t, f.a, api.Lifecycle{}).delete()
		plain.via(t, w.home(t, plain)).expect("echo works", "works")
		_, err := home.CreateSandbox(t.Context(), api.CreateRequest{Template: busybox, Placement: api.Placement{Node: home.id}, Lifecycle: recovering})
		wantError(t, err, api.CodeStoreUnavailable, "recover")

		// The others also take the node for dead, and are the first to get the store back.
		home.cutFromPeers(t)
		for _, m := range home.others() {
			m.awaitDown(t, home)
		}
		still := w.lastBeat(opted)
		time.Sleep(testLease + testMargin)
		equal(t, "the last beat", w.lastBeat(opted), still)
		f.store(t).Up()
		w.awaitBeat(t, opted, home)
		time.Sleep(testLease + testMargin)
		equal(t, "the epoch", w.owner(opted).Epoch, before.Epoch)
		equal(t, "the word", b.patiently(askKeeper), "third\n")
		equal(t, "the calls that ended with the outage", len(underWay), 0)
		b.patiently("touch /run/end")
		check(t, <-underWay)
	})

	step("racing resumes", func(t *testing.T) {
		for round := range rounds(2, 10) {
			for _, b := range []box{plain, opted} {
				racers := f.members
				if round%2 == 0 {
					racers = w.home(t, b).others()
				}
				w.pause(t, b)
				f.store(t).LoseReplies(round % 3)
				w.resume(t, b, racers...)
				w.awaitBeat(t, b, w.home(t, b))
			}
		}
	})

	for _, b := range []box{plain, opted} {
		t.Logf("%s: %d events, over %d epochs", b.ID, len(w.Events(b.ID)), w.owner(b).Epoch)
	}

	// The control: one beat from the wrong node spoils this very history.
	w.Add(opted.ID, time.Now(), ownertest.Act{Node: w.home(t, opted).others()[0].id})
	if w.Check() == nil {
		t.Error("the check passes a history in which a sandbox acts from two places")
	}
}
