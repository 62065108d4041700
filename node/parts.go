package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/imagebuild/dockerfile"
	"github.com/kilnvm/kiln/internal/archive"
	"github.com/kilnvm/kiln/internal/cgroup"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/kernel"
	"github.com/kilnvm/kiln/node/internal/activity"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/audit"
	"github.com/kilnvm/kiln/node/internal/auth"
	"github.com/kilnvm/kiln/node/internal/catalog"
	"github.com/kilnvm/kiln/node/internal/egress"
	"github.com/kilnvm/kiln/node/internal/fleet"
	"github.com/kilnvm/kiln/node/internal/host"
	"github.com/kilnvm/kiln/node/internal/library"
	"github.com/kilnvm/kiln/node/internal/machines"
	"github.com/kilnvm/kiln/node/internal/metrics"
	"github.com/kilnvm/kiln/node/internal/peer"
	"github.com/kilnvm/kiln/node/internal/pool"
	"github.com/kilnvm/kiln/node/internal/sandbox"
	"github.com/kilnvm/kiln/node/internal/secret"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
	"github.com/kilnvm/kiln/node/internal/usage"
	"github.com/kilnvm/kiln/rootfs"
)

// parts is all of a node but its HTTP server.
type parts struct {
	db        *state.DB
	host      *microvm.Host
	objects   store.Store
	keys      *keyring.Keyring
	archive   *archive.Archive
	gate      *admission.Gate
	tenants   *tenancy.Registry
	usage     *usage.Ledger
	egress    *egress.Service
	secrets   *secret.Service
	catalog   *catalog.Catalog
	sandboxes *sandbox.Manager
	appliance *host.Appliance // nil on any other host
	peers     *peer.Net
	metrics   *metrics.Registry
	audit     *audit.Trail
	recent    *activity.Recent
	slots     int // how many spares to keep

	cluster      *cluster.Cluster // nil outside a fleet
	peerListener net.Listener
	fleet        *fleet.Fleet
	shared       *shared // nil outside a fleet
}

