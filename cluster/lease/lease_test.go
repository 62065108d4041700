package lease

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/test/ownertest"
)

// The clock in these tests is synctest's, so an hour takes a moment.
const duration, margin = 30 * time.Second, 10 * time.Second

// A fleet is nodes with real leases, on a store in memory.
type fleet struct {
	t       *testing.T
	life    context.Context
	work    sync.WaitGroup
	history ownertest.History

	mu      sync.Mutex
	random  *rand.Rand
	objects map[string]string // which are their own versions
}

func simulate(t *testing.T, seed uint64, run func(*fleet)) {
	synctest.Test(t, func(t *testing.T) {
		life, end := context.WithCancel(t.Context())
		f := &fleet{t: t, life: life, random: rand.New(rand.NewPCG(seed, 0)), objects: map[string]string{}}
		defer f.work.Wait()
		defer end()
		run(f)
	})
}

func (f *fleet) upTo(most time.Duration) time.Duration {
	f.mu.Lock()
	defer f.mu.Unlock()
	return time.Duration(f.random.Int64N(int64(most)))
}

func (f *fleet) oneIn(n int) bool { return f.upTo(time.Duration(n)) == 0 }

// A node is also its own link to the store, and has the faults of that.
type node struct {
	store.Store
	*Lease
	fleet *fleet
	id    string
	stop  context.CancelFunc

	cut, flaky  atomic.Bool
	frozenUntil atomic.Int64
}

// start runs a node whose clock has its own origin, and runs at the given rate.
func (f *fleet) start(id string, rate float64, margin time.Duration) *node {
	n := &node{fleet: f, id: id}
	n.Lease = New(Config{Store: n, Node: id, Duration: duration, Margin: margin, Log: slog.New(slog.DiscardHandler)})
	origin := time.Now().Add(-time.Second - f.upTo(1000*time.Hour))
	n.now = func() time.Duration { return time.Duration(float64(time.Since(origin)) * rate) }
	var life context.Context
	life, n.stop = context.WithCancel(f.life)
	f.work.Go(func() { n.Run(life) })
	return n
}

func (n *node) awaitThaw() { time.Sleep(time.Until(time.Unix(0, n.frozenUntil.Load()))) }

// call may freeze on either side of its effect. A flaky one may lose its answer, or take
// effect long after it has failed.
func (n *node) call(effect func() error) error {
	f := n.fleet
	locked := func() error {
		f.mu.Lock()
		defer f.mu.Unlock()
		return effect()
	}
	n.awaitThaw()
	defer n.awaitThaw()
	latency := 50 * time.Millisecond
	if n.flaky.Load() {
		latency = 4 * time.Second
	}
	time.Sleep(f.upTo(latency))
	defer time.Sleep(f.upTo(latency))
	switch {
	case n.cut.Load():
	case n.flaky.Load() && f.oneIn(3):
		f.work.Go(func() {
			time.Sleep(f.upTo(1 + f.upTo(3*duration)))
			_ = locked()
		})
	default:
		return locked()
	}
	return store.ErrUnavailable
}

func (n *node) Get(_ context.Context, key string) ([]byte, store.Version, error) {
	var content string
	err := n.call(func() error {
		if content = n.fleet.objects[key]; content == "" {
			return store.ErrNotFound
		}
		return nil
	})
	if err != nil {
		return nil, store.Absent, err
	}
	return []byte(content), store.Version(content), nil
}

func (n *node) PutIf(_ context.Context, key string, data []byte, from store.Version) (store.Version, error) {
	return store.Version(data), n.call(func() error {
		if n.fleet.objects[key] != string(from) {
			return store.ErrConflict
		}
		n.fleet.objects[key] = string(data)
		n.fleet.history.AddObject(key, data, time.Now())
		return nil
	})
}

// contend treats one sandbox as a node's manager does, under the worst gossip: that which
// suspects every node all the time.
func (n *node) contend(id string) {
	ctx, records := n.fleet.life, chunkstore.New(n, nil)
	var epoch, open atomic.Uint64 // of its copy, and the term in which that may act
	n.fleet.work.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(3 * time.Second) {
			n.awaitThaw()
			if term, held := n.Held(); held && open.Load() == term {
				n.fleet.history.Add(id, time.Now(), ownertest.Act{Node: n.id})
			}
		}
	})
	for ; ctx.Err() == nil; time.Sleep(n.fleet.upTo(4 * time.Second)) {
		term, held := n.Held()
		if !held || open.Load() == term {
			continue
		}
		owner, err := records.Owner(ctx, "tenant", id)
		if errors.Is(err, store.ErrNotFound) {
			owner = &chunkstore.Ownership{Tenant: "tenant", Node: n.id, State: "running"}
		} else if err != nil {
			continue
		}
		if owner.Node != n.id {
			if ended, _, err := n.Outwait(ctx, owner.Node); err != nil || ended == 0 || ended < owner.Term {
				continue
			}
		}
		if owner.Node != n.id || owner.Epoch != epoch.Load() || owner.Epoch == 0 {
			owner.Node, owner.Epoch = n.id, owner.Epoch+1
		}
		owner.Term, _ = n.Held()
		if records.SetOwner(ctx, id, owner) == nil {
			epoch.Store(owner.Epoch)
			open.Store(owner.Term)
		}
	}
}

