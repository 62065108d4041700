package node

import (
	"path/filepath"
	"testing"

	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
)

func TestAnApplianceStaysInItsFleetOfOne(t *testing.T) {
	config := Config{Appliance: true, DataDir: t.TempDir(), Store: "s3://kiln/rack", Cluster: ClusterConfig{SecretFile: "secret"}}
	gossip := func(c Config) string {
		c.keepFleetOfOne()
		return c.Cluster.Gossip
	}
	if got := gossip(config); got != "" {
		t.Errorf("a host that was never in a fleet gossips at %s", got)
	}
	// The port differs each time, and the member does not.
	for range 2 {
		fleet, err := cluster.Open(t.Context(), cluster.Config{
			ID: "a", Gossip: hostconfig.GossipAlone, Secrets: []string{"0123456789abcdef"}, RosterFile: filepath.Join(config.DataDir, "members.json"),
		})
		if err == nil {
			err = fleet.Close()
		}
		if got := gossip(config); err != nil || got != hostconfig.GossipAlone {
			t.Errorf("after a rollback the host gossips at %q: %v", got, err)
		}
	}
	if config.Store = ""; gossip(config) != "" {
		t.Error("a host that has given up its store stays in the fleet")
	}
}
