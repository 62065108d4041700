package cluster

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/memberlist"
)

// A cut makes a node suspect, and loses the card that it sends meanwhile.
func TestNoNodeIsGivenUpAfterABriefCut(t *testing.T) {
	for name, test := range map[string]struct {
		others       int
		cut, measure time.Duration
	}{
		"two nodes":                        {1, 2 * time.Second, time.Second},
		"three nodes":                      {2, 2 * time.Second, time.Second},
		"turns as rare as a large fleet's": {1, 900 * time.Millisecond, time.Hour},
	} {
		for offset := time.Duration(0); offset < 10*time.Second; offset += 1300 * time.Millisecond {
			synctest.Test(t, func(t *testing.T) {
				t.Cleanup(func() { time.Sleep(time.Minute) }) // for memberlist's last timeouts
				network := new(memoryNet)
				victim := network.start(t, Config{ID: "victim"}, func(c *Cluster, _ *memberlist.Config) { c.timing.measure = test.measure })
				var others []*testNode
				for i := range test.others {
					others = append(others, network.start(t, Config{ID: fmt.Sprint("n", i), Join: []string{victim.config.Gossip}}))
				}
				time.Sleep(5*time.Second + offset)
				cordonUnheard(victim, others, test.cut)

				for since := time.Duration(0); since < 8*time.Second; since += 100 * time.Millisecond {
					for _, n := range others {
						if m, _ := n.Member("victim"); m.Liveness != Alive || since > 5*time.Second && m.State != Cordoned {
							t.Fatalf("%s, cut at %v: %v later, %s has it as %s and %s", name, offset, since, n.ID(), m.Liveness, m.State)
						}
					}
					time.Sleep(100 * time.Millisecond)
				}
			})
		}
	}
}

func cordonUnheard(victim *testNode, others []*testNode, cut time.Duration) {
	for _, n := range others {
		n.wire.cut.Store(victim.config.Gossip, true)
		victim.wire.cut.Store(n.config.Gossip, true)
		defer n.wire.cut.Clear()
	}
	defer victim.wire.cut.Clear()
	victim.status.Store(&Status{State: Cordoned})
	victim.Refresh()
	time.Sleep(cut)
}
