package hostsetup

import (
	"context"
	"strings"

	"github.com/kilnvm/kiln/api"
)

// A check runs in a unit of its own, since it needs more than the node may do.
const (
	checkUnit        = "kiln-host-check.service"
	checkRequestFile = "/run/kiln/check-request.json"
	checkReportFile  = "/run/kiln/check.json"
)

func (h *Host) checking(ctx context.Context) bool {
	state, _ := h.Run(ctx, "systemctl", "is-active", checkUnit)
	return strings.TrimSpace(state) == "active"
}

// StartCheck starts a check, unless one is under way.
func (h *Host) StartCheck(ctx context.Context, request api.HostCheckRequest) error {
	h.starting.Lock()
	defer h.starting.Unlock()
	if h.checking(ctx) {
		return nil
	}
	if err := h.store(checkRequestFile, request); err != nil {
		return err
	}
	if err := h.store(checkReportFile, api.HostCheck{Running: "the start", Checks: []api.Check{}}); err != nil {
		return err
	}
	return h.systemctl(ctx, "start", checkUnit)
}

// RunCheck is that unit's work. check tells of the report as it grows.
func (h *Host) RunCheck(check func(request api.HostCheckRequest, progress func(api.HostCheck)) (api.HostCheck, error)) error {
	var request api.HostCheckRequest
	if err := h.load(checkRequestFile, &request); err != nil {
		return err
	}
	report, err := check(request, func(sofar api.HostCheck) { _ = h.store(checkReportFile, sofar) })
	if err != nil {
		return err
	}
	return h.store(checkReportFile, report)
}

// Check returns the last report, as far as it has come.
func (h *Host) Check(ctx context.Context) (report api.HostCheck, err error) {
	running := h.checking(ctx)
	switch err = h.load(checkReportFile, &report); {
	case err == nil && report.Checks == nil:
		err = api.Errorf(api.CodeNotFound, "the host has not been checked in this boot; run `kiln host check`")
	case report.Running != "" && !running:
		cut := api.Check{Name: report.Running, Verdict: api.VerdictFail, Summary: "it was cut short; see `kiln host logs --unit " + checkUnit + "`"}
		report.Checks, report.Running = append(report.Checks, cut), ""
	}
	return report, err
}
