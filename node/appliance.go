package node

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/internal/appliance/hostsetup"
	"github.com/kilnvm/kiln/node/internal/appliance"
	"github.com/kilnvm/kiln/node/internal/sandbox"
	"github.com/kilnvm/kiln/node/internal/templates"
)

// shippedDir holds an appliance's disk for the default template.
const shippedDir = "/usr/lib/kiln"

// openAppliance returns nil on any other host.
func openAppliance(config Config, log *slog.Logger) (*appliance.Appliance, error) {
	if !config.Appliance {
		return nil, nil
	}
	slots, err := bootslot.Open()
	if err != nil {
		return nil, fmt.Errorf("the key appliance is set: %w", err)
	}
	a, err := appliance.Open(hostsetup.This(CheckConfig), slots)
	a.Log = log
	return a, err
}

// keepFleetOfOne has an appliance stay in the fleet that a rollback to release 1 made of it
// (see hostconfig.ForRelease1). If it left, it would lose the templates that only its store
// has, and the next rollback would bring back the keys that were revoked meanwhile.
func (c *Config) keepFleetOfOne() {
	if !c.Appliance || c.Cluster.Gossip != "" || c.Cluster.SecretFile == "" || c.UnencryptedStore || c.hasPrivateStore() {
		return
	}
	var roster struct {
		Members []struct{ Address netip.AddrPort }
	}
	content, _ := os.ReadFile(filepath.Join(c.DataDir, "members.json"))
	if json.Unmarshal(content, &roster) == nil && len(roster.Members) == 1 && roster.Members[0].Address.Addr().IsLoopback() {
		c.Cluster.Gossip = hostconfig.GossipAlone
	}
}

// takeUpWork does what a node does unasked at its start. On an appliance, none of it
// comes before the boot is known to be good.
func (n *Node) takeUpWork(ctx context.Context) {
	withShipped := func(ctx context.Context, use func(context.Context, *templates.Shipped) error) error {
		shipped, err := templates.OpenShipped(shippedDir)
		if err != nil {
			return err
		}
		return use(ctx, shipped)
	}
	if !n.appliance.EndTrial(ctx, func(ctx context.Context) error { return withShipped(ctx, n.catalog.Builder.SelfTest) }) {
		return
	}
	n.background.Go(func() { n.sandboxes.Maintenance.ResumeMarked(ctx) })
	var move sandbox.Mover
	if n.fleet != nil {
		move = n.fleet.Move
	}
	n.background.Go(func() { n.sandboxes.Maintenance.BringBack(ctx, move) })
	if n.appliance != nil {
		if err := withShipped(ctx, n.catalog.Builder.BakeShipped); err != nil && ctx.Err() == nil {
			n.log.Error("cannot bake the default template", "error", err)
		}
	}
	n.renewSentinel(ctx)
	n.catalog.Refresh(ctx)
}
