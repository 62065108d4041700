package node

import (
	"context"
	"fmt"
	"math/rand/v2"

	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/seam"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/snapshots"
)

func (p *parts) openSnapshots(ctx context.Context) (err error) {
	p.chunks = chunkstore.New(p.objects, p.keys)
	if p.gate, err = openGate(ctx, p.config, p.host.Slots.Cgroup); err != nil {
		return err
	}
	p.queue = admission.NewQueue(p.gate, p.tenants)
	config := snapshots.Config{
		Dir: p.path("snapshots"), PinsDir: p.path("pins"), Node: p.db.NodeID, Chunks: p.chunks, Disk: p.gate.Disk, PrivateStore: p.config.hasPrivateStore(), Log: p.log,
		Cached: seam.Or[snapshots.PageCache](ctx, nil), LazyFrom: seam.Or(ctx, snapshots.UsualLazyFrom), CanPage: p.host.WarmPager,
	}
	if p.cluster != nil {
		config.Peers = &snapshots.Peers{Net: p.peers, Having: p.peersHaving}
	}
	if p.cache, err = snapshots.New(config); err != nil {
		return err
	}
	p.undo.Push(p.cache.Close)
	if p.host.Pager != nil {
		p.host.Pager.Listen(p.cache.Fault)
	}
	if !config.PrivateStore {
		p.host.WarmPager()
	}
	return nil
}

// peersHaving puts the node named last first, and spreads the load among the rest.
func (p *parts) peersHaving(build, last string) (nodes []string) {
	var first []string
	for _, m := range p.cluster.Members() {
		switch {
		case m.ID == p.db.NodeID || m.Liveness != cluster.Alive || m.State == cluster.Starting || m.State == cluster.Stopping:
		case m.ID == last:
			first = append(first, m.ID)
		case build != "" && m.Warm(build):
			nodes = append(nodes, m.ID)
		}
	}
	rand.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
	return append(first, nodes...)
}

func (p *parts) snapshotWarnings() []string {
	warnings := p.cache.Warnings()
	if err := p.host.NoPager(); err != nil && (p.cluster != nil || p.host.Pager != nil) {
		warnings = append(warnings, fmt.Sprintf("a start waits until all its files are fetched, since the pager, which needs root and FUSE, cannot run (%v)", err))
	}
	return warnings
}
