package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/dockerfile"
	"github.com/kilnvm/kiln/kernel"
	"github.com/kilnvm/kiln/node/internal/httpapi/e2b/uploads"
	"github.com/kilnvm/kiln/node/internal/templates"
	"github.com/kilnvm/kiln/node/internal/templates/scratch"
	"github.com/kilnvm/kiln/rootfs"
)

// TemplatesConfig bounds what the node keeps of templates unasked.
type TemplatesConfig struct {
	UnusedSize Bytes `toml:"unused_size"` // Of each tenant's builds that have no tag. Those from checkpoints are never deleted.
	MaxSizes   int   `toml:"max_sizes"`   // Of one build, beside its own, for each tenant.
}

// BuildsConfig bounds builds, and sizes a Dockerfile's VM unless a request does.
type BuildsConfig struct {
	CPUs      int      `toml:"cpus"`       // For RUN, unless the template is larger.
	Memory    Bytes    `toml:"memory"`     // For RUN, unless the template is larger.
	Disk      Bytes    `toml:"disk"`       // For RUN, unless the template is larger.
	Timeout   Duration `toml:"timeout"`    // Of any build. A request may ask for less.
	CacheSize Bytes    `toml:"cache_size"` // Of steps and cache mounts, for all tenants together.
}

func (b BuildsConfig) size() api.Size {
	return api.Size{CPUs: b.CPUs, MemoryBytes: int64(b.Memory), DiskBytes: int64(b.Disk)}
}

// ImagesConfig bounds the images that the node converts.
type ImagesConfig struct {
	MaxSize    Bytes `toml:"max_size"`    // Unpacked. Zero means 128 GiB.
	MaxEntries int   `toml:"max_entries"` // Zero means 2,000,000.
	MaxDepth   int   `toml:"max_depth"`   // Of a path. Zero means 256.
	CacheSize  Bytes `toml:"cache_size"`  // Of pulled layers. Zero means 20 GiB.
}

// RegistryConfig says how to reach one image registry.
type RegistryConfig struct {
	Mirrors []string `toml:"mirrors"` // URLs to try before the registry itself.
	CAFile  string   `toml:"ca_file"` // PEM roots, beside the system's.
	// Check no certificate, and allow plain HTTP. Anyone on the way can then read the logins
	// that are sent, and replace the images. For a private CA, use ca_file.
	Insecure bool `toml:"insecure"`
}

var (
	defaultBuilds    = BuildsConfig{CPUs: 1, Memory: 2 << 30, Disk: 16 << 30, Timeout: Duration{4 * time.Hour}, CacheSize: 20 << 30}
	defaultTemplates = TemplatesConfig{UnusedSize: 20 << 30, MaxSizes: 8}
)

func (c Config) checkTemplates() error {
	if c.Builds.Timeout.Duration <= 0 || c.Builds.CacheSize < 0 {
		return errors.New("builds.timeout must be above zero, and builds.cache_size cannot be negative")
	}
	if c.Templates.UnusedSize < 0 || c.Templates.MaxSizes < 0 {
		return errors.New("templates.unused_size and templates.max_sizes cannot be negative")
	}
	if err := templates.CheckSize(c.Builds.size()); err != nil {
		return fmt.Errorf("[builds]: %w", err)
	}
	return nil
}

func (p *parts) openCatalog(context.Context) error {
	guest, guestKernel, err := guestFiles(p.config)
	if err != nil {
		return err
	}
	steps, err := dockerfile.OpenCache(p.path("steps"), int64(p.config.Builds.CacheSize))
	if err != nil {
		return err
	}
	space := scratch.New(p.gate)
	if p.uploads, err = uploads.Open(p.path("uploads"), p.path("builds"), space); err != nil {
		return err
	}
	p.catalog, err = templates.New(templates.Config{
		DB: p.db, Host: p.host, Snapshots: p.cache, Secrets: p.secrets, Gate: p.gate, Queue: p.queue, Tenants: p.tenants, Log: p.log,
		UnusedSize: int64(p.config.Templates.UnusedSize), MaxSizes: p.config.Templates.MaxSizes, Fleet: p.shared.forCatalog(), HoldNewFormats: p.holdNewFormats,
		Building: templates.BuilderConfig{
			Egress: p.egress, Scratch: space, WorkDir: p.path("builds"), DefaultSize: p.config.Sandbox.size(), DefaultMaximum: p.config.Sandbox.maximum(), Guest: guest, Kernel: guestKernel,
			Images: imageOptions(p.config), StartTimeout: p.config.Sandbox.StartTimeout.Duration,
			Steps: steps, StepSize: p.config.Builds.size(), Timeout: p.config.Builds.Timeout.Duration,
		},
	})
	if err != nil {
		return err
	}
	p.undo.Push(p.catalog.Close)
	return nil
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

func imageOptions(config Config) rootfs.Options {
	// Tenants' logins pass through the node, so a setting made for Docker must not expose them.
	options := rootfs.Options{StrictTLS: true, Registries: map[string]rootfs.Registry{}, Limits: rootfs.Limits{
		Size: int64(config.Images.MaxSize), Entries: config.Images.MaxEntries, Depth: config.Images.MaxDepth, CacheSize: int64(config.Images.CacheSize),
	}}
	for host, registry := range config.Registries {
		options.Registries[host] = rootfs.Registry(registry)
	}
	return options
}
