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
	"sync/atomic"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/cluster/lease"
	"github.com/kilnvm/kiln/internal/cgroup"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/hardware"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/seam"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/appliance"
	"github.com/kilnvm/kiln/node/internal/fleet"
	"github.com/kilnvm/kiln/node/internal/fleet/rpc"
	"github.com/kilnvm/kiln/node/internal/httpapi/e2b/uploads"
	"github.com/kilnvm/kiln/node/internal/identity"
	"github.com/kilnvm/kiln/node/internal/network/egress"
	"github.com/kilnvm/kiln/node/internal/observe/activity"
	"github.com/kilnvm/kiln/node/internal/observe/audit"
	"github.com/kilnvm/kiln/node/internal/observe/metrics"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/sandbox"
	"github.com/kilnvm/kiln/node/internal/sandbox/pool"
	"github.com/kilnvm/kiln/node/internal/sandbox/share"
	"github.com/kilnvm/kiln/node/internal/secret"
	"github.com/kilnvm/kiln/node/internal/sentinel"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates"
	"github.com/kilnvm/kiln/node/internal/tenancy"
	"github.com/kilnvm/kiln/node/internal/tenancy/auth"
	"github.com/kilnvm/kiln/node/internal/tenancy/encryption"
	"github.com/kilnvm/kiln/node/internal/tenancy/signon"
	"github.com/kilnvm/kiln/node/internal/tenancy/usage"
	"github.com/kilnvm/kiln/node/internal/webhook"
)

// parts is all of a node but its HTTP server.
type parts struct {
	config      Config
	log         *slog.Logger
	descriptors descriptors
	undo        undo.Stack // closes what has been opened

	db        *state.DB
	host      *microvm.Host
	objects   store.Store
	keys      *keyring.Keyring
	fleetKey  *encryption.FleetKey // nil on a node with no secret
	upkeep    *encryption.Upkeep
	chunks    *chunkstore.Store
	cache     *snapshots.Cache
	gate      *admission.Gate
	queue     *admission.Queue
	refusals  admission.Refusals
	tenants   *tenancy.Registry
	usage     *usage.Ledger
	egress    *egress.Service
	secrets   *secret.Service
	issuer    *identity.Issuer // nil unless one is configured
	signOn    *signon.Service
	webhooks  *webhook.Service
	catalog   *templates.Catalog
	uploads   *uploads.Store
	owner     *owner.Node
	pools     *pool.Set
	shares    *share.Relay
	sandboxes *sandbox.Sandboxes
	sentinel  *sentinel.Keeper     // nil unless the VMM is Firecracker
	appliance *appliance.Appliance // nil on any other host
	peers     *rpc.Net
	metrics   *metrics.Registry
	audit     *audit.Trail
	traced    context.Context // the base of every request
	recent    *activity.Recent
	hardware  atomic.Pointer[api.Hardware]

	cluster      *cluster.Cluster // nil outside a fleet
	peerListener net.Listener
	lease        *lease.Lease
	watcher      *owner.Watcher
	fleet        *fleet.Fleet
	shared       *shared // nil outside a fleet
}

// open makes the parts, each after those that it needs.
func (p *parts) open(ctx context.Context) error {
	p.peers, p.metrics = rpc.New(), metrics.New()
	for _, step := range []func(context.Context) error{
		p.openDataDir, p.openAudit, p.openTracing, p.openSignOn, p.openHost, p.openCluster, p.openStore, p.openKeys, p.openUsage, p.openSnapshots,
		p.openShared, p.openEgress, p.openSecrets, p.openIssuer, p.openWebhooks, p.openCatalog, p.openSandboxes, p.openPlatform, p.workAhead,
	} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	p.cache.Start(p.sandboxes.Maintenance.Held)
	p.runJobs(func(ctx context.Context) { p.catalog.KeepTidy(ctx, p.sandboxes.Maintenance.Held) })
	p.watchHardware()
	p.keepKeys()
	p.keepAccounts()
	p.keepShared()
	if err := p.openFleet(); err != nil {
		return err
	}
	p.runJobs(func(ctx context.Context) { p.sandboxes.Volumes.Run(ctx, p.sandboxes.Maintenance.Held) })
	return nil
}

// path names something in the data folder.
func (p *parts) path(name string) string { return filepath.Join(p.config.DataDir, name) }

func (p *parts) openDataDir(context.Context) (err error) {
	if err := os.MkdirAll(p.config.DataDir, 0o700); err != nil {
		return fmt.Errorf("%w; choose another folder with --data-dir", err)
	}
	if p.appliance, err = openAppliance(p.config, p.log); err != nil {
		return err
	}
	// The database's lock is the lock on the whole folder, so it comes first.
	if p.db, err = state.Open(p.path("kiln.db")); err != nil {
		return err
	}
	p.undo.Push(func() { _ = p.db.Close() })
	if err := errors.Join(auth.EnsureAdminKey(p.db, p.path(adminKeyFile)), os.RemoveAll(p.path("builds")), os.MkdirAll(p.path("builds"), 0o700)); err != nil {
		return err
	}
	if err := auth.EnsureConfiguredKey(p.db, p.config.OperatorKeySHA256); err != nil {
		return err
	}
	builds, err := activity.OpenBuilds(p.db.NodeID, p.path("build-logs"), p.log)
	if err != nil {
		return err
	}
	p.recent, p.db.Now = activity.New(builds), p.config.Now
	p.tenants, err = tenancy.Open(p.db)
	return err
}

// runJobs runs jobs until the node stops, which waits for them to return.
func (p *parts) runJobs(jobs ...func(context.Context)) {
	ctx, stop := context.WithCancel(context.Background())
	var work sync.WaitGroup
	for _, job := range jobs {
		work.Go(func() { job(ctx) })
	}
	p.undo.Push(func() {
		stop()
		work.Wait()
	})
}

// warnings are what the operator should mend.
func (p *parts) warnings() []string {
	return slices.Concat(p.host.Warnings, p.sentinel.Warnings(), hardware.Warnings(*p.hardware.Load()), p.appliance.Warnings(), p.storeWarnings(), p.snapshotWarnings(), p.upkeep.Warnings(), p.sandboxes.Directory.Warnings())
}

func openGate(ctx context.Context, config Config, vms cgroup.Group) (*admission.Gate, error) {
	a := config.Admission
	meter := &admission.Meter{CPUs: a.CPUs, Memory: int64(a.Memory), DataDir: config.DataDir, Cgroups: cgroup.MemoryLimited(), VMs: vms}
	gate := admission.New(admission.Policy{
		CPURatio: a.CPUOvercommit, MemoryRatio: a.MemoryOvercommit, DiskRatio: a.DiskOvercommit,
		MemoryReserve: int64(a.MemoryReserve), DiskReserve: int64(a.DiskReserve),
	}, seam.Or(ctx, meter.Measure))
	if gate.Disk.Measure = seam.Or(ctx, meter.MeasureDisk); vms == "" {
		return gate, nil
	}
	// Overcommitted guests then run out among themselves, and the node does not.
	memory, _ := gate.Rooms()
	high, most := memory.GuestLimits()
	return gate, errors.Join(vms.Set("memory.high", high), vms.Set("memory.max", most))
}
