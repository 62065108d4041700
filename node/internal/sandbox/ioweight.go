package sandbox

import (
	"time"

	"github.com/kilnvm/kiln/internal/cgroup"
	"github.com/kilnvm/kiln/internal/retry"
)

const weighEvery = 5 * time.Second

// weighIO keeps many sandboxes of one tenant from outweighing one of another at a busy disk.
func (k *housekeeper) weighIO() {
	if k.steps.launcher.Host.Slots.Cgroup == "" {
		return
	}
	var stats map[cgroup.Group]string
	for retry.Sleep(k.steps.tasks.life, weighEvery) == nil {
		tenants := map[cgroup.Group]string{}
		for _, sb := range k.steps.table.all() {
			if record, vm := sb.current(); vm != nil {
				tenants[vm.Slot.Cgroup] = record.Tenant
			}
		}
		stats = shareIOWeight(tenants, stats)
	}
}

// shareIOWeight divides one weight for each tenant among those of its VMs that have used the disk
// since the call that returned before. Idle ones thus take nothing from the rest.
func shareIOWeight(tenants, before map[cgroup.Group]string) (stats map[cgroup.Group]string) {
	stats = map[cgroup.Group]string{}
	active := map[string][]cgroup.Group{}
	for group, tenant := range tenants {
		if stats[group] = group.IOStat(); stats[group] != before[group] {
			active[tenant] = append(active[tenant], group)
		}
	}
	for _, groups := range active {
		for _, group := range groups {
			group.SetIOWeight(max(cgroup.FullIOWeight/len(groups), 1))
		}
	}
	return stats
}
