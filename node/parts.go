package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"github.com/kilnvm/kiln/internal/archive"
	"github.com/kilnvm/kiln/internal/cgroup"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/kernel"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/auth"
	"github.com/kilnvm/kiln/node/internal/catalog"
	"github.com/kilnvm/kiln/node/internal/library"
	"github.com/kilnvm/kiln/node/internal/sandbox"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/rootfs"
)

// parts is all of a node but its HTTP server.
type parts struct {
	db        *state.DB
	host      *microvm.Host
	gate      *admission.Gate
	catalog   *catalog.Catalog
	sandboxes *sandbox.Manager
}

func openParts(ctx context.Context, u *undo.Stack, config Config, log *slog.Logger) (p *parts, err error) {
	in := func(name string) string { return filepath.Join(config.DataDir, name) }
	if err := os.MkdirAll(config.DataDir, 0o700); err != nil {
		return nil, fmt.Errorf("%w; choose another folder with --data-dir", err)
	}
	p = &parts{}
	// The database's lock is the lock on the whole folder, so it comes first.
	if p.db, err = state.Open(in("kiln.db")); err != nil {
		return nil, err
	}
	u.Push(func() { _ = p.db.Close() })
	if err := errors.Join(auth.EnsureAdminKey(p.db, in(adminKeyFile)), os.RemoveAll(in("builds")), os.MkdirAll(in("builds"), 0o700)); err != nil {
		return nil, err
	}
	guest, guestKernel, err := guestFiles(config)
	if err != nil {
		return nil, err
	}
	stored, err := openArchive(config)
	if err != nil {
		return nil, err
	}
	p.host, err = microvm.OpenHost(microvm.HostConfig{
		VMM: config.VMM, Firecracker: config.Firecracker, CPUTemplate: config.CPUTemplate, Dir: config.DataDir, FirstUID: config.FirstUID,
	})
	if err != nil {
		return nil, err
	}
	u.Push(p.host.Slots.Close)
	if p.gate, err = openGate(config, p.host.Slots.Cgroup); err != nil {
		return nil, err
	}
	snapshots, err := library.New(in("snapshots"), p.db.NodeID, stored, log)
	if err != nil {
		return nil, err
	}
	p.catalog = catalog.New(catalog.Config{
		DB: p.db, Host: p.host, Library: snapshots, Archive: stored, Gate: p.gate, Log: log,
		WorkDir: in("builds"), DefaultSize: config.defaultSize(), Guest: guest, Kernel: guestKernel,
		Images: imageOptions(config), StartTimeout: config.Sandbox.StartTimeout.Duration,
	})
	if config.Now == nil {
		config.Now = time.Now
	}
	p.sandboxes, err = sandbox.Open(ctx, sandbox.Config{
		DB: p.db, Host: p.host, Library: snapshots, Catalog: p.catalog, Archive: stored, Gate: p.gate, Log: log,
		MachinesDir: in("machines"), StartTimeout: config.Sandbox.StartTimeout.Duration, Now: config.Now,
		Retention: config.Sandbox.Retention.Duration, CheckpointRetention: config.Sandbox.CheckpointRetention.Duration,
	})
	if err != nil {
		return nil, err
	}
	u.Push(p.sandboxes.Close)
	return p, nil
}

// guestFiles checks at the start what the first build will need.
func guestFiles(config Config) (guest string, find func(context.Context, func(string)) (*kernel.Kernel, error), err error) {
	self, _ := os.Executable()
	guest = cmp.Or(config.Guest, filepath.Join(filepath.Dir(self), "kiln-guest"))
	if _, err := os.Stat(guest); err != nil {
		return "", nil, fmt.Errorf("find the guest agent: %w; `make build` puts kiln-guest beside kiln, or set the key guest", err)
	}
	if config.Kernel == "" {
		return guest, func(ctx context.Context, progress func(string)) (*kernel.Kernel, error) {
			return kernel.Find(ctx, kernel.Options{Progress: progress})
		}, nil
	}
	_, err = kernel.Open(config.Kernel)
	return guest, func(context.Context, func(string)) (*kernel.Kernel, error) { return kernel.Open(config.Kernel) }, err
}

func openArchive(config Config) (*archive.Archive, error) {
	folder := url.URL{Scheme: "file", Path: filepath.Join(config.DataDir, "store")}
	objects, err := store.Open(cmp.Or(config.Store, folder.String()), store.S3Options(config.S3))
	if err != nil {
		return nil, err
	}
	keys := map[string]keyring.Config{}
	for name, tenant := range config.Tenants {
		// A key under a mistyped name would leave the real tenant's data in the clear.
		if name != state.DefaultTenant {
			return nil, fmt.Errorf("[tenants.%s]: there is no such tenant; the only one is %q", name, state.DefaultTenant)
		}
		keys[name] = keyring.Config{AgeIdentity: tenant.Key.AgeIdentity, Vault: (*keyring.VaultConfig)(tenant.Key.Vault)}
	}
	ring, err := keyring.New(keys)
	if err != nil {
		return nil, err
	}
	return archive.New(objects, ring), nil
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
