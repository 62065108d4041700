package node

import (
	"cmp"
	"context"
	"errors"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/node/internal/observe/audit"
	"github.com/kilnvm/kiln/node/internal/observe/metrics"
	"github.com/kilnvm/kiln/node/internal/observe/tracing"
)

// AuditConfig is about the trail of calls to the API.
type AuditConfig struct {
	LogSize Bytes `toml:"log_size"` // The most that calls to the API take on disk. The SDKs' commands and file calls take as much again. Zero means 256 MiB.
	Reads   bool  `toml:"reads"`    // Also keep the calls that only look at the node's records.
}

func (c AuditConfig) check() error {
	if c.LogSize != 0 && c.LogSize < 1<<20 {
		return errors.New(`audit.log_size must be at least 1MiB; write it with a unit, like "1GiB"`)
	}
	return nil
}

func (p *parts) openAudit(context.Context) (err error) {
	p.audit, err = audit.Open(p.path("audit"), int64(cmp.Or(p.config.Audit.LogSize, 256<<20)), p.config.Audit.Reads, p.log)
	if err == nil {
		p.undo.Push(p.audit.Close)
	}
	return err
}

func (p *parts) openTracing(ctx context.Context) (err error) {
	var stop func()
	p.traced, stop, err = tracing.Open(ctx, p.db.NodeID, Version(), p.log)
	p.undo.Push(stop)
	return err
}

// created hears of each sandbox that a create makes on this node.
func (p *parts) created(s api.Sandbox, phases phase.List) {
	p.metrics.Created(s.StartedFrom, phases)
	p.recent.Started(s, phases.Total())
}

// sent hears of what a sandbox or a build sends out.
func (p *parts) sent(tenant, sandbox string, bytes int64) {
	p.usage.Egress(tenant, sandbox, bytes)
	p.metrics.Sent(bytes)
}

func (n *Node) measure() metrics.State {
	s := metrics.State{Node: n.describe(), Pools: n.pools.List(), Unstored: n.sandboxes.Directory.Unstored(), Outdated: n.sandboxes.Directory.Outdated()}
	if n.fleet != nil {
		s.Members = n.fleet.Describe().Nodes
	}
	return s
}
