package hostsetup

import (
	"context"
	"strings"
	"sync"

	"github.com/kilnvm/kiln/api"
)

const (
	checkUnit        = "kiln-host-check.service"
	checkRequestFile = "/run/kiln/check-request.json"
	checkReportFile  = "/run/kiln/check.json"
)

// A Checker runs `kiln host check` in a unit of its own, since that needs more than the node may do.
type Checker struct {
	On Machine

	starting sync.Mutex
}

func (c *Checker) running(ctx context.Context) bool {
	state, _ := c.On.Run(ctx, "systemctl", "is-active", checkUnit)
	return strings.TrimSpace(state) == "active"
}

// Start starts a check, unless one is under way.
func (c *Checker) Start(ctx context.Context, request api.HostCheckRequest) error {
	c.starting.Lock()
	defer c.starting.Unlock()
	if c.running(ctx) {
		return nil
	}
	if err := c.On.store(checkRequestFile, request); err != nil {
		return err
	}
	if err := c.On.store(checkReportFile, api.HostCheck{Running: "the start", Checks: []api.Check{}}); err != nil {
		return err
	}
	return c.On.systemctl(ctx, "start", checkUnit)
}

// Run is the unit's work. check tells of the report as it grows.
func (c *Checker) Run(check func(request api.HostCheckRequest, progress func(api.HostCheck)) (api.HostCheck, error)) error {
	var request api.HostCheckRequest
	if err := c.On.load(checkRequestFile, &request); err != nil {
		return err
	}
	report, err := check(request, func(sofar api.HostCheck) { _ = c.On.store(checkReportFile, sofar) })
	if err != nil {
		return err
	}
	return c.On.store(checkReportFile, report)
}

// Report returns the last report, as far as it has come.
func (c *Checker) Report(ctx context.Context) (report api.HostCheck, err error) {
	running := c.running(ctx)
	switch err = c.On.load(checkReportFile, &report); {
	case err == nil && report.Checks == nil:
		err = api.Errorf(api.CodeNotFound, "the host has not been checked in this boot; run `kiln host check`")
	case report.Running != "" && !running:
		cut := api.Check{Name: report.Running, Verdict: api.VerdictFail, Summary: "it was cut short; see `kiln host logs --unit " + checkUnit + "`"}
		report.Checks, report.Running = append(report.Checks, cut), ""
	}
	return report, err
}
