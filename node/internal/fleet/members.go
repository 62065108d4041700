package fleet

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/node/internal/templates"
)

// Describe gives what gossip has told this node. It asks nobody.
func (f *Fleet) Describe() api.Cluster {
	all := api.Cluster{Self: f.self}
	for _, m := range f.Cluster.Members() {
		n := api.ClusterNode{
			ID: m.ID, State: api.NodeState(m.State), Address: m.Address, Version: m.Version, Platform: m.Platform, Labels: m.Labels, Secrets: m.Secrets,
			Capacity: m.Capacity, Sandboxes: m.Sandboxes, AgeSeconds: max(time.Since(m.Measured), 0).Round(time.Millisecond).Seconds(),
		}
		if m.ID == f.self {
			n.State = api.NodeState(f.State())
		} else if m.Liveness != cluster.Alive {
			n.State, n.DownSince = api.NodeDown, m.Since.UTC()
		}
		all.Nodes = append(all.Nodes, n)
	}
	return all
}

// Alive lists the members that gossip shows, this one included.
func (f *Fleet) Alive() []string {
	return f.members(func(m cluster.Member) bool { return m.Liveness == cluster.Alive })
}

// Labels returns this node's.
func (f *Fleet) Labels() map[string]string {
	self, _ := f.Cluster.Member(f.self)
	return self.Labels
}

// Remove takes a node that is down out of the fleet. Gossip forgets it last, so that a
// removal which fails half-way can be repeated.
func (f *Fleet) Remove(ctx context.Context, node string) error {
	node, err := f.Resolve(node)
	if err != nil {
		return err
	}
	alive := api.Errorf(api.CodeNodeAlive, "node %s is alive; drain it with `kiln cluster drain %[1]s`, stop it, and remove it then", node)
	if f.up(node) {
		return alive
	}
	if err := f.ForgetNode(ctx, node); err != nil {
		return err
	}
	if errors.Is(f.Cluster.Remove(node), cluster.ErrAlive) {
		return alive
	}
	return nil
}

type prefetch struct {
	Tenant   string   `json:"tenant"`
	Template string   `json:"template"`
	Size     api.Size `json:"size"`
}

var prefetchCall = call[prefetch, string]{"prefetch", func(f *Fleet, ctx context.Context, p prefetch) (string, error) {
	ctx, cancel := f.untilStopping(ctx)
	defer cancel()
	f.AwaitTenant(ctx, p.Tenant)
	t, err := f.Templates.Prefetch(ctx, templates.Want{Tenant: p.Tenant, Template: p.Template, Size: p.Size})
	if err != nil {
		return "", err
	}
	f.Cluster.Refresh()
	return t.BuildID, nil
}}

// Prefetch readies a template on the node that the request names, or else on every ready
// node with its labels.
func (f *Fleet) Prefetch(ctx context.Context, tenant string, request api.PrefetchRequest) (results []api.Prefetched, err error) {
	ctx, cancel := f.untilStopping(ctx)
	defer cancel()
	t, err := f.Templates.Find(ctx, tenant, cmp.Or(request.Template, api.DefaultTemplate))
	if err != nil {
		return nil, err
	}
	to := request.Placement
	if to.Node != "" {
		if to.Node, err = f.Resolve(to.Node); err != nil {
			return nil, err
		}
	}
	nodes := f.members(func(m cluster.Member) bool {
		return api.HasLabels(m.Labels, to.Labels) && (m.ID == to.Node || to.Node == "" && isReady(m))
	})
	if nodes == nil {
		return nil, api.Errorf(api.CodeNodeNotFound, "no node is ready and has the labels %q; `kiln cluster ls` lists them", formatLabels(to.Labels))
	}
	// By its id, all get the same build even if the tag moves meanwhile.
	p := prefetch{tenant, t.BuildID, request.Size}
	for _, a := range gather(nodes, func(node string) (string, error) { return prefetchCall.on(ctx, f, node, p) }) {
		results = append(results, api.Prefetched{Node: a.node, BuildID: a.value, Error: coded(a.err)})
	}
	return results, nil
}

func (f *Fleet) untilStopping(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancel(ctx)
	unbind := context.AfterFunc(f.stopping, cancel)
	return ctx, func() {
		unbind()
		cancel()
	}
}
