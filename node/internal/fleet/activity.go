package fleet

import (
	"context"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/observe/activity"
)

var activityCall = call[activity.Tenant, api.Activity]{"activity", func(f *Fleet, _ context.Context, t activity.Tenant) (api.Activity, error) {
	return f.Recent.Of(t), nil
}}

// Activity returns a tenant's latest starts and builds on all nodes that are alive.
func (f *Fleet) Activity(ctx context.Context, t activity.Tenant) api.Activity {
	ctx, cancel := promptly(ctx)
	defer cancel()
	var parts []api.Activity
	var unanswered []string
	for _, a := range gather(f.members(isAlive), func(node string) (api.Activity, error) { return activityCall.on(ctx, f, node, t) }) {
		if parts = append(parts, a.value); a.err != nil {
			unanswered = append(unanswered, a.node)
		}
	}
	all := activity.Merge(parts)
	all.Unanswered = unanswered
	return all
}
