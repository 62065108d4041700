package cluster

import (
	"bytes"
	"cmp"
	"context"
	"math/rand/v2"
	"time"

	"github.com/kilnvm/kiln/api"
)

// updatesPerSecond is how many new figures a whole fleet gossips, whatever its size.
// Every node relays every update, and news of failures needs room too; see docs/fleet.md.
const updatesPerSecond = 4

// Report names the source of this node's status, which is Starting until then. status
// is called about once a second and for each placement that considers this node, one
// call at a time, so it must be quick.
func (c *Cluster) Report(status func() Status) {
	c.measuring.Lock()
	c.status = status
	c.measuring.Unlock()
	c.measure()
	c.Refresh()
}

// Refresh has the status read now instead of within a second. It does not wait.
func (c *Cluster) Refresh() { trySend(c.refresh, struct{}{}) }

// measure returns a new card, which this node's own view gets at once.
func (c *Cluster) measure() []byte {
	c.measuring.Lock()
	defer c.measuring.Unlock()
	status, own := c.status(), &c.own
	own.stamp, own.secrets = max(own.stamp+1, time.Now().UnixMicro()), c.keys.Load().fingerprints
	own.state, own.capacity, own.sandboxes = status.State, status.Capacity, int64(status.Sandboxes)
	own.platform, own.formats = cmp.Or(status.Platform, own.platform), cmp.Or(int64(status.Formats), own.formats)
	own.restorable = newRestorable(status.Restorable)
	wire := own.encode(status.Warm)
	c.view.answered(c.config.ID, wire)
	return wire
}

// publish gossips a change of state, secrets, formats or what the node restores at once. Other changes wait for this
// node's turn, and the figures are renewed now and then even if they stand still.
func (c *Cluster) publish(ctx context.Context) {
	tick := time.NewTicker(c.timing.measure)
	defer tick.Stop()
	told, _ := decodeCard(*c.published.Load())
	var nextTurn time.Time
	for last := time.Now(); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		case <-c.refresh:
		case <-c.missed:
			told.state = "" // so the card goes out at once
		}
		wire := c.measure()
		now, _ := decodeCard(wire)
		turn := time.Duration(c.list.NumMembers()) * time.Second / updatesPerSecond
		// Turns come at random, used or not. Otherwise a burst would have all speak at once.
		mine := time.Now().After(nextTurn)
		if mine {
			nextTurn = time.Now().Add(turn/2 + rand.N(turn+1))
		}
		switch {
		case now.state != told.state || now.secrets != told.secrets || now.formats != told.formats || now.restorable != told.restorable:
		case mine && (differ(now, told) || time.Since(last) >= 3*turn):
		default:
			continue
		}
		c.broadcastCard(wire)
		told, last = now, time.Now()
	}
}

// differ leaves out what is really in use, which never stands still.
func differ(a, b card) bool {
	promised := func(c api.Capacity) api.Capacity {
		c.CPU.Used, c.Memory.Used, c.Disk.Used = 0, 0, 0
		return c
	}
	return promised(a.capacity) != promised(b.capacity) || a.sandboxes != b.sandboxes || !bytes.Equal(a.warm, b.warm)
}

// broadcastCard waits for the card to go out, which coalesces the changes that come meanwhile.
func (c *Cluster) broadcastCard(wire []byte) {
	c.published.Store(&wire)
	_ = c.list.UpdateNode(time.Second) // after a timeout it is still queued
}
