// Package hostcheck tries a server as a sandbox host, and gives a verdict on each part.
// docs/host-check.md is the manual.
package hostcheck

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/bench"
	"github.com/kilnvm/kiln/internal/display"
	"github.com/kilnvm/kiln/internal/doctor"
)

// A Host is the one that this program runs on.
type Host struct {
	// Client reaches its node, as an operator.
	Client *api.Client
	// Doctor has the settings of that node.
	Doctor doctor.Options
	// Progress hears of the report before each check, and each part of a suite.
	Progress func(api.HostCheck)
}

// A run is one check of a host.
type run struct {
	Host
	api.HostCheckRequest
	node *api.Node
	// tell names the part of a check that is under way.
	tell func(part string)
}

// A check returns an error if it could not be carried out, which is a failure too.
type check struct {
	name string
	run  func(*run, context.Context) (api.Check, error)
}

var checks = []check{
	{"doctor", (*run).doctor},
	{"conformance", (*run).conformance},
	{"containment", (*run).containment},
	{"bench", (*run).bench},
	{"burst", (*run).burst},
	{"large-guest", (*run).largeGuest},
	// Last, so that it sees what the load has done to the disks and the memory.
	{"health", (*run).health},
}

// Names lists the checks, in the order in which they run.
func Names() (names []string) {
	for _, c := range checks {
		names = append(names, c.name)
	}
	return names
}

// Validate refuses a request that names no check.
func Validate(request api.HostCheckRequest) error {
	for _, name := range request.Only {
		if !slices.Contains(Names(), name) {
			return api.Errorf(api.CodeInvalidRequest, "there is no check %.80q; choose from %s", name, strings.Join(Names(), ", "))
		}
	}
	if request.Samples < 0 || request.Creates < 0 || request.MemoryBytes != 0 && request.MemoryBytes < leastMemory {
		return api.Errorf(api.CodeInvalidRequest, "samples and creates cannot be below zero, and the large guest has at least 256 MiB")
	}
	return nil
}

// Run goes on after a check has failed. Its error is for a host whose node cannot be asked.
func (h Host) Run(ctx context.Context, request api.HostCheckRequest) (report api.HostCheck, err error) {
	r := &run{Host: h, HostCheckRequest: request}
	if r.node, err = h.Client.Node(ctx); err != nil {
		return report, err
	}
	if r.node.Scope != api.ScopeOperator {
		return report, api.Errorf(api.CodeForbidden, "the check takes an operator's key")
	}
	report = api.HostCheck{Started: time.Now().UTC(), Version: r.node.Version, Platform: r.node.Platform, Acceleration: r.node.Acceleration, Checks: []api.Check{}}
	for _, c := range checks {
		if len(r.Only) > 0 && !slices.Contains(r.Only, c.name) {
			continue
		}
		r.tell = func(part string) {
			report.Running = strings.TrimSuffix(c.name+": "+part, ": ")
			h.Progress(report)
		}
		r.tell("")
		began := time.Now()
		result, err := c.run(r, ctx)
		if ctx.Err() != nil {
			return report, ctx.Err()
		} else if err != nil {
			result.Verdict, result.Summary = api.VerdictFail, err.Error()
		}
		result.Name, result.Verdict, result.Seconds = c.name, cmp.Or(result.Verdict, api.VerdictPass), time.Since(began).Seconds()
		report.Checks = append(report.Checks, result)
	}
	report.Running = ""
	return report, nil
}

// onMetal says that times mean something.
func (r *run) onMetal() bool { return r.node.Acceleration == "kvm" }

func (r *run) doctor(ctx context.Context) (result api.Check, _ error) {
	findings, count := doctor.Check(ctx, r.Doctor), map[doctor.Status]int{}
	for _, f := range findings {
		if count[f.Status]++; f.Status != doctor.OK {
			result.Detail += fmt.Sprintf("%s: %s. %s. %s\n", f.Name, f.Found, f.Cost, f.Remedy)
		}
	}
	if count[doctor.Fail] > 0 || r.node.Acceleration == "emulator" {
		result.Verdict = api.VerdictFail
	} else if count[doctor.Warn] > 0 {
		result.Verdict = api.VerdictWarn
	}
	result.Summary = fmt.Sprintf("%d of %d findings are ok, and guests run on %s", count[doctor.OK], len(findings), r.node.Platform.VMM)
	return result, nil
}

func (r *run) health(ctx context.Context) (api.Check, error) {
	node, err := r.Client.Node(ctx)
	if err != nil || node.Warnings == nil {
		return api.Check{Summary: "the node warns of nothing"}, err
	}
	return api.Check{Verdict: api.VerdictWarn, Summary: fmt.Sprint("the node's warnings: ", len(node.Warnings)), Detail: strings.Join(node.Warnings, "\n")}, nil
}

// createAim is for the median, on bare metal.
const createAim = 60 * time.Millisecond

func (r *run) bench(ctx context.Context) (result api.Check, _ error) {
	report, err := bench.Run(ctx, r.Client, bench.Options{Template: r.Template, Samples: r.Samples, Placement: r.here()})
	if err != nil {
		return result, err
	}
	var table strings.Builder
	_ = report.Print(&table) // into memory
	create := report.Find("create")
	result.Summary, result.Detail = fmt.Sprintf("a create and its first command take %.1f ms at the median, and %.1f ms at p99", create.P50, create.P99), table.String()
	if slow := report.Judge(createAim); slow != nil && r.onMetal() {
		result.Verdict, result.Summary = api.VerdictWarn, slow.Error()
	}
	return result, report.Judge(0)
}

// Passed reports whether no check has failed.
func Passed(report api.HostCheck) bool {
	return !slices.ContainsFunc(report.Checks, func(c api.Check) bool { return c.Verdict == api.VerdictFail })
}

// Print writes the verdicts, and below them the details.
func Print(w io.Writer, report api.HostCheck) error {
	var text strings.Builder
	p := report.Platform
	fmt.Fprintf(&text, "Kiln %s on %s %s, CPU %s, Linux %s, at %s\n", report.Version, p.VMM, p.Version, p.CPU, cmp.Or(p.HostKernel, "of any series"), report.Started.Format(time.RFC3339))
	if report.Acceleration != "kvm" {
		text.WriteString("The host is emulated or nested, so its times are not judged.\n")
	}
	text.WriteString("\n")
	for _, c := range report.Checks {
		fmt.Fprintf(&text, "%-4s  %-11s  %s\n", c.Verdict, c.Name, c.Summary)
	}
	for _, c := range report.Checks {
		if c.Detail != "" {
			fmt.Fprintf(&text, "\n== %s, in %.0f s\n%s\n", c.Name, c.Seconds, strings.TrimSpace(c.Detail))
		}
	}
	// A guest's words can be among the details.
	_, err := io.WriteString(w, display.Text(text.String()))
	return err
}
