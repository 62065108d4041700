package node

import (
	"cmp"
	"errors"
	"time"

	"github.com/kilnvm/kiln/cluster/lease"
	"github.com/kilnvm/kiln/node/internal/owner"
)

const defaultLease, defaultLeaseMargin = 30 * time.Second, 10 * time.Second

func (c ClusterConfig) leaseTimes() (duration, margin time.Duration) {
	return cmp.Or(c.Lease.Duration, defaultLease), cmp.Or(c.LeaseMargin.Duration, defaultLeaseMargin)
}

func (c ClusterConfig) checkLease() error {
	if duration, margin := c.leaseTimes(); duration < 3*time.Second || duration > time.Hour || margin < max(time.Second, duration/20) {
		return errors.New(`cluster.lease is from "3s" to "1h", and cluster.lease_margin at least "1s" and a twentieth of it`)
	}
	return nil
}

// openOwner lets the node own sandboxes. In a fleet it keeps a lease, until the node stops.
func (p *parts) openOwner() {
	if p.cluster != nil {
		duration, margin := p.config.Cluster.leaseTimes()
		p.lease = lease.New(lease.Config{Store: p.objects, Node: p.db.NodeID, Duration: duration, Margin: margin, Log: p.log})
		p.runJobs(p.lease.Run)
	}
	p.owner = owner.New(p.db.NodeID, p.chunks, p.lease, p.log)
	p.undo.Push(p.owner.Close)
}
