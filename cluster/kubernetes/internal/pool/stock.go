package pool

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/podspec"
)

// A want is one SandboxWarmPool's.
type want struct {
	template   string
	nodeLabels map[string]string
	guests     int
}

// A level is how one template's pools stand, on all nodes together.
type level struct {
	ready   int
	problem string
}

// stock sets a namespace's pools on each node, since a pool is one node's own. It adds what it
// finds to levels, by template, also if some nodes fail.
func stock(ctx context.Context, b *backend.Backend, namespace string, wants []want, levels map[string]level) error {
	fleet, err := b.Operator.Cluster(ctx)
	if err != nil {
		return err
	}
	shares := spread(fleet.Nodes, wants)
	var mu sync.Mutex
	var nodes errgroup.Group
	nodes.SetLimit(16)
	for _, node := range fleet.Nodes {
		if node.State == api.NodeDown || node.State == api.NodeStopping || node.State == api.NodeStarting {
			continue
		}
		nodes.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
			defer cancel()
			kiln, share := b.For(namespace).OnNode(node.ID), shares[node.ID]
			pools, err := kiln.ListPools(ctx)
			for _, p := range pools {
				if p.Tenant != b.Tenant(namespace) || !b.Named(p.Template) {
					continue
				}
				mu.Lock()
				sum := levels[p.Template]
				levels[p.Template] = level{sum.ready + p.Ready, cmp.Or(sum.problem, p.Problem)}
				mu.Unlock()
				if guests := share[p.Template]; guests == p.Min && guests == p.Max {
					delete(share, p.Template)
				} else {
					share[p.Template] = guests // which removes one that is not wanted
				}
			}
			for template, guests := range share {
				if err == nil {
					err = kiln.SetPool(ctx, api.PoolRequest{Template: template, Min: guests, Max: guests})
				}
			}
			return backend.Ignore(err, api.CodeTenantNotFound)
		})
	}
	return nodes.Wait()
}

// spread deals each want's guests evenly to the nodes that could take its sandboxes. It returns the
// number of each template for each node. Those that are left over go to other nodes for each template.
func spread(nodes []api.ClusterNode, wants []want) map[string]map[string]int {
	shares := map[string]map[string]int{}
	for _, node := range nodes {
		shares[node.ID] = map[string]int{}
	}
	for _, w := range wants {
		var ids []string
		for _, node := range nodes {
			if node.State == api.NodeReady && api.HasLabels(node.Labels, w.nodeLabels) {
				ids = append(ids, node.ID)
			}
		}
		slices.SortFunc(ids, func(a, b string) int {
			return strings.Compare(podspec.Digest(w.template, a), podspec.Digest(w.template, b))
		})
		for i, id := range ids {
			if guests := (w.guests + len(ids) - 1 - i) / len(ids); guests > 0 {
				shares[id][w.template] = min(shares[id][w.template]+guests, api.MaxPool)
			}
		}
	}
	return shares
}
