package cluster

import (
	"cmp"
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/memberlist"
)

var members = flag.Int("members", 0, "the size of the fleet whose gossip is measured")

// BenchmarkGossip measures 200 members on loopback, once. It needs an idle CPU for six
// minutes; with less, the members take each other for dead.
func BenchmarkGossip(b *testing.B) {
	measureGossip(b, cmp.Or(*members, 200), start, b.ReportMetric)
	b.ReportMetric(0, "ns/op")
}

// TestGossipOnAVirtualClock measures the same, whatever else the machine is doing. The
// members' own work takes no time.
func TestGossipOnAVirtualClock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		t.Cleanup(func() { time.Sleep(time.Minute) }) // for memberlist's last timeouts
		measureGossip(t, cmp.Or(*members, 12), new(memoryNet).start, func(value float64, unit string) { t.Logf("%10.2f %s", value, unit) })
	})
}

// measureGossip runs real members with production's settings and modelled capacity. While
// their figures stand still, and then while all of them keep changing, it follows 20
// changes of state, one at a time.
func measureGossip(t testing.TB, size int, start func(testing.TB, Config, ...func(*Cluster, *memberlist.Config)) *testNode, report func(float64, string)) {
	defer debug.SetGCPercent(debug.SetGCPercent(500)) // one collector serves every member
	var nodes []*testNode
	model, warm, random := typical(), templates("t", 20), rand.New(rand.NewPCG(1, 1))
	for i := range size {
		config := Config{ID: fmt.Sprintf("n%05d", i), Version: model.version, Labels: model.labels, Platform: model.platform}
		if i > 0 {
			config.Join = []string{nodes[random.IntN(i)].config.Gossip}
		}
		nodes = append(nodes, start(t, config, func(c *Cluster, _ *memberlist.Config) {
			c.status = func() Status { return Status{State: Ready, Capacity: model.capacity, Warm: warm} }
			c.published.Store(new(c.measure()))
		}))
		time.Sleep(time.Second / updatesPerSecond)
	}
	time.Sleep(time.Duration(4*size) * time.Second / updatesPerSecond) // until the cards of the start are being renewed
	report(float64(len(*nodes[0].published.Load())), "B/card")

	for _, phase := range []string{"quiet", "busy"} {
		var most, all, ages []time.Duration
		bytes, packets := sentBy(nodes)
		began := time.Now()
		for i := range 20 {
			for _, n := range nodes {
				if status := *n.status.Load(); phase == "busy" {
					status.Capacity = room(random.Int64N(1000), 1000)
					n.status.Store(&status)
				}
			}
			toMost, toAll := follow(t, nodes[random.IntN(size)], nodes)
			most, all = append(most, toMost), append(all, toAll)
			for _, m := range nodes[random.IntN(size)].Members() {
				if ages = append(ages, time.Since(m.Measured)); m.Liveness != Alive {
					t.Fatalf("%s is thought %s", m.ID, m.Liveness)
				}
			}
			time.Sleep(time.Until(began.Add(time.Duration(i+1) * 3 * time.Second)))
		}
		bytesAfter, packetsAfter := sentBy(nodes)
		nodeSeconds := time.Since(began).Seconds() * float64(size)
		report(float64(bytesAfter-bytes)/nodeSeconds, phase+"-B/s/node")
		report(float64(packetsAfter-packets)/nodeSeconds, phase+"-packets/s/node")
		for i, times := range [][]time.Duration{most, all, ages} {
			name := phase + []string{"-to-99%", "-to-all", "-age"}[i]
			slices.Sort(times)
			report(times[len(times)/2].Seconds(), name+"-median-s")
			report(times[len(times)-1].Seconds(), name+"-max-s")
		}
	}
}

// follow changes a node's state, and times the news to 99% of the fleet and to all.
func follow(t testing.TB, n *testNode, nodes []*testNode) (toMost, toAll time.Duration) {
	status, since := *n.status.Load(), time.Now()
	status.State = map[State]State{Ready: Cordoned, Cordoned: Ready}[status.State]
	n.status.Store(&status)
	n.Refresh()
	for unaware := slices.Clone(nodes); len(unaware) > 0; {
		time.Sleep(10 * time.Millisecond)
		unaware = slices.DeleteFunc(unaware, func(other *testNode) bool {
			m, _ := other.Member(n.ID())
			return m.State == status.State
		})
		if toAll = time.Since(since); toAll > 5*time.Minute {
			t.Fatalf("%d nodes have not heard from %s", len(unaware), n.ID())
		}
		if toMost == 0 && len(unaware) <= len(nodes)/100 {
			toMost = toAll
		}
	}
	return toMost, toAll
}

func sentBy(nodes []*testNode) (bytes, packets int64) {
	for _, n := range nodes {
		bytes, packets = bytes+n.wire.sent.Load(), packets+n.wire.packets.Load()
	}
	return bytes, packets
}
