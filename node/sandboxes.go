package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/node/internal/sandbox"
	"github.com/kilnvm/kiln/node/internal/sandbox/access"
	"github.com/kilnvm/kiln/node/internal/sandbox/clock"
	"github.com/kilnvm/kiln/node/internal/sandbox/disks"
	"github.com/kilnvm/kiln/node/internal/sandbox/expiry"
	"github.com/kilnvm/kiln/node/internal/sandbox/launch"
	"github.com/kilnvm/kiln/node/internal/sandbox/pool"
	"github.com/kilnvm/kiln/node/internal/sandbox/share"
	"github.com/kilnvm/kiln/node/internal/sandbox/teardown"
	"github.com/kilnvm/kiln/node/internal/templates"
	"github.com/kilnvm/kiln/node/internal/volume"
)

// SandboxConfig holds the size of templates that state none, and time limits.
type SandboxConfig struct {
	CPUs                int      `toml:"cpus"`                 // Of a template that states none.
	Memory              Bytes    `toml:"memory"`               // Of a template that states none.
	Disk                Bytes    `toml:"disk"`                 // Of a template that states none.
	MaxCPUs             int      `toml:"max_cpus"`             // That a sandbox can grow to, if its template states none. Zero means 4.
	MaxMemory           Bytes    `toml:"max_memory"`           // Likewise. Zero means 8 GiB.
	StartTimeout        Duration `toml:"start_timeout"`        // For a boot or a restore.
	WaitForRoom         Duration `toml:"wait_for_room"`        // For E2B's routes, and for a call that wakes a paused sandbox. Zero means 40s, which leaves 20 of the SDKs' 60 for the start.
	Retention           Duration `toml:"retention"`            // How long a paused or failed sandbox is kept, unless it or its tenant has a retention. Zero means until it is deleted.
	CheckpointRetention Duration `toml:"checkpoint_retention"` // How long rolling checkpoints are kept. A sandbox's newest ten always stay.
}

var defaultSandbox = SandboxConfig{
	CPUs: 1, Memory: 512 << 20, Disk: 8 << 30, StartTimeout: Duration{microvm.DefaultStartTimeout},
	CheckpointRetention: Duration{7 * day},
}

func (s SandboxConfig) size() api.Size {
	return api.Size{CPUs: s.CPUs, MemoryBytes: int64(s.Memory), DiskBytes: int64(s.Disk)}
}

func (s SandboxConfig) maximum() api.Maximum {
	return api.Maximum{MaxCPUs: cmp.Or(s.MaxCPUs, 4), MaxMemoryBytes: cmp.Or(int64(s.MaxMemory), 8<<30)}
}

func (s SandboxConfig) waitForRoom() time.Duration {
	return cmp.Or(s.WaitForRoom.Duration, 40*time.Second)
}

func (s SandboxConfig) check() error {
	if wait := s.waitForRoom(); wait < time.Second || wait > time.Hour {
		return errors.New("sandbox.wait_for_room is from 1s to 1h")
	}
	if min(s.StartTimeout.Duration, s.CheckpointRetention.Duration) <= 0 {
		return errors.New("sandbox.start_timeout and sandbox.checkpoint_retention must be above zero")
	}
	if r := s.Retention.Duration; r != 0 && r < time.Second {
		return errors.New("sandbox.retention is at least a second; leave it out to keep sandboxes until they are deleted")
	}
	if err := cmp.Or(templates.CheckSize(s.size()), templates.CheckMaximum(api.Maximum{MaxCPUs: s.MaxCPUs, MaxMemoryBytes: int64(s.MaxMemory)}, s.size())); err != nil {
		return fmt.Errorf("[sandbox]: %w", err)
	}
	return nil
}

func (p *parts) openSandboxes(ctx context.Context) error {
	disks, err := disks.Open(p.path("machines"), p.db.NodeID, p.cache, p.log)
	if err != nil {
		return err
	}
	p.undo.Push(disks.Close)
	if !p.host.Reflink {
		disks.Reserve = p.cache.Reserve
	}
	p.openOwner()
	teardown := teardown.New(disks, p.gate.Short, p.log)
	p.undo.Push(teardown.Close)
	p.pools = pool.New(pool.Config{
		DB: p.db, Host: p.host, Catalog: p.catalog, Disks: disks, Teardown: teardown, Gate: p.gate, Log: p.log,
		Base: p.config.Pool.base(), Standby: p.config.Pool.Standby.Duration,
		CA: func(ctx context.Context, tenant string) (string, error) { return p.secrets.Prepare(ctx, tenant, nil) },
	})
	p.undo.Push(p.pools.Close)
	volumes, err := volume.Open(volume.Config{
		DB: p.db, Chunks: p.chunks, Snapshots: p.cache, Tenants: p.tenants, HoldNewFormats: p.holdNewFormats, Happened: p.metrics.Happened, Log: p.log,
	})
	if err != nil {
		return err
	}
	p.shares = share.New(p.log)
	launcher := &launch.Launcher{
		Volumes: volumes, Shares: p.shares, BootFiles: p.catalog.Builder.BootFiles, Maximum: p.config.Sandbox.maximum(),
		Host: p.host, Snapshots: p.cache, Disks: disks, Teardown: teardown, Pools: p.pools, Timeout: p.config.Sandbox.StartTimeout.Duration, Log: p.log,
		Access: &access.Control{
			Egress: p.egress, Secrets: p.secrets, Tenants: p.tenants, Issuer: p.issuer, Limits: p.config.Limits.resolve(),
			HasEgress: p.host.Driver.Platform().Network != "user", HoldNewFormats: p.holdNewFormats,
		},
	}
	durability := api.DurabilityLocal
	if p.cluster != nil {
		durability = api.DurabilityStored
	}
	p.sandboxes, err = sandbox.Open(ctx, sandbox.Config{
		DB: p.db, Launcher: launcher, Owner: p.owner, Catalog: p.catalog, Gate: p.gate, Queue: p.queue, Tenants: p.tenants, Log: p.log,
		Expiry:     expiry.Policy{Retention: p.config.Sandbox.Retention.Duration, CheckpointRetention: p.config.Sandbox.CheckpointRetention.Duration},
		Durability: durability, WakePatience: p.config.Sandbox.waitForRoom(), OnHold: p.appliance.Trial(), Happened: p.metrics.Happened, Created: p.created, Woke: p.metrics.Woke,
		Now: p.config.Now, Clock: clock.Open(p.path("clock.json"), p.config.Now, clock.ThisHost, p.log),
	})
	if err != nil {
		return err
	}
	p.undo.Push(p.sandboxes.Close)
	if a := p.appliance; a != nil {
		a.Sandboxes, a.Records, a.Platform = p.sandboxes.Maintenance, p.db.Sandboxes, api.Platform(p.host.Driver.Platform())
		a.BeyondRelease1 = p.db.BeyondRelease1
	}
	return nil
}
