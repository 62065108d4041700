package node

import (
	"errors"
	"log/slog"
	"path/filepath"

	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/egress"
	"github.com/kilnvm/kiln/node/internal/egress/policy"
)

// EgressConfig bounds what sandboxes may reach, and says how the node gets there.
// docs/network.md describes the rules.
type EgressConfig struct {
	Allow       []string `toml:"allow"`        // if not nil, no sandbox reaches more
	Deny        []string `toml:"deny"`         // no sandbox reaches these
	Open        []string `toml:"open"`         // private and other closed addresses to treat as public
	ClosedPorts []uint16 `toml:"closed_ports"` // nil means port 25

	DNS    []string `toml:"dns"`    // empty means the host's servers
	Source []string `toml:"source"` // at most one address of each family
	Proxy  string   `toml:"proxy"`  // socks5:// or http://

	LogSize Bytes `toml:"log_size"` // zero means 256 MiB
}

func openEgress(u *undo.Stack, config Config, _ *parts, log *slog.Logger) (*egress.Service, error) {
	c := config.Egress
	if c.LogSize != 0 && c.LogSize < 1<<20 {
		return nil, errors.New(`[egress] log_size: it must be at least 1MiB; write it with a unit, like "1GiB"`)
	}
	service, err := egress.Open(egress.Config{
		Ceiling: policy.CeilingConfig{Allow: c.Allow, Deny: c.Deny, Open: c.Open, ClosedPorts: c.ClosedPorts},
		DNS:     c.DNS, Source: c.Source, Proxy: c.Proxy,
		LogDir: filepath.Join(config.DataDir, "egress"), LogSize: int64(c.LogSize), Log: log,
	})
	if err != nil {
		return nil, err
	}
	u.Push(service.Close)
	return service, nil
}
