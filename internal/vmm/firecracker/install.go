package firecracker

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/internal/textfile"
	"github.com/kilnvm/kiln/internal/vmm"
)

// Install copies binary and its jailer into a folder of dir that is named for
// their snapshot format, and returns a driver for the copy and one for each other
// format there. A snapshot thus stays restorable after an upgrade, and the jailer
// runs only files that the node owns.
func Install(dir string, binary hostinfo.Firecracker, cpuTemplate string) (current *Driver, earlier []*Driver, err error) {
	if !binary.Static {
		return nil, nil, fmt.Errorf("%s is dynamically linked and cannot run in a jail; use the official release (`kiln doctor --fix`)", binary.Path)
	}
	template, err := readCPUTemplate(cpuTemplate)
	if err != nil {
		return nil, nil, err
	}
	format, err := binary.SnapshotFormat()
	if err != nil {
		return nil, nil, err
	}
	for name, source := range map[string]string{"firecracker": binary.Path, "jailer": binary.Jailer} {
		if err := keep(filepath.Join(dir, format, name), source); err != nil {
			return nil, nil, err
		}
	}
	formats, err := os.ReadDir(dir)
	if err != nil {
		return nil, nil, err
	}
	for _, entry := range formats {
		kept, err := hostinfo.FindFirecracker(filepath.Join(dir, entry.Name(), "firecracker"))
		switch {
		case entry.Name() == format && err != nil:
			return nil, nil, err
		case entry.Name() == format:
			current = newDriver(kept, format, template)
		case err == nil:
			earlier = append(earlier, newDriver(kept, entry.Name(), template))
		}
	}
	return current, earlier, nil
}

// Uninstall removes the driver's copy of Firecracker.
func (d *Driver) Uninstall() error { return os.RemoveAll(filepath.Dir(d.binary.Path)) }

func newDriver(binary hostinfo.Firecracker, format string, template cpuTemplate) *Driver {
	platform := vmm.Platform{
		VMM: Name, Version: binary.Version, Format: format, Network: "tap",
		CPU: hostinfo.CPUModel(), CPUTemplate: template.name, HostKernel: hostinfo.KernelSeries(),
	}
	if template.name != "" {
		// A template makes the models of one vendor look alike.
		platform.CPU, _, _ = strings.Cut(platform.CPU, "/")
	}
	return &Driver{binary: binary, template: template, platform: platform}
}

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

// cpuTemplate is one of Firecracker's static templates, a custom one, or neither.
type cpuTemplate struct {
	name   string // as platforms record it
	static string
	custom any
}

// maxTemplate is for a custom one. Unasked, Firecracker takes 50 KiB, which a dump of a
// whole CPU can pass.
const maxTemplate = 1 << 20

func readCPUTemplate(setting string) (cpuTemplate, error) {
	if !strings.ContainsAny(setting, "/.") {
		return cpuTemplate{name: setting, static: setting}, nil
	}
	content, err := textfile.Read(setting)
	if err != nil {
		return cpuTemplate{}, fmt.Errorf("read the CPU template: %w", err)
	}
	var custom any
	if err := json.Unmarshal(content, &custom); err != nil {
		return cpuTemplate{}, fmt.Errorf("the CPU template %s is not JSON: %w", setting, err)
	}
	// The name must not depend on how the file is laid out.
	canonical, err := json.Marshal(custom)
	if len(canonical) > maxTemplate {
		return cpuTemplate{}, fmt.Errorf("the CPU template %s is over 1 MiB; `cpu-template-helper template strip` makes one smaller", setting)
	}
	return cpuTemplate{name: fmt.Sprintf("custom-%.6x", sha256.Sum256(canonical)), custom: custom}, err
}
