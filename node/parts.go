package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/cluster/lease"
	"github.com/kilnvm/kiln/internal/cgroup"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/seam"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/appliance"
	"github.com/kilnvm/kiln/node/internal/fleet"
	"github.com/kilnvm/kiln/node/internal/fleet/rpc"
	"github.com/kilnvm/kiln/node/internal/network/egress"
	"github.com/kilnvm/kiln/node/internal/observe/activity"
	"github.com/kilnvm/kiln/node/internal/observe/audit"
	"github.com/kilnvm/kiln/node/internal/observe/metrics"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/sandbox"
	"github.com/kilnvm/kiln/node/internal/sandbox/pool"
	"github.com/kilnvm/kiln/node/internal/secret"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates"
	"github.com/kilnvm/kiln/node/internal/tenancy"
	"github.com/kilnvm/kiln/node/internal/tenancy/auth"
	"github.com/kilnvm/kiln/node/internal/tenancy/encryption"
	"github.com/kilnvm/kiln/node/internal/tenancy/usage"
)

// parts is all of a node but its HTTP server.
type parts struct {
	db        *state.DB
	host      *microvm.Host
	objects   store.Store
	keys      *keyring.Keyring
	fleetKey  *encryption.FleetKey // nil on a node with no secret
	upkeep    *encryption.Upkeep
	chunks    *chunkstore.Store
	cache     *snapshots.Cache
	gate      *admission.Gate
	tenants   *tenancy.Registry
	usage     *usage.Ledger
	egress    *egress.Service
	secrets   *secret.Service
	catalog   *templates.Catalog
	owner     *owner.Node
	pools     *pool.Set
	sandboxes *sandbox.Sandboxes
	appliance *appliance.Appliance // nil on any other host
	peers     *rpc.Net
	metrics   *metrics.Registry
	audit     *audit.Trail
	recent    *activity.Recent
	slots     int // how many spares to keep

	cluster      *cluster.Cluster // nil outside a fleet
	peerListener net.Listener
	lease        *lease.Lease
	watcher      *owner.Watcher
	fleet        *fleet.Fleet
	shared       *shared // nil outside a fleet
}

func openParts(ctx context.Context, u *undo.Stack, config Config, log *slog.Logger) (_ *parts, err error) {
	in := func(name string) string { return filepath.Join(config.DataDir, name) }
	if err := config.checkEncrypted(); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(config.DataDir, 0o700); err != nil {
		return nil, fmt.Errorf("%w; choose another folder with --data-dir", err)
	}
	p := &parts{peers: rpc.New(), metrics: metrics.New()}
	if p.appliance, err = openAppliance(config, log); err != nil {
		return nil, err
	}
	// The database's lock is the lock on the whole folder, so it comes first.
	if p.db, err = state.Open(in("kiln.db")); err != nil {
		return nil, err
	}
	u.Push(func() { _ = p.db.Close() })
	if err := errors.Join(auth.EnsureAdminKey(p.db, in(adminKeyFile)), os.RemoveAll(in("builds")), os.MkdirAll(in("builds"), 0o700)); err != nil {
		return nil, err
	}
	if err := auth.EnsureConfiguredKey(p.db, config.OperatorKeySHA256); err != nil {
		return nil, err
	}
	p.recent = activity.New(p.db.NodeID)
	if err := p.openAudit(u, config, log); err != nil {
		return nil, err
	}
	if config.Now == nil {
		config.Now = time.Now
	}
	p.db.Now = config.Now
	if p.tenants, err = tenancy.Open(p.db); err != nil {
		return nil, err
	}
	if err := p.openHost(ctx, u, config); err != nil {
		return nil, err
	}
	if err := p.openCluster(ctx, u, config, log); err != nil {
		return nil, err
	}
	if err := p.openStore(ctx, config, log); err != nil {
		return nil, err
	}
	if err := p.openKeys(ctx, config, log); err != nil {
		return nil, err
	}
	p.chunks = chunkstore.New(p.objects, p.keys)
	if p.gate, err = openGate(ctx, config, p.host.Slots.Cgroup); err != nil {
		return nil, err
	}
	p.cache, err = snapshots.New(snapshots.Config{Dir: in("snapshots"), Node: p.db.NodeID, Chunks: p.chunks, Disk: p.gate, PrivateStore: config.hasPrivateStore(), Log: log})
	if err != nil {
		return nil, err
	}
	u.Push(p.cache.Close)
	if err := p.openShared(ctx, u, config, log); err != nil {
		return nil, err
	}
	if p.egress, err = openEgress(u, config, log); err != nil {
		return nil, err
	}
	p.usage = usage.New(p.db, p.objects, log)
	p.egress.Meter = p.sent
	if p.secrets, err = openSecrets(u, config, p, log); err != nil {
		return nil, err
	}
	if err := p.openCatalog(u, config, log); err != nil {
		return nil, err
	}
	if err := p.openSandboxes(ctx, u, config, log); err != nil {
		return nil, err
	}
	if a := p.appliance; a != nil {
		a.Sandboxes, a.Records, a.Platform = p.sandboxes.Maintenance, p.db.Sandboxes, api.Platform(p.host.Driver.Platform())
	}
	if err := p.workAhead(u, config.Pool, log); err != nil {
		return nil, err
	}
	p.cache.Start(p.sandboxes.Maintenance.Held)
	background(u, func(ctx context.Context) { p.catalog.KeepTidy(ctx, p.sandboxes.Maintenance.Held) })
	p.keepKeys(u, config, log)
	p.keepAccounts(u, log)
	p.keepShared(u)
	return p, p.openFleet(u, config, log)
}

// background runs jobs until u is run, which waits for them to return.
func background(u *undo.Stack, jobs ...func(context.Context)) {
	ctx, stop := context.WithCancel(context.Background())
	var work sync.WaitGroup
	for _, job := range jobs {
		work.Go(func() { job(ctx) })
	}
	u.Push(func() {
		stop()
		work.Wait()
	})
}

// warnings are what the operator should mend.
func (p *parts) warnings() []string {
	return slices.Concat(p.host.Warnings, p.appliance.Warnings(), p.storeWarnings(), p.upkeep.Warnings(), p.sandboxes.Directory.Warnings())
}

func openGate(ctx context.Context, config Config, vms cgroup.Group) (*admission.Gate, error) {
	a := config.Admission
	meter := admission.Meter{CPUs: a.CPUs, Memory: int64(a.Memory), DataDir: config.DataDir, Cgroups: cgroup.MemoryLimited(), VMs: vms}
	gate := admission.New(admission.Policy{
		CPURatio: a.CPUOvercommit, MemoryRatio: a.MemoryOvercommit, DiskRatio: a.DiskOvercommit,
		MemoryReserve: int64(a.MemoryReserve), DiskReserve: int64(a.DiskReserve),
	}, seam.Or(ctx, meter.Measure))
	if vms == "" {
		return gate, nil
	}
	// Overcommitted guests then run out among themselves, and the node does not.
	return gate, vms.Set("memory.max", gate.GuestMemory())
}
