package admission

import (
	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
)

// MemoryRoom is the state of the host's memory at one instant, in bytes.
type MemoryRoom struct {
	Total, Free, Reserve int64
	// Thrashing means that guests spend their time waiting for pages. What they map from
	// snapshots counts as free, so that can happen while much seems to be.
	Thrashing bool
}

// thrashingFrom is the share of time that tasks stall for memory on a host that thrashes.
const thrashingFrom = 0.1

func (g *Gate) memory(host Host) MemoryRoom {
	room := MemoryRoom{Total: host.Memory.Total, Free: host.Memory.Free(), Reserve: g.policy.MemoryReserve}
	// A guest can stall on a host with plenty, against the limit of its own cgroup.
	room.Thrashing = host.Stall >= thrashingFrom && room.Free-host.Mapped < max(room.Total/8, room.Reserve)
	return room
}

// Low reports that the reserve is near, so that what is only good to have should go.
func (r MemoryRoom) Low() bool { return r.Thrashing || r.Free < r.Reserve*3/2 }

// Pressed reports that a VM may start only in the place of others.
func (r MemoryRoom) Pressed() bool { return r.Thrashing || r.Free < r.Reserve }

// Exhausted reports that no VM may start, or grow.
func (r MemoryRoom) Exhausted() bool { return r.Free < r.Reserve/2 }

func (r MemoryRoom) pressure() error {
	if r.Thrashing {
		return api.Errorf(api.CodeMemoryPressure, "the node's guests are waiting for memory; pause or delete sandboxes, or use another node")
	}
	return api.Errorf(api.CodeMemoryPressure, "the node has %s of memory free, less than its reserve of %s; pause or delete sandboxes, or use another node",
		size.Format(r.Free), size.Format(r.Reserve))
}

// GuestLimits are the kernel's bounds for all VMs together, for when the node is absent or
// late. It slows them at the first, and kills one at the second.
func (r MemoryRoom) GuestLimits() (high, most int64) {
	return max(r.Total-r.Reserve*3/8, 0), max(r.Total-r.Reserve/8, 0)
}
