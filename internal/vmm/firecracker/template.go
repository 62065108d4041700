package firecracker

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/kilnvm/kiln/internal/cpu"
	"github.com/kilnvm/kiln/internal/textfile"
)

// ErrCPUTemplate marks a fault of the node's config, for which no other VMM may stand in.
var ErrCPUTemplate = errors.New("cpu_template cannot work on this host")

// cpuTemplate is one of Firecracker's static templates, a custom one, or neither.
type cpuTemplate struct {
	name   string // as platforms record it
	static string
	custom *cpu.Template
	// features is what a guest gets. It is empty for a static template, which only Firecracker knows.
	features string
}

// maxTemplate is for a custom one. Unasked, Firecracker takes 50 KiB, which a dump of a
// whole CPU can pass.
const maxTemplate = 1 << 20

func readCPUTemplate(setting string, host cpu.Host) (cpuTemplate, error) {
	if setting == "" {
		return cpuTemplate{features: host.String()}, nil
	}
	if !strings.ContainsAny(setting, "/.") {
		return cpuTemplate{name: setting, static: setting}, nil
	}
	template, err := readCustomTemplate(setting, host)
	if err != nil {
		err = fmt.Errorf("%w: %s: %w; `kiln cluster cpu-template` writes one that suits a fleet", ErrCPUTemplate, setting, err)
	}
	return template, err
}

func readCustomTemplate(path string, host cpu.Host) (cpuTemplate, error) {
	content, err := textfile.Read(path)
	if err != nil {
		return cpuTemplate{}, err
	}
	var value any
	if err := json.Unmarshal(content, &value); err != nil {
		return cpuTemplate{}, fmt.Errorf("it is not JSON: %w", err)
	}
	// The name must not depend on how the file is laid out.
	canonical, _ := json.Marshal(value)
	if len(canonical) > maxTemplate {
		return cpuTemplate{}, errors.New("it is over 1 MiB; `cpu-template-helper template strip` makes one smaller")
	}
	custom, err := cpu.ParseTemplate(content)
	if err != nil {
		return cpuTemplate{}, err
	}
	custom, features, err := host.Fit(custom)
	return cpuTemplate{name: fmt.Sprintf("custom-%.6x", sha256.Sum256(canonical)), custom: &custom, features: features.String()}, err
}