func openParts(ctx context.Context, u *undo.Stack, config Config, log *slog.Logger) (_ *parts, err error) {
	in := func(name string) string { return filepath.Join(config.DataDir, name) }
	if err := os.MkdirAll(config.DataDir, 0o700); err != nil {
		return nil, fmt.Errorf("%w; choose another folder with --data-dir", err)
	}
	p := &parts{peers: peer.New(), metrics: metrics.New()}
	// Whatever would change a stored format must wait until p.appliance.Trial() is nil.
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
	if err := p.openCluster(ctx, u, config, log); err != nil {
		return nil, err
	}
	guest, guestKernel, err := guestFiles(config)
	if err != nil {
		return nil, err
	}
	if err := p.openArchive(config, log); err != nil {
		return nil, err
	}
	snapshots, err := library.New(in("snapshots"), p.db.NodeID, p.archive, log)
	if err != nil {
		return nil, err
	}
	if err := p.openShared(ctx, u, config, snapshots, log); err != nil {
		return nil, err
	}
	p.host, err = microvm.OpenHost(microvm.HostConfig{
		VMM: config.VMM, Firecracker: config.Firecracker, CPUTemplate: config.CPUTemplate, Dir: config.DataDir, FirstUID: config.FirstUID,
	})
	if err != nil {
		return nil, err
	}
	u.Push(p.host.Slots.Close)
	p.host.DiskLimit = sandbox.DiskLimit(config.Limits.resolve())
	if p.gate, err = openGate(config, p.host.Slots.Cgroup); err != nil {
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
	steps, err := dockerfile.OpenCache(in("steps"), int64(config.Builds.CacheSize))
	if err != nil {
		return nil, err
	}
	p.catalog, err = catalog.New(catalog.Config{
		DB: p.db, Host: p.host, Library: snapshots, Archive: p.archive, Egress: p.egress, Secrets: p.secrets, Gate: p.gate, Tenants: p.tenants, Log: log,
		WorkDir: in("builds"), DefaultSize: config.defaultSize(), Guest: guest, Kernel: guestKernel,
		Images: imageOptions(config), StartTimeout: config.Sandbox.StartTimeout.Duration,
		Steps: steps, BuilderSize: config.Builds.size(), BuildTimeout: config.Builds.Timeout.Duration,
		UnusedSize: int64(config.Templates.UnusedSize), MaxSizes: config.Templates.MaxSizes, Fleet: p.shared.forCatalog(),
	})
	if err != nil {
		return nil, err
	}
	u.Push(p.catalog.Close)
	disks, err := machines.Open(in("machines"), p.db.NodeID, log)
	if err != nil {
		return nil, err
	}
	pools := pool.New(pool.Config{DB: p.db, Host: p.host, Catalog: p.catalog, Machines: disks, Gate: p.gate, Log: log, Base: config.Pool.base()})
	p.sandboxes, err = sandbox.Open(ctx, sandbox.Config{
		DB: p.db, Host: p.host, Library: snapshots, Catalog: p.catalog, Archive: p.archive, Egress: p.egress, Secrets: p.secrets, Gate: p.gate, Tenants: p.tenants, Log: log,
		Happened: p.metrics.Happened, OnHold: p.appliance.Trial(), Lease: p.holdLease(u, config.Cluster, log),
		Machines: disks, Pools: pools, StartTimeout: config.Sandbox.StartTimeout.Duration, Now: config.Now, Limits: config.Limits.resolve(),
		Retention: config.Sandbox.Retention.Duration, CheckpointRetention: config.Sandbox.CheckpointRetention.Duration,
	})
	if err != nil {
		return nil, err
	}
	u.Push(p.sandboxes.Close)
	if a := p.appliance; a != nil {
		a.Sandboxes, a.Records, a.Platform = p.sandboxes, p.db.Sandboxes, api.Platform(p.host.Driver.Platform())
	}
	if err := p.workAhead(u, config.Pool, log); err != nil {
		return nil, err
	}
	p.keepAccounts(u, log)
	p.keepShared(u)
	return p, p.openFleet(config, log)
}

// guestFiles checks at the start what the first build will need.
func guestFiles(config Config) (guest string, find func(context.Context, func(string)) (*kernel.Kernel, error), err error) {
	self, _ := os.Executable()
	guest = cmp.Or(config.Guest, filepath.Join(filepath.Dir(self), "kiln-guest"))
	if _, err := os.Stat(guest); err != nil {
		return "", nil, fmt.Errorf("find the guest agent: %w; `make build` and `go install ./cmd/...` put kiln-guest beside kiln, or set the key guest", err)
	}
	if config.Kernel == "" {
		return guest, func(ctx context.Context, progress func(string)) (*kernel.Kernel, error) {
			return kernel.Find(ctx, kernel.Options{Progress: progress})
		}, nil
	}
	_, err = kernel.Open(config.Kernel)
	return guest, func(context.Context, func(string)) (*kernel.Kernel, error) { return kernel.Open(config.Kernel) }, err
}

func (p *parts) openArchive(config Config, log *slog.Logger) error {
	folder := url.URL{Scheme: "file", Path: filepath.Join(config.DataDir, "store")}
	objects, err := store.Open(cmp.Or(config.Store, folder.String()), store.S3Options(config.S3))
	if err != nil {
		return err
	}
	ring, err := openKeyring(config, p.tenants, log)
	if err != nil {
		return err
	}
	p.objects, p.keys, p.archive = objects, ring, archive.New(objects, ring)
	return nil
}

func openGate(config Config, vms cgroup.Group) (*admission.Gate, error) {
	a := config.Admission
	meter := admission.Meter{CPUs: a.CPUs, Memory: int64(a.Memory), DataDir: config.DataDir, Cgroups: cgroup.MemoryLimited(), VMs: vms}
	gate := admission.New(admission.Policy{
		CPURatio: a.CPUOvercommit, MemoryRatio: a.MemoryOvercommit, DiskRatio: a.DiskOvercommit,
		MemoryReserve: int64(a.MemoryReserve), DiskReserve: int64(a.DiskReserve),
	}, meter.Measure)
	if vms == "" {
		return gate, nil
	}
	// Overcommitted guests then run out among themselves, and the node does not.
	return gate, vms.Set("memory.max", gate.GuestMemory())
}

func imageOptions(config Config) rootfs.Options {
	options := rootfs.Options{Registries: map[string]rootfs.Registry{}, Limits: rootfs.Limits{
		Size: int64(config.Images.MaxSize), Entries: config.Images.MaxEntries, Depth: config.Images.MaxDepth, CacheSize: int64(config.Images.CacheSize),
	}}
	for host, registry := range config.Registries {
		options.Registries[host] = rootfs.Registry(registry)
	}
	return options
}
