package node

import (
	"context"
	"errors"

	"github.com/kilnvm/kiln/node/internal/network/egress"
	"github.com/kilnvm/kiln/node/internal/network/egress/policy"
)

// EgressConfig bounds what sandboxes may reach, and says how the node gets there.
type EgressConfig struct {
	Allow       []string `toml:"allow"`        // Rules. If set, even to none, no sandbox reaches anything else.
	Deny        []string `toml:"deny"`         // Rules for what no sandbox reaches.
	Open        []string `toml:"open"`         // Closed addresses to treat as public, as rules like "10.1.0.0/16" or "10.2.0.5:5432".
	ClosedPorts []uint16 `toml:"closed_ports"` // Ports that no sandbox reaches. If not set, that is 25.

	DNS []string `toml:"dns"` // Servers, as ADDRESS[:PORT]. Guests can look up whatever they know. Empty means the host's.
	// The addresses to connect from, one of each family at most. A family with none is then not
	// used. DNS is not affected.
	Source []string `toml:"source"`
	// socks5://[USER:PASSWORD@]HOST:PORT, or http:// for CONNECT. It is given checked addresses,
	// so the node still needs DNS. Guests then have no UDP.
	Proxy string `toml:"proxy"`

	LogSize Bytes `toml:"log_size"` // The most that the log takes on disk. Zero means 256 MiB.
}

func (p *parts) openEgress(context.Context) (err error) {
	c := p.config.Egress
	if c.LogSize != 0 && c.LogSize < 1<<20 {
		return errors.New(`[egress] log_size: it must be at least 1MiB; write it with a unit, like "1GiB"`)
	}
	p.egress, err = egress.Open(egress.Config{
		Ceiling: policy.CeilingConfig{Allow: c.Allow, Deny: c.Deny, Open: c.Open, ClosedPorts: c.ClosedPorts},
		DNS:     c.DNS, Source: c.Source, Proxy: c.Proxy,
		Flows: p.descriptors.flows(), LogDir: p.path("egress"), LogSize: int64(c.LogSize), Log: p.log,
	})
	if err != nil {
		return err
	}
	p.egress.Meter = p.sent
	p.undo.Push(p.egress.Close)
	return nil
}
