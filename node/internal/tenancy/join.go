package tenancy

import (
	"fmt"
	"strings"

	"github.com/kilnvm/kiln/node/internal/fleet/kv"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Contribute adds to a fleet's shared map the tenants and keys that were made on this node
// alone. It returns a remark on each thing that does not stay as it was. It is safe to repeat.
func (r *Registry) Contribute(records *kv.Map) (remarks []string, err error) {
	tenants, err := r.db.Tenants()
	if err != nil {
		return nil, err
	}
	keys, err := r.db.Keys()
	if err != nil {
		return nil, err
	}
	err = records.Change(func() (kv.Changes, error) {
		changes, taken := kv.Changes{}, []string{}
		remarks = nil
		for _, t := range tenants {
			theirs, err := kv.Get[state.Tenant](records, tenantPrefix+t.Name)
			if theirs != nil && !t.Shared && t.Name == state.DefaultTenant && t.RetentionSeconds != theirs.RetentionSeconds {
				remarks = append(remarks, "the fleet's retention for the tenant default replaces this node's")
			}
			if theirs != nil && !t.Shared && t.Name == state.DefaultTenant && t.SleepAfterSeconds != theirs.SleepAfterSeconds {
				remarks = append(remarks, "the fleet's --sleep-after for the tenant default replaces this node's")
			}
			if theirs != nil && !t.Shared && t.Name == state.DefaultTenant && len(t.Webhooks) > 0 && !isSameTenant(*t, theirs) {
				remarks = append(remarks, "the fleet's webhooks for the tenant default replace this node's")
			}
			switch {
			case err != nil:
				return nil, err
			case t.Shared:
			case theirs == nil:
				shared := *t
				shared.Shared, changes[tenantPrefix+t.Name] = true, &shared
			case t.Name == state.DefaultTenant && t.Quota != theirs.Quota && t.Quota != (state.Tenant{}).Quota:
				remarks = append(remarks, "the fleet's quota for the tenant default replaces this node's")
			case t.Name != state.DefaultTenant && !isSameTenant(*t, theirs):
				taken = append(taken, t.Name)
			}
		}
		// To merge two would give each one's keys the other's sandboxes and secrets.
		if len(taken) > 0 {
			return nil, fmt.Errorf("this node and the fleet each have a tenant of their own called %s; delete one of the two, or join with an empty data folder", strings.Join(taken, ", "))
		}
		for _, key := range keys {
			if !key.Shared && !isNodeKey(key) {
				shared := *key
				shared.Shared, changes[recordName(key)] = true, &shared
			}
		}
		return changes, nil
	})
	return remarks, err
}
