package vmm

import (
	"fmt"
	"slices"
	"strings"

	"golang.org/x/mod/semver"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/cpu"
)

// Platform is what a snapshot's memory depends on. An empty field is one that
// does not matter to the VMM in question.
type Platform struct {
	VMM         string `json:"vmm"`
	Version     string `json:"version"` // informative; Format decides
	Format      string `json:"format"`
	CPU         string `json:"cpu,omitempty"`
	CPUTemplate string `json:"cpu_template,omitempty"`
	// CPUFeatures is what the guest was given at its boot, as cpu.Features has it. It is empty
	// if that is not known.
	CPUFeatures string `json:"cpu_features,omitempty"`
	HostKernel  string `json:"host_kernel,omitempty"`
	Network     string `json:"network"` // "tap" or "user"
}

// Mismatch names each way in which a snapshot made on p is not as good as one that a host
// would make itself. It is empty if there is none.
func (p Platform) Mismatch(host Platform) string {
	var differences []string
	compare := func(what, needs, has string) {
		if needs != has {
			differences = append(differences, fmt.Sprintf("%s %q (this node has %q)", what, needs, has))
		}
	}
	if compare("VMM", p.VMM, host.VMM); differences != nil {
		return differences[0]
	}
	compare("snapshot format", p.Format, host.Format)
	compare("CPU template", p.CPUTemplate, host.CPUTemplate)
	if compare("CPU", p.CPU, host.CPU); p.CPU == host.CPU {
		if lacking := cpu.Lacking(p.CPUFeatures, host.CPUFeatures); lacking != "" {
			differences = append(differences, "CPU features that this node lacks ("+lacking+")")
		}
	}
	compare("host kernel", p.HostKernel, host.HostKernel)
	compare("network", p.Network, host.Network)
	return strings.Join(differences, ", ")
}

// Unrestorable is Mismatch, less the differences that do not keep a host from restoring the snapshot.
func (p Platform) Unrestorable(host Platform, also api.Restorable) string {
	if slices.Contains(also.Formats, p.Format) {
		host.Format = p.Format
	}
	if slices.Contains(also.HostKernels, p.HostKernel) {
		host.HostKernel = p.HostKernel
	}
	// A snapshot has its own CPUID, so the host's template plays no part. But of one with a template
	// and no features, only that template tells what it needs.
	if also.CPU != "" && (p.CPUTemplate == "" || p.CPUFeatures != "") {
		if host.CPU, host.CPUTemplate, host.CPUFeatures = also.CPU, p.CPUTemplate, also.CPUFeatures; p.CPUTemplate != "" {
			host.CPU = cpu.Vendor(also.CPU)
		}
	}
	return p.Mismatch(host)
}

// Outdated reports whether a sandbox on p, which has its memory, runs on an earlier release of the
// VMM than a host has, or would resume on one.
func (p Platform) Outdated(state api.State, host Platform) bool {
	earlier := p.VMM == host.VMM && semver.Compare(p.Version, host.Version) < 0
	return earlier && (state == api.StateRunning || state == api.StatePaused && p.Format != host.Format)
}
