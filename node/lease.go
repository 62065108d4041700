package node

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/kilnvm/kiln/cluster/lease"
	"github.com/kilnvm/kiln/internal/undo"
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

// holdLease keeps the node's lease until u is run. It returns nil outside a fleet.
func (p *parts) holdLease(u *undo.Stack, config ClusterConfig, log *slog.Logger) *lease.Lease {
	if p.cluster == nil {
		return nil
	}
	duration, margin := config.leaseTimes()
	l := lease.New(lease.Config{Store: p.objects, Node: p.db.NodeID, Duration: duration, Margin: margin, Log: log})
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { l.Run(ctx) })
	u.Push(func() {
		stop()
		running.Wait()
	})
	return l
}
