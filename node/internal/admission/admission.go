// Package admission decides whether the node has room for another VM. It weighs
// what has been promised against the host's size, and then what is really free
// against the host's reserve.
package admission

import (
	"fmt"
	"maps"
	"sync"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
)

// Usage is the real state of one resource.
type Usage struct{ Total, Used int64 }

// Host is the real state of the machine.
type Host struct{ CPU, Memory, Disk Usage }

// Policy says how much may be promised.
type Policy struct {
	// The ratios multiply what is left of each total after its reserve.
	CPURatio, MemoryRatio, DiskRatio float64
	// The reserves are kept free for the host itself. Zero means a quarter of the
	// memory up to 1 GiB, and a tenth of the disk up to 2 GiB.
	MemoryReserve, DiskReserve int64
}

// Gate keeps the count. It is safe for concurrent use.
type Gate struct {
	policy  Policy
	measure func() Host

	mu       sync.Mutex
	reserved struct{ cpus, memory, disk int64 }
	refused  map[api.Code]int
}

// New returns a gate that calls measure for each decision.
func New(policy Policy, measure func() Host) *Gate {
	host := measure()
	if policy.MemoryReserve == 0 {
		policy.MemoryReserve = min(host.Memory.Total/4, 1<<30)
	}
	if policy.DiskReserve == 0 {
		policy.DiskReserve = min(host.Disk.Total/10, 2<<30)
	}
	return &Gate{policy: policy, measure: measure, refused: map[api.Code]int{}}
}

// floor is the part of the memory reserve that running guests may not grow into.
func (g *Gate) floor() int64 { return min(g.policy.MemoryReserve/2, 512<<20) }

// Starved reports that refusing is no longer enough, and a VM must go.
func (g *Gate) Starved() bool { return pressed(g.measure().Memory, g.floor()) }

// Slack is how many times its reserve is free of memory or of disk, whichever is less.
func (g *Gate) Slack() float64 {
	host := g.measure()
	times := func(usage Usage, reserve int64) float64 { return float64(usage.Total-usage.Used) / float64(reserve) }
	return min(times(host.Memory, g.policy.MemoryReserve), times(host.Disk, g.policy.DiskReserve))
}

// GuestMemory is a hard limit for all VMs together, for when they grow faster than
// Starved is looked at.
func (g *Gate) GuestMemory() int64 { return max(g.measure().Memory.Total-g.floor()/2, 0) }

// Capacity reports each resource.
func (g *Gate) Capacity() api.Capacity {
	host := g.measure()
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.capacity(host)
}

func (g *Gate) capacity(host Host) api.Capacity {
	resource := func(usage Usage, reserve int64, ratio float64, reserved int64) api.Resource {
		r := api.Resource{Total: usage.Total, Used: usage.Used, Reserved: reserved}
		if reserve == 0 || !pressed(usage, reserve) {
			r.Admissible = max(int64(float64(usage.Total-reserve)*ratio)-reserved, 0)
		}
		return r
	}
	return api.Capacity{
		CPU:    resource(host.CPU, 0, g.policy.CPURatio, g.reserved.cpus),
		Memory: resource(host.Memory, g.policy.MemoryReserve, g.policy.MemoryRatio, g.reserved.memory),
		Disk:   resource(host.Disk, g.policy.DiskReserve, g.policy.DiskRatio, g.reserved.disk),
	}
}

func pressed(usage Usage, reserve int64) bool { return usage.Total-usage.Used < reserve }

// Refused counts refusals by their codes.
func (g *Gate) Refused() map[api.Code]int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return maps.Clone(g.refused)
}

// Admit promises room for count VMs of one size, or for none. Each is given back
// by Release.
func (g *Gate) Admit(vm api.Size, count int) error {
	host := g.measure()
	g.mu.Lock()
	defer g.mu.Unlock()
	if pressed(host.Memory, g.policy.MemoryReserve) {
		return g.refuse(api.CodeMemoryPressure, "the node has %s of memory free, less than its reserve of %s; pause or delete sandboxes, or use another node",
			size.Format(host.Memory.Total-host.Memory.Used), size.Format(g.policy.MemoryReserve))
	}
	if err := g.checkDisk(host); err != nil {
		return err
	}
	room, n := g.capacity(host), int64(count)
	for _, r := range []struct {
		name         string
		needed, left int64
		format       func(int64) string
	}{
		{"cpu", n * int64(vm.CPUs), room.CPU.Admissible, func(n int64) string { return fmt.Sprint(n) }},
		{"memory", n * vm.MemoryBytes, room.Memory.Admissible, size.Format},
		{"disk", n * vm.DiskBytes, room.Disk.Admissible, size.Format},
	} {
		if r.needed > r.left {
			return g.refuse(api.CodeNoCapacity, "the node has no %s to spare: %s needed, %s admissible; pause or delete sandboxes, use another node, or raise admission.%[1]s_overcommit",
				r.name, r.format(r.needed), r.format(r.left))
		}
	}
	g.add(vm, n)
	return nil
}

// CouldHold refuses VMs that would not fit even if no other ran.
func (g *Gate) CouldHold(vm api.Size, count int) error {
	host := g.measure()
	host.Memory.Used, host.Disk.Used = 0, 0
	empty := New(g.policy, func() Host { return host })
	if err := empty.Admit(vm, count); err != nil {
		return api.Errorf(api.CodeOf(err), "the node is too small for this, even with nothing else on it: %v", err)
	}
	return nil
}

// Count adds a VM that already runs, whether or not there is room for it.
func (g *Gate) Count(vm api.Size) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.add(vm, 1)
}

// Release gives back the room of count VMs.
func (g *Gate) Release(vm api.Size, count int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.add(vm, -int64(count))
}

func (g *Gate) add(vm api.Size, n int64) {
	g.reserved.cpus += n * int64(vm.CPUs)
	g.reserved.memory += n * vm.MemoryBytes
	g.reserved.disk += n * vm.DiskBytes
}

// AdmitWrite refuses work that writes much, such as a capture, under disk pressure.
func (g *Gate) AdmitWrite() error {
	host := g.measure()
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.checkDisk(host)
}

func (g *Gate) checkDisk(host Host) error {
	if !pressed(host.Disk, g.policy.DiskReserve) {
		return nil
	}
	return g.refuse(api.CodeDiskPressure, "the node has %s of disk free, less than its reserve of %s; delete sandboxes, checkpoints or templates, or use another node",
		size.Format(host.Disk.Total-host.Disk.Used), size.Format(g.policy.DiskReserve))
}

// SpareDisk is how much can be written before there is disk pressure.
func (g *Gate) SpareDisk() int64 {
	disk := g.measure().Disk
	return disk.Total - disk.Used - g.policy.DiskReserve
}

// DiskIsLow reports that pressure is near: less than twice the reserve is free.
func (g *Gate) DiskIsLow() bool { return g.SpareDisk() < g.policy.DiskReserve }

func (g *Gate) refuse(code api.Code, format string, args ...any) error {
	g.refused[code]++
	return api.Errorf(code, format, args...)
}
