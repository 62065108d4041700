package node

import (
	"context"
	"net/http"

	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/node/internal/fleet"
	"github.com/kilnvm/kiln/node/internal/network/ingress"
	"github.com/kilnvm/kiln/node/internal/owner"
)

// openFleet lets the node answer for its fleet, if it has one.
func (p *parts) openFleet() (err error) {
	volumes := p.sandboxes.Volumes
	if p.cluster == nil {
		p.shares.Start(volumes.Dial)
		return nil
	}
	p.watcher = &owner.Watcher{
		Node: p.owner, Lease: p.lease, Held: p.sandboxes.Maintenance.Held, Cordoned: func() bool { return p.fleet.State() != cluster.Ready },
		Recover: p.sandboxes.Rescuer.Rescue, EpochOf: p.sandboxes.Directory.EpochOf,
	}
	p.fleet, err = fleet.New(fleet.Config{
		Cluster: p.cluster, Peers: p.peers, DB: p.db, Store: p.objects, Templates: p.catalog, Log: p.log,
		Directory: p.sandboxes.Directory, Sandboxes: p.sandboxes.Manager, Volumes: volumes,
		MoveAll: p.sandboxes.Maintenance.Drain, MoveOne: p.sandboxes.Maintenance.Move, Absent: p.watcher.Absent,
		AwaitTenant: p.tenants.Await, ForgetNode: p.forgetNode,
		Recent: p.recent, CordonFile: p.path("cordoned"),
	})
	if err != nil {
		return err
	}
	volumes.VacateOn, volumes.StandIn = p.fleet.VacateOn, p.fleet.StandIn
	p.owner.Join(p.fleet)
	p.webhooks.Gather = fleet.Everywhere(p.fleet, "deliveries", p.webhooks.HistoryHere)
	p.shares.Start(p.fleet.DialShare)
	p.sandboxes.Manager.WakeInFleet = p.fleet.Wake
	p.sandboxes.Rescuer.Labels = p.fleet.Labels()
	p.runJobs(p.watcher.Run)
	p.undo.Push(p.sandboxes.Interrupt) // lest the watcher wait for a recovery
	return nil
}

// serveFleet opens the listener for other nodes, and has ports forward to them.
func (n *Node) serveFleet(stopping context.Context, ports *ingress.Server) {
	forwarder := n.fleet.Forwarder("ports", ports.Before(nil))
	ports.Route = func(w http.ResponseWriter, r *http.Request, to ingress.Request, here func(string) error) error {
		opens := func(ctx context.Context, tenant string) bool {
			return n.sandboxes.Directory.Opens(ctx, tenant, to.ID, to.Port, to.Proof)
		}
		return forwarder.ToSandbox(w, r, fleet.Target{ID: to.ID, Tenant: to.Tenant, Opens: opens, Wakes: true}, here)
	}
	ports.FindSigner = n.fleet.FindSigner
	n.background.Go(func() { n.fleet.Run(stopping) })
	n.serveOn(n.peerListener, n.fleet, n.cluster.ServerTLS())
}
