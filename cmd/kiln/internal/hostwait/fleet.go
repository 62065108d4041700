package hostwait

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
)

// Uncordon lifts the cordon of a node that has just rebooted, and waits until the fleet
// would place sandboxes on it.
func Uncordon(ctx context.Context, c *api.Client, node string) error {
	return poll(ctx, applyTimeout, func(ctx context.Context) (bool, error) {
		if err := c.Uncordon(ctx, node); err != nil {
			return api.CodeOf(err) == api.CodeUnauthorized, err
		}
		fleet, err := c.Cluster(ctx)
		if err == nil && !slices.ContainsFunc(fleet.Nodes, func(n api.ClusterNode) bool { return n.ID == node && n.State == api.NodeReady }) {
			err = errors.New("the fleet does not see it as ready")
		}
		return err == nil, err
	})
}

// Stays fails as soon as a host that was as before reboots, is not ready or does not
// answer, within some time.
func Stays(ctx context.Context, c *api.Client, before *api.Host, within time.Duration) error {
	const misses = 3 // in a row
	missed, until := 0, time.Now().Add(within)
	return poll(ctx, within+applyTimeout, func(ctx context.Context) (bool, error) {
		h, err := c.Host(ctx)
		switch {
		case err != nil:
			missed++
			return missed == misses, fmt.Errorf("it has stopped answering: %w", err)
		case h.BootID != before.BootID:
			return true, errors.New("it has rebooted unasked")
		case h.NotReady != "":
			return true, fmt.Errorf("it is no longer ready: %s", h.NotReady)
		}
		missed = 0
		return time.Now().After(until), nil
	})
}
