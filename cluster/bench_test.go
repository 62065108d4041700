package cluster

import (
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/hashicorp/memberlist"
)

// BenchmarkGossip runs 200 real members on loopback, with production's settings and
// modelled capacity. It takes six minutes and most of a CPU: run it with -benchtime 20x, which is the
// number of changes that are followed.
func BenchmarkGossip(b *testing.B) {
	const size = 200
	// memberlist takes 64 KiB for each packet, and here one collector serves every member.
	defer debug.SetGCPercent(debug.SetGCPercent(500))
	var (
		nodes  []*testNode
		model  = typical()
		warm   = templates("t", 20)
		random = rand.New(rand.NewPCG(1, 1))
	)
	for i := range size {
		config := Config{ID: fmt.Sprintf("n%05d", i), Version: model.version, Labels: model.labels, Platform: model.platform}
		if i > 0 {
			config.Join = []string{nodes[random.IntN(i)].config.Gossip}
		}
		nodes = append(nodes, start(b, config, func(c *Cluster, _ *memberlist.Config) {
			c.status = func() Status { return Status{State: Ready, Capacity: model.capacity, Warm: warm} }
			c.published.Store(new(c.measure()))
		}))
		time.Sleep(time.Second / updatesPerSecond)
	}
	awaitAlive(b, nodes...)
	time.Sleep(20 * time.Second) // a new member relays all that it has learned

	sent := func() (bytes, packets float64) {
		for _, n := range nodes {
			bytes, packets = bytes+float64(n.wire.sent.Load()), packets+float64(n.wire.packets.Load())
		}
		return bytes / size, packets / size
	}
	// Each run lasts a whole period of memberlist's exchange of full state, at this size.
	const period = 120 * time.Second
	run := func(b *testing.B, stir func()) {
		var most, all, ages []time.Duration
		thoughtDead := 0
		bytesBefore, packetsBefore := sent()
		began := time.Now()
		for i := 1; b.Loop(); i++ {
			stir()
			n, since := nodes[random.IntN(size)], time.Now()
			status := *n.status.Load()
			status.State = map[State]State{Ready: Cordoned, Cordoned: Ready}[status.State]
			n.status.Store(&status)
			n.Refresh()
			for unaware := slices.Clone(nodes); len(unaware) > 0; time.Sleep(10 * time.Millisecond) {
				unaware = slices.DeleteFunc(unaware, func(other *testNode) bool {
					m, _ := other.Member(n.ID())
					return m.State == status.State
				})
				if len(unaware) <= size/100 && len(most) < i {
					most = append(most, time.Since(since))
				}
			}
			all = append(all, time.Since(since))
			for _, m := range nodes[random.IntN(size)].Members() {
				ages = append(ages, time.Since(m.Measured))
				if m.Liveness != Alive {
					thoughtDead++
				}
			}
			time.Sleep(time.Until(began.Add(time.Duration(i) * period / 20)))
		}
		bytes, packets := sent()
		seconds := time.Since(began).Seconds()
		report := func(name string, times []time.Duration) {
			slices.Sort(times)
			b.ReportMetric(times[len(times)/2].Seconds(), name+"-median-s")
			b.ReportMetric(times[len(times)-1].Seconds(), name+"-max-s")
		}
		report("to-99%", most)
		report("to-all", all)
		report("age", ages)
		b.ReportMetric((bytes-bytesBefore)/seconds, "B/s/node")
		b.ReportMetric((packets-packetsBefore)/seconds, "packets/s/node")
		b.ReportMetric(float64(len(*nodes[0].published.Load())), "B/card")
		b.ReportMetric(float64(thoughtDead), "thought-dead") // above zero, this machine is too slow or too busy
		b.ReportMetric(0, "ns/op")
	}
	b.Run("quiet", func(b *testing.B) { run(b, func() {}) })
	b.Run("busy", func(b *testing.B) {
		run(b, func() {
			for _, n := range nodes {
				status := *n.status.Load()
				status.Capacity = room(random.Int64N(1000), 1000)
				n.status.Store(&status)
			}
		})
	})
}
