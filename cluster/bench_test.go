package cluster

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/hashicorp/memberlist"
)

// BenchmarkGossip runs 200 real members on loopback, with production's settings and
// modelled capacity. It takes some minutes: run it with -benchtime 20x, which is the
// number of changes that are followed.
func BenchmarkGossip(b *testing.B) {
	const size = 200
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
		n := start(b, config, func(*Cluster, *memberlist.Config) {})
		n.status.Store(&Status{State: Ready, Capacity: model.capacity, Warm: warm})
		nodes = append(nodes, n)
		time.Sleep(time.Second / updatesPerSecond)
	}
	awaitAlive(b, nodes...)
	time.Sleep(size * time.Second / updatesPerSecond) // for the last of the joins to pass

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
