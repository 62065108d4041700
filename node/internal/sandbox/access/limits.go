package access

import (
	"cmp"
	"context"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/state"
)

// leastLimits leave a sandbox able to work, and to sync its disk for a pause.
var leastLimits = api.Limits{NetworkBytesPerSecond: 16 << 10, Connections: 1, DiskBytesPerSecond: 1 << 20, DiskOpsPerSecond: 20}

// CheckLimits refuses limits that are too low to work with, or above most. Zero
// fields pass.
func CheckLimits(asked, most api.Limits) error {
	for _, l := range []struct {
		name               string
		asked, least, most int64
	}{
		{"network_bytes_per_second", asked.NetworkBytesPerSecond, leastLimits.NetworkBytesPerSecond, most.NetworkBytesPerSecond},
		{"connections", int64(asked.Connections), int64(leastLimits.Connections), int64(most.Connections)},
		{"disk_bytes_per_second", asked.DiskBytesPerSecond, leastLimits.DiskBytesPerSecond, most.DiskBytesPerSecond},
		{"disk_ops_per_second", asked.DiskOpsPerSecond, leastLimits.DiskOpsPerSecond, most.DiskOpsPerSecond},
	} {
		if l.asked != 0 && l.asked < l.least {
			return api.Errorf(api.CodeInvalidRequest, "limits.%s is %d, too little to work with; the least is %d", l.name, l.asked, l.least)
		}
		if l.asked > l.most {
			return api.Errorf(api.CodeForbidden, "limits.%s is %d; the most that this node allows is %d", l.name, l.asked, l.most)
		}
	}
	return nil
}

// chooseLimits checks the limits that were asked for, if any, and puts them in record.
func (c *Control) chooseLimits(record *state.Sandbox, asked *api.Limits) error {
	if asked == nil {
		return nil
	}
	if err := CheckLimits(*asked, c.Limits); err != nil {
		return err
	}
	record.Limits = new(OverLimits(*asked, *cmp.Or(record.Limits, &api.Limits{})))
	return nil
}

// OverLimits returns over, with its zero fields taken from under.
func OverLimits(over, under api.Limits) api.Limits {
	return api.Limits{
		NetworkBytesPerSecond: cmp.Or(over.NetworkBytesPerSecond, under.NetworkBytesPerSecond),
		Connections:           cmp.Or(over.Connections, under.Connections),
		DiskBytesPerSecond:    cmp.Or(over.DiskBytesPerSecond, under.DiskBytesPerSecond),
		DiskOpsPerSecond:      cmp.Or(over.DiskOpsPerSecond, under.DiskOpsPerSecond),
	}
}

// LimitsOf returns the limits that hold for a sandbox, with the defaults filled in.
// The node's may have been lowered since the sandbox chose its own.
func (c *Control) LimitsOf(record *state.Sandbox) api.Limits {
	own := OverLimits(*cmp.Or(record.Limits, &api.Limits{}), c.Limits)
	return api.Limits{
		NetworkBytesPerSecond: min(own.NetworkBytesPerSecond, c.Limits.NetworkBytesPerSecond),
		Connections:           min(own.Connections, c.Limits.Connections),
		DiskBytesPerSecond:    min(own.DiskBytesPerSecond, c.Limits.DiskBytesPerSecond),
		DiskOpsPerSecond:      min(own.DiskOpsPerSecond, c.Limits.DiskOpsPerSecond),
	}
}

// ApplyLimits bounds a VM's disks and what comes in to its ports, after each start,
// adoption and change of the record.
func (c *Control) ApplyLimits(ctx context.Context, record *state.Sandbox, vm *microvm.VM) error {
	c.LimitPorts(record, vm)
	return vm.LimitDisks(ctx, DiskLimit(c.LimitsOf(record)))
}

// LimitPorts is the part of ApplyLimits that needs nothing of the VMM.
func (c *Control) LimitPorts(record *state.Sandbox, vm *microvm.VM) {
	limits := c.LimitsOf(record)
	vm.Ports.Limit(limits.Connections, limits.NetworkBytesPerSecond)
}

// DiskLimit is the part of limits that a VMM enforces.
func DiskLimit(limits api.Limits) vmm.DiskLimit {
	return vmm.DiskLimit{BytesPerSecond: limits.DiskBytesPerSecond, OpsPerSecond: limits.DiskOpsPerSecond}
}
