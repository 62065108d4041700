package cluster

import (
	"flag"
	"fmt"
	"iter"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
)

// A burst is 10,000 placements on a model of 200 nodes, which they fill to 90%. The
// views and the choosing are real; admission and the network are modelled. No gossip
// arrives after the start, when every node is empty.
type burst struct {
	entries int     // nodes that requests enter at
	atOnce  int     // requests that all choose before any is admitted
	loss    float64 // the share of questions that get no answer
	warm    int     // nodes that have the template at first, if not all
	uneven  bool    // nodes are of 1 to 3 times one size, and so are sandboxes
}

type modelNode struct {
	card
	id              string
	reserved, whole int64
	templates       []string
}

func (n *modelNode) measure() []byte {
	n.stamp++
	n.capacity = room(n.reserved, n.whole)
	return n.encode(n.templates)
}

type outcome struct {
	fullest  float64 // over the mean, at 50% full
	failed   int
	attempts int
}

func (b burst) run(seed uint64) (o outcome) {
	const placements, size = 10_000, 200
	random, now := rand.New(rand.NewPCG(seed, 0)), time.Unix(1e9, 0)
	nodes, views := map[string]*modelNode{}, make([]*view, b.entries)
	for i := range views {
		views[i] = newView(func() time.Time { return now })
	}
	var whole, reserved int64
	for i := range size {
		n := &modelNode{id: fmt.Sprint("n", i), card: card{state: Ready}, whole: int64(55 + i%9/4%2)}
		if b.uneven {
			n.whole *= int64(1 + i%3)
		}
		if b.warm == 0 || i < b.warm {
			n.templates = []string{"t"}
		}
		nodes[n.id], whole = n, whole+n.whole
		wire := n.measure()
		for _, v := range views {
			_ = v.alive(n.id, netip.MustParseAddrPort("192.0.2.1:1"), wire)
		}
	}

	type request struct {
		units int64
		to    Member
		next  func() (Member, bool)
		stop  func()
	}
	var flying []*request
	for begun := 0; begun < placements || len(flying) > 0; now = now.Add(time.Millisecond) {
		for ; begun < placements && len(flying) < b.atOnce; begun++ {
			r, v := &request{units: 1}, views[random.IntN(len(views))]
			if b.uneven {
				r.units += random.Int64N(3)
			}
			want := Want{Warm: "t", Size: api.Size{CPUs: int(r.units), MemoryBytes: r.units * unit.MemoryBytes, DiskBytes: r.units * unit.DiskBytes}}
			r.next, r.stop = iter.Pull(func(yield func(Member) bool) {
				v.place(want, random.IntN, func(ids []string) {
					for _, id := range ids {
						if random.Float64() >= b.loss {
							v.answered(id, nodes[id].measure())
						}
					}
				}, yield)
			})
			flying = append(flying, r)
		}
		flying = slices.DeleteFunc(flying, func(r *request) bool {
			var ok bool
			if r.to, ok = r.next(); !ok {
				o.failed++
			}
			return !ok
		})
		flying = slices.DeleteFunc(flying, func(r *request) bool {
			n := nodes[r.to.ID]
			if o.attempts++; n.reserved+r.units > n.whole {
				return false
			}
			n.reserved, n.templates = n.reserved+r.units, []string{"t"}
			if reserved += r.units; o.fullest == 0 && 2*reserved >= whole {
				for _, n := range nodes {
					o.fullest = max(o.fullest, float64(n.reserved)/float64(n.whole)/(float64(reserved)/float64(whole)))
				}
			}
			r.stop()
			return true
		})
	}
	return o
}

func TestABurstSpreadsEvenly(t *testing.T) {
	for _, c := range []struct {
		name    string
		burst   burst
		fullest float64
	}{
		{"one entry", burst{entries: 1, atOnce: 100}, 1.2},
		{"every node an entry", burst{entries: 200, atOnce: 100}, 1.2},
		{"a tenth of the answers lost", burst{entries: 200, atOnce: 100, loss: 0.1}, 1.2},
		{"ten nodes warm", burst{entries: 200, atOnce: 100, warm: 10}, 1.2},
		{"one entry, no answers", burst{entries: 1, atOnce: 100, loss: 1}, 1.2},
		// These show where the evenness ends. Even so, hardly any request may fail.
		{"uneven sizes", burst{entries: 200, atOnce: 100, uneven: true}, 1.5},
		{"1,000 at one instant", burst{entries: 200, atOnce: 1000}, 2},
		{"every node an entry, no answers", burst{entries: 200, atOnce: 100, loss: 1}, 2},
	} {
		t.Run(c.name, func(t *testing.T) {
			for seed := range *seeds {
				o := c.burst.run(seed)
				t.Logf("seed %d: the fullest is %.2f times the mean; %d failed; %d attempts", seed, o.fullest, o.failed, o.attempts)
				if o.fullest < 1 || o.fullest > c.fullest || o.failed >= 100 {
					t.Errorf("seed %d: want at most %.1f times the mean, and under 1%% failed", seed, c.fullest)
				}
			}
		})
	}
}

var seeds = flag.Uint64("seeds", 1, "how many bursts of each kind to run")
