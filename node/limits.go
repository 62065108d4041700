package node

import (
	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/sandbox"
)

// LimitsConfig holds the limits of a sandbox that asks for none, which are also the
// most that one may ask for. A zero field has the default that docs/ingress.md gives.
type LimitsConfig struct {
	NetworkBytesPerSecond Bytes `toml:"network_bytes_per_second"`
	Connections           int   `toml:"connections"`
	DiskBytesPerSecond    Bytes `toml:"disk_bytes_per_second"`
	DiskOpsPerSecond      int64 `toml:"disk_ops_per_second"`
}

var (
	defaultLimits = api.Limits{NetworkBytesPerSecond: 256 << 20, Connections: 1024, DiskBytesPerSecond: 512 << 20, DiskOpsPerSecond: 20_000}
	// highestLimits are beyond any hardware, and within what both VMMs accept.
	highestLimits = api.Limits{NetworkBytesPerSecond: 1 << 40, Connections: 1 << 20, DiskBytesPerSecond: 1 << 40, DiskOpsPerSecond: 1 << 30}
)

func (c LimitsConfig) resolve() api.Limits {
	return sandbox.OverLimits(api.Limits{
		NetworkBytesPerSecond: int64(c.NetworkBytesPerSecond), Connections: c.Connections,
		DiskBytesPerSecond: int64(c.DiskBytesPerSecond), DiskOpsPerSecond: c.DiskOpsPerSecond,
	}, defaultLimits)
}

func (c LimitsConfig) check() error { return sandbox.CheckLimits(c.resolve(), highestLimits) }