// storm has three nodes contend through an hour of faults, and returns how often the
// sandbox changed hands.
func (f *fleet) storm(margin time.Duration) (takes int) {
	var nodes []*node
	for i, rate := range []float64{0.9, 1, 1.1} {
		n := f.start(fmt.Sprint("node", i), rate, margin)
		f.work.Go(func() { n.contend("sandbox") })
		nodes = append(nodes, n)
	}
	for end := time.Now().Add(time.Hour); time.Now().Before(end); time.Sleep(f.upTo(2 * duration)) {
		n := nodes[f.upTo(3)]
		switch f.upTo(6) {
		case 0:
			n.frozenUntil.Store(time.Now().Add(f.upTo(4 * duration)).UnixNano())
		case 1:
			n.cut.Store(true)
		case 2:
			n.flaky.Store(true)
		case 3:
			for _, n := range nodes {
				n.cut.Store(true)
			}
			time.Sleep(f.upTo(4 * duration))
			fallthrough
		default:
			for _, n := range nodes {
				n.cut.Store(false)
				n.flaky.Store(n.flaky.Load() && f.oneIn(2))
			}
		}
	}
	for _, e := range f.history.Events("sandbox") {
		if w, ok := e.(ownertest.Write); ok {
			takes = int(w.Epoch) - 1
		}
	}
	return takes
}

const seeds = 20

func TestOneNodeActsAtATime(t *testing.T) {
	takes := 0
	for seed := range uint64(seeds) {
		simulate(t, seed, func(f *fleet) {
			takes += f.storm(margin)
			if err := f.history.Check(); err != nil {
				f.t.Errorf("seed %d: %v", seed, err)
			}
		})
	}
	if t.Logf("the sandbox changed hands %d times", takes); takes < seeds {
		t.Error("that is too few to show anything")
	}
}

// This is the control of the test above.
func TestATakerThatDoesNotWaitIsCaught(t *testing.T) {
	for seed, caught := uint64(0), false; !caught; seed++ {
		if seed == seeds {
			t.Fatal("every history passed")
		}
		simulate(t, seed, func(f *fleet) {
			f.storm(-duration / 2)
			caught = f.history.Check() != nil
		})
	}
}

// outwait looks each second, and returns the term that ended and when, or 0 after limit.
func (n *node) outwait(other string, limit time.Duration) (ended uint64, after time.Duration) {
	began := time.Now()
	for ; ended == 0 && time.Since(began) < limit; time.Sleep(time.Second) {
		ended, _, _ = n.Outwait(n.fleet.life, other)
	}
	return ended, time.Since(began)
}

func TestASilentNodeIsWaitedOutAndReturnsInANewTerm(t *testing.T) {
	simulate(t, 0, func(f *fleet) {
		t, a, b := f.t, f.start("a", 1, margin), f.start("b", 1, margin)
		if ended, _ := b.outwait("a", time.Hour); ended != 0 {
			t.Fatal("a lease that is renewed was ended")
		}
		a.cut.Store(true)
		if ended, after := b.outwait("a", time.Hour); ended != 1 || after < duration+margin-a.Period() || after > duration+margin+5*time.Second {
			t.Errorf("the term %d ended after %v", ended, after)
		}
		if _, held := a.Held(); held {
			t.Error("the lease is still held")
		}
		a.cut.Store(false)
		if term, _ := a.Await(f.life); term != 2 {
			t.Errorf("it returned in the term %d", term)
		}
		a.stop()
		if term, _ := f.start("a", 1, margin).Await(f.life); term != 3 {
			t.Errorf("it restarted in the term %d", term)
		}
	})
}

func TestAnOutageForAllEndsNoLease(t *testing.T) {
	for seed := range uint64(seeds) {
		simulate(t, seed, func(f *fleet) {
			a, b := f.start("a", 1, margin), f.start("b", 1, margin)
			f.work.Go(func() {
				time.Sleep(time.Minute + f.upTo(duration))
				a.cut.Store(true)
				b.cut.Store(true)
				time.Sleep(f.upTo(5 * duration))
				b.cut.Store(false)
				time.Sleep(duration / 2) // a is slow to find its way back
				a.cut.Store(false)
			})
			if ended, after := b.outwait("a", 10*time.Minute); ended != 0 {
				f.t.Errorf("seed %d: a lease was ended after %v", seed, after)
			}
		})
	}
}

func TestALeaseThatCannotBeReadIsLeftAlone(t *testing.T) {
	for content, want := range map[string]string{
		"{":                                      "damaged",
		`{"format":1,"term":1}`:                  "damaged",
		`{"format":2,"term":1,"milliseconds":1}`: "upgrade Kiln",
	} {
		simulate(t, 0, func(f *fleet) {
			f.objects["leases/a"] = content
			if ended, _, err := f.start("b", 1, margin).Outwait(f.life, "a"); ended != 0 || err == nil || !strings.Contains(err.Error(), want) {
				f.t.Errorf("%s: got %d, %v", content, ended, err)
			}
		})
	}
}
