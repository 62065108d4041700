package hostwait

import (
	"context"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/retry"
)

// Check has an appliance check itself, or joins the check that is under way, and waits for the report.
func Check(ctx context.Context, c *api.Client, request api.HostCheckRequest, progress func(api.HostCheck)) (api.HostCheck, error) {
	err := c.StartHostCheck(ctx, request)
	for report := (*api.HostCheck)(nil); err == nil; err = retry.Sleep(ctx, 5*time.Second) {
		// A host under load may be slow to answer.
		if err := poll(ctx, applyTimeout, func(ctx context.Context) (_ bool, err error) {
			report, err = c.HostCheck(ctx)
			return err == nil || api.CodeOf(err) == api.CodeNotFound, err
		}); err != nil {
			return api.HostCheck{}, err
		}
		if report.Running == "" {
			return *report, nil
		}
		progress(*report)
	}
	return api.HostCheck{}, err
}
