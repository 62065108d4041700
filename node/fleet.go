package node

import (
	"context"
	"log/slog"
	"net/http"
	"path/filepath"

	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/node/internal/fleet"
	"github.com/kilnvm/kiln/node/internal/network/ingress"
	"github.com/kilnvm/kiln/node/internal/sandbox"
)

// openFleet lets the node answer for its fleet, if it has one.
func (p *parts) openFleet(config Config, log *slog.Logger) (err error) {
	if p.cluster == nil {
		return nil
	}
	p.fleet, err = fleet.New(fleet.Config{
		Cluster: p.cluster, Peers: p.peers, DB: p.db, Store: p.objects, Sandboxes: p.sandboxes, Templates: p.catalog, Log: log,
		AwaitTenant: p.tenants.Await, ForgetNode: p.forgetNode,
		Recent: p.recent, Created: p.created, CordonFile: filepath.Join(config.DataDir, "cordoned"),
	})
	return err
}

// serveFleet opens the listener for other nodes, and has ports forward to them.
func (n *Node) serveFleet(stopping context.Context, ports *ingress.Server, log *slog.Logger) {
	door := n.fleet.Door("ports", ports.Before(nil))
	ports.Route = func(w http.ResponseWriter, r *http.Request, to ingress.Request, here func(string) error) error {
		opens := func(ctx context.Context, tenant string) bool {
			return n.sandboxes.AuthorizeStored(ctx, tenant, to.ID, to.Port, to.Proof) == nil
		}
		return door.ToSandbox(w, r, fleet.Target{ID: to.ID, Tenant: to.Tenant, Opens: opens, Wakes: true}, here)
	}
	ports.FindSigner = n.fleet.FindSigner
	n.background.Go(func() { n.fleet.Run(stopping) })
	n.sandboxes.Join(sandbox.Peers{Labels: n.fleet.Labels(), Alive: n.fleet.Alive, Cordoned: func() bool { return n.fleet.State() != cluster.Ready }, Taken: n.fleet.Taken})
	n.serveOn(n.peerListener, n.fleet, n.cluster.ServerTLS(), log)
}
