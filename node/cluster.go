package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/internal/seam"
)

// ClusterConfig makes a node a member of a fleet, if it has an address for gossip.
type ClusterConfig struct {
	Gossip     string            `toml:"gossip"`      // An address like ":7946", for UDP and TCP.
	Advertise  string            `toml:"advertise"`   // Where others reach the gossip. Empty means its own address, or the host's.
	Join       []string          `toml:"join"`        // Addresses or DNS names of any nodes.
	PeerListen string            `toml:"peer_listen"` // The address for calls from other nodes. Empty means the port after gossip's.
	Labels     map[string]string `toml:"labels"`      // What creates are placed by.
	SecretFile string            `toml:"secret_file"` // The secret of a fleet, and of a lone node's store. Read again whenever it changes. KILN_CLUSTER_SECRET wins over it.
	// Secret stands in for the content of SecretFile: secrets, between commas or spaces.
	Secret      string   `toml:"-"`
	Lease       Duration `toml:"lease"`        // How long sandboxes that recover run on without the store. Zero means the default.
	LeaseMargin Duration `toml:"lease_margin"` // How much longer this node waits before it takes another's. Zero means the default.
}

func (c ClusterConfig) member() cluster.Config {
	return cluster.Config{Gossip: c.Gossip, Advertise: c.Advertise, Join: c.Join, Labels: c.Labels}
}

func (c ClusterConfig) check() error {
	if c.Gossip == "" && (len(c.Join) > 0 || c.Advertise != "" || c.PeerListen != "") {
		return errors.New(`to join a fleet a node needs an address of its own; give --gossip or cluster.gossip one like ":7946"`)
	}
	if c.Gossip == "" {
		return nil
	}
	if _, _, err := net.SplitHostPort(c.PeerListen); c.PeerListen != "" && err != nil {
		return fmt.Errorf(`cluster.peer_listen: %.80q is not an address; write one like ":7947"`, c.PeerListen)
	}
	if err := c.member().Check(); err != nil {
		return fmt.Errorf("[cluster]: %w", err)
	}
	return nil
}

func (c ClusterConfig) peerAddress() string {
	host, port, err := net.SplitHostPort(c.Gossip)
	if err != nil {
		host, port = strings.Trim(c.Gossip, "[]"), "7946"
	}
	if number, _ := strconv.Atoi(port); number != 0 {
		port = strconv.Itoa(number + 1)
	}
	return cmp.Or(c.PeerListen, net.JoinHostPort(host, port))
}

func (c ClusterConfig) secrets() ([]string, error) {
	text := c.Secret
	switch {
	case text == "" && c.SecretFile == "":
		return nil, errors.New("a fleet needs a secret; make one with `openssl rand -hex 32`, and give it to every node in KILN_CLUSTER_SECRET or cluster.secret_file")
	case text == "":
		content, err := os.ReadFile(c.SecretFile)
		if err != nil {
			return nil, fmt.Errorf("read cluster.secret_file: %w", err)
		}
		text = strings.TrimPrefix(string(content), "\ufeff")
	}
	return strings.Fields(strings.ReplaceAll(text, ",", " ")), nil
}

// openCluster joins the fleet, if there is one, as a node that is starting.
func (p *parts) openCluster(ctx context.Context) (err error) {
	c := p.config.Cluster
	if c.Gossip == "" {
		return nil
	}
	member := c.member()
	if member.Secrets, err = c.secrets(); err != nil {
		return err
	}
	if p.peerListener, err = seam.Or(ctx, net.Listen)("tcp", c.peerAddress()); err != nil {
		return fmt.Errorf("%w; choose another address for calls between nodes with cluster.peer_listen", err)
	}
	p.undo.Push(func() { _ = p.peerListener.Close() })
	member.ID, member.Version, member.PeerPort = p.db.NodeID, Version(), addressOf(p.peerListener).AddrPort().Port()
	member.RosterFile, member.Formats, member.Log = p.path("members.json"), p.promisedFormats(), p.log
	if p.cluster, err = cluster.Open(ctx, member); err != nil {
		return err
	}
	p.undo.Push(func() { _ = p.cluster.Close() })
	p.peers.Transport = p.cluster.Transport()
	self, _ := p.cluster.Member(member.ID)
	p.log.Info("gossiping", "address", self.Address, "peer_address", self.PeerAddress, "members", len(p.cluster.Members()))
	return nil
}

// report has gossip tell this node's status from now on.
func (p *parts) report(stopping context.Context) {
	var (
		warm   []string
		listed time.Time
	)
	p.cluster.Report(func() cluster.Status {
		status := p.status()
		if stopping.Err() != nil {
			status.State = cluster.Stopping
		} else if time.Since(listed) > time.Second { // listing reads the disk
			warm, listed = p.catalog.Warm(), time.Now()
		}
		status.Warm = warm
		return status
	})
	context.AfterFunc(stopping, p.cluster.Refresh)
}

func (p *parts) status() cluster.Status {
	return cluster.Status{
		State: p.fleet.State(), Platform: api.Platform(p.host.Driver.Platform()), Restorable: p.host.Restorable(),
		Capacity: p.gate.Capacity(), Sandboxes: p.sandboxes.Directory.Count("")[api.StateRunning], Formats: p.promisedFormats(),
	}
}
