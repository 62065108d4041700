package node

import (
	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/sandbox/access"
)

// LimitsConfig holds the limits of a sandbox that asks for none, which are also the
// most that one may ask for. A zero field has the default that docs/ingress.md gives.
type LimitsConfig struct {
	NetworkBytesPerSecond Bytes `toml:"network_bytes_per_second"` // In each direction. Zero means 256 MiB.
	Connections           int   `toml:"connections"`              // Inbound, and as many outbound. Zero means 1,024.
	DiskBytesPerSecond    Bytes `toml:"disk_bytes_per_second"`    // On each of its two disks. Zero means 512 MiB.
	DiskOpsPerSecond      int64 `toml:"disk_ops_per_second"`      // On each of its two disks. Zero means 20,000.
}

var (
	defaultLimits = api.Limits{NetworkBytesPerSecond: 256 << 20, Connections: 1024, DiskBytesPerSecond: 512 << 20, DiskOpsPerSecond: 20_000}
	// highestLimits are beyond any hardware, and within what both VMMs accept.
	highestLimits = api.Limits{NetworkBytesPerSecond: 1 << 40, Connections: 1 << 20, DiskBytesPerSecond: 1 << 40, DiskOpsPerSecond: 1 << 30}
)

func (c LimitsConfig) resolve() api.Limits {
	return access.OverLimits(api.Limits{
		NetworkBytesPerSecond: int64(c.NetworkBytesPerSecond), Connections: c.Connections,
		DiskBytesPerSecond: int64(c.DiskBytesPerSecond), DiskOpsPerSecond: c.DiskOpsPerSecond,
	}, defaultLimits)
}

func (c LimitsConfig) check() error { return access.CheckLimits(c.resolve(), highestLimits) }
