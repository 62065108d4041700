// Package doctor examines a host, says what each shortcoming costs and how to
// mend it, and installs what is missing.
package doctor

import (
	"context"
	"fmt"
	"os"
	"runtime"

	"github.com/kilnvm/kiln/internal/cgroup"
	"github.com/kilnvm/kiln/internal/hostinfo"
)

// Options describe the node that the host is meant for. The zero value works.
type Options struct {
	// DataDir is the node's data folder, which need not exist yet. It defaults
	// to the current folder.
	DataDir string
	// Firecracker is the path of the VMM, if the user named one.
	Firecracker string
	// Kernel is the file that the config names, if any.
	Kernel string
	// TunedKernel is the release of what kernel.Tuned returns, or empty if it
	// returns nil. That package imports this one, so the caller has to ask.
	TunedKernel string
	// Progress, if not nil, hears what Fix does.
	Progress func(line string)
}

func (o Options) report(format string, args ...any) {
	if o.Progress != nil {
		o.Progress(fmt.Sprintf(format, args...))
	}
}

// A Status grades a finding.
type Status string

// The grades of a finding.
const (
	OK   Status = "ok"
	Warn Status = "warn" // a node runs, at a cost
	Fail Status = "fail" // a node cannot run sandboxes
)

// A Finding is the result of one check. Cost and Remedy are set unless all is OK.
type Finding struct {
	Name   string `json:"name"`
	Status Status `json:"status"`
	Found  string `json:"found"`
	Cost   string `json:"cost,omitempty"`
	Remedy string `json:"remedy,omitempty"`
}

func ok(found string) Finding { return Finding{Status: OK, Found: found} }

func warn(found, cost, remedy string) Finding {
	return Finding{Status: Warn, Found: found, Cost: cost, Remedy: remedy}
}

func fail(found, cost, remedy string) Finding {
	return Finding{Status: Fail, Found: found, Cost: cost, Remedy: remedy}
}

// Check examines the host and changes nothing. The findings always have the
// same names in the same order, unless ctx ends first.
func Check(ctx context.Context, o Options) []Finding {
	h := probeHost()
	fc, fcErr := hostinfo.FindFirecracker(o.Firecracker)
	usesFirecracker := h.suitsFirecracker() && fcErr == nil && fc.Static
	sys := os.DirFS("/")

	checks := []struct {
		name string
		run  func() Finding
	}{
		{"architecture", func() Finding { return checkArchitecture(runtime.GOARCH) }},
		{"kvm", h.checkKVM},
		{"firecracker", func() Finding { return checkFirecracker(fc, fcErr) }},
		{"qemu", func() Finding { return checkQEMU(usesFirecracker) }},
		{"root", h.checkRoot},
		{"namespaces", h.checkNamespaces},
		{"cgroup", func() Finding { return checkCgroup(sys) }},
		{"favordynmods", func() Finding { return checkFavorDynMods(sys) }},
		{"reflink", func() Finding { return checkReflink(o.DataDir) }},
		{"space", func() Finding { return checkSpace(o.DataDir) }},
		{"io-weights", func() Finding { return checkIOWeights(sys, cgroup.DisksOf(nearestExisting(o.DataDir))) }},
		{"swap", func() Finding { return checkSwap(sys) }},
		{"ksm", func() Finding { return checkKSM(sys) }},
		{"smt", func() Finding { return checkSMT(sys) }},
		{"packages", checkPackages},
		{"kernel", func() Finding { return checkKernel(o.Kernel, o.TunedKernel) }},
		{"kiln-guest", checkGuest},
	}
	var findings []Finding
	for _, check := range checks {
		if ctx.Err() != nil {
			break
		}
		f := check.run()
		f.Name = check.name
		findings = append(findings, f)
	}
	return findings
}
