package firecracker

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/mod/semver"

	"github.com/kilnvm/kiln/internal/cpu"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/internal/vmm"
)

// Releases are a node's own copies of Firecracker and its jailer, one for each snapshot format that
// it has met. A snapshot thus stays restorable after an upgrade, and the jailer runs only files
// that the node owns. It is safe for concurrent use.
type Releases struct {
	// Current is the one that boots guests.
	Current *Driver

	dir      string // has a folder for each format
	template cpuTemplate

	mu     sync.RWMutex
	others []*Driver // the newest first
}

// Open installs binary in dir, and finds the other releases there.
func Open(dir string, binary hostinfo.Firecracker, host cpu.Host, cpuTemplate string) (r *Releases, err error) {
	r = &Releases{dir: dir}
	if r.template, err = readCPUTemplate(cpuTemplate, host); err != nil {
		return nil, err
	}
	format, err := binary.SnapshotFormat()
	if err != nil {
		return nil, err
	}
	if r.Current, err = r.install(binary, format); err != nil {
		return nil, err
	}
	formats, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	for _, entry := range formats {
		if driver, err := r.open(entry.Name()); err == nil && entry.Name() != format {
			r.offer(driver)
		}
	}
	return r, nil
}

// Add installs a release for the sake of its snapshots, unless the node has its format in that
// version or a later one.
func (r *Releases) Add(binary hostinfo.Firecracker) error {
	format, err := binary.SnapshotFormat()
	if err != nil || !r.Wants(format, binary.Version) {
		return err
	}
	driver, err := r.install(binary, format)
	if err == nil {
		r.offer(driver)
	}
	return err
}

// Wants reports whether Add would install such a release. It takes none of a later format than
// the current one's, since Kiln may not know how to drive that.
func (r *Releases) Wants(format, version string) bool {
	kept := r.For(format)
	return semver.Compare(format, r.Current.platform.Format) < 0 && (kept == nil || semver.Compare(kept.platform.Version, version) < 0)
}

// Others lists all but the current one, the newest first.
func (r *Releases) Others() []*Driver {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return slices.Clone(r.others)
}

// For returns the other release of a format, or nil.
func (r *Releases) For(format string) *Driver {
	for _, driver := range r.Others() {
		if driver.platform.Format == format {
			return driver
		}
	}
	return nil
}

func (r *Releases) offer(driver *Driver) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.others = append(slices.DeleteFunc(r.others, func(d *Driver) bool { return d.platform.Format == driver.platform.Format }), driver)
	slices.SortFunc(r.others, func(a, b *Driver) int { return semver.Compare(b.platform.Format, a.platform.Format) })
}

func (r *Releases) install(binary hostinfo.Firecracker, format string) (*Driver, error) {
	if !binary.Static {
		return nil, fmt.Errorf("%s is dynamically linked and cannot run in a jail; use the official release (`kiln doctor --fix`)", binary.Path)
	}
	if err := errors.Join(keep(filepath.Join(r.dir, format, "firecracker"), binary.Path), keep(filepath.Join(r.dir, format, "jailer"), binary.Jailer)); err != nil {
		return nil, err
	}
	return r.open(format)
}

func (r *Releases) open(format string) (*Driver, error) {
	binary, err := hostinfo.FindFirecracker(filepath.Join(r.dir, format, "firecracker"))
	platform := vmm.Platform{
		VMM: Name, Version: binary.Version, Format: format, Network: "tap", HostKernel: hostinfo.KernelSeries(),
		CPU: hostinfo.CPUModel(), CPUTemplate: r.template.name, CPUFeatures: r.template.features,
	}
	if r.template.name != "" {
		// A template makes the models of one vendor look alike.
		platform.CPU = cpu.Vendor(platform.CPU)
	}
	return &Driver{binary: binary, template: r.template, platform: platform}, err
}

// Binary returns the node's copy.
func (d *Driver) Binary() hostinfo.Firecracker { return d.binary }

func keep(path, source string) error {
	content, err := os.ReadFile(source)
	if err != nil {
		return err
	}
	if kept, err := os.ReadFile(path); err == nil && bytes.Equal(kept, content) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return durable.WriteFile(path, content, 0o755)
}
