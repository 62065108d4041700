// Package admission decides whether the node has room for another VM. It weighs
// what has been promised against the host's size, and then what is really free
// against the host's reserve.
package admission

import (
	"cmp"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
)

// Usage is the real state of one resource.
type Usage struct{ Total, Used int64 }

// Free is what is left.
func (u Usage) Free() int64 { return u.Total - u.Used }

// Host is the real state of the machine.
type Host struct {
	CPU, Memory, Disk Usage
	// Mapped is the part of the free memory that holds files which processes have mapped.
	Mapped int64
	// Stall is the share of the last seconds in which tasks waited for memory.
	Stall float64
}

// Policy says how much may be promised.
type Policy struct {
	// The ratios multiply what is left of each total after its reserve.
	CPURatio, MemoryRatio, DiskRatio float64
	// The reserves are kept free for the host itself. Zero means a 32nd of each. A small
	// host keeps more: a quarter of its memory up to 1 GiB, and a tenth of its disk up to 2 GiB.
	MemoryReserve, DiskReserve int64
}

// Gate keeps the count. It is safe for concurrent use.
type Gate struct {
	Disk *Disk

	policy  Policy
	measure func() Host
	sample  atomic.Pointer[sample] // the last measure

	diskFailure atomic.Pointer[api.Error]
	forWakes    atomic.Pointer[Needs]

	mu       sync.Mutex
	reserved struct{ cpus, memory, disk int64 }
}

type sample struct {
	Host
	at time.Time
}

// sampleLasts is a bound that a node never meets, since it watches its memory more often.
const sampleLasts = time.Second

// New returns a gate that goes by measure.
func New(policy Policy, measure func() Host) *Gate {
	host := measure()
	policy.MemoryReserve = cmp.Or(policy.MemoryReserve, max(min(host.Memory.Total/4, 1<<30), host.Memory.Total/32))
	policy.DiskReserve = cmp.Or(policy.DiskReserve, max(min(host.Disk.Total/10, 2<<30), host.Disk.Total/32))
	g := &Gate{policy: policy, measure: measure}
	g.KeepForWakes(Needs{})
	g.Disk = &Disk{reserve: policy.DiskReserve, Measure: func() Usage { return measure().Disk }}
	return g
}

// fresh measures the host.
func (g *Gate) fresh() Host {
	s := &sample{g.measure(), time.Now()}
	g.sample.Store(s)
	return s.Host
}

// recent is the host as a start needs to know it. Measuring the memory of all VMs takes a lock of
// the whole host, so the last measure stands in while it shows room. No refusal rests on it.
func (g *Gate) recent() Host {
	s := g.sample.Load()
	if s == nil || time.Since(s.at) > sampleLasts || g.memory(s.Host).Low() {
		return g.fresh()
	}
	host := s.Host
	host.Disk = g.Disk.Measure()
	return host
}

// Short reports that the host is near its reserve of memory or disk, so that what is only good to
// have should go, and what is to go should not wait.
func (g *Gate) Short() bool {
	host := g.recent()
	return g.memory(host).Low() || g.Disk.room(host.Disk).Rationed()
}

// Unpromised is what could still be promised.
func (g *Gate) Unpromised() api.Size {
	host := g.recent()
	g.mu.Lock()
	defer g.mu.Unlock()
	room := g.capacity(host, *g.forWakes.Load())
	return api.Size{CPUs: int(room.CPU.Admissible), MemoryBytes: room.Memory.Admissible, DiskBytes: room.Disk.Admissible}
}

// Rooms measures the memory and the disk at once.
func (g *Gate) Rooms() (MemoryRoom, DiskRoom) {
	host := g.fresh()
	return g.memory(host), g.Disk.room(host.Disk)
}

// Capacity reports each resource.
func (g *Gate) Capacity() api.Capacity {
	host := g.fresh()
	disk := g.Disk.room(host.Disk)
	g.mu.Lock()
	defer g.mu.Unlock()
	room := g.capacity(host, *g.forWakes.Load())
	if g.beyondWakes(host).Pressed() {
		room.Memory.Admissible = 0
	}
	if disk.Headroom < 0 || g.DiskFailure() != nil {
		room.Disk.Admissible = 0
	}
	return room
}

// capacity goes by promises alone, and leaves out what is kept.
func (g *Gate) capacity(host Host, kept Needs) api.Capacity {
	resource := func(usage Usage, most float64, reserved int64) api.Resource {
		return api.Resource{Total: usage.Total, Used: usage.Used, Reserved: reserved, Admissible: max(int64(most)-reserved, 0)}
	}
	p := g.policy
	memory := float64(host.Memory.Total - p.MemoryReserve)
	// If all guests use what they were promised, the disk must hold what the memory cannot.
	savable := memory + float64(max(host.Disk.Free()-p.DiskReserve, 0))
	return api.Capacity{
		CPU:    resource(host.CPU, float64(host.CPU.Total)*p.CPURatio-math.Round(kept.CPUs), g.reserved.cpus),
		Memory: resource(host.Memory, min(memory*p.MemoryRatio, savable)-kept.Promised, g.reserved.memory),
		Disk:   resource(host.Disk, float64(host.Disk.Total-p.DiskReserve)*p.DiskRatio, g.reserved.disk),
	}
}

// Admit promises room for count VMs of one size, or for none. Each is given back
// by Release.
func (g *Gate) Admit(vm api.Size, count int) error { return g.admit(vm, count, MemoryRoom.Pressed) }

// AdmitBelowShare is Admit for a tenant for whom the sandboxes of others would be paused.
func (g *Gate) AdmitBelowShare(vm api.Size, count int) error {
	return g.admit(vm, count, MemoryRoom.Exhausted)
}

func (g *Gate) admit(vm api.Size, count int, short func(MemoryRoom) bool) error {
	if err := g.DiskFailure(); err != nil {
		return err
	}
	host := g.recent()
	if memory := g.memory(host); short(memory) {
		return memory.pressure()
	} else if short(g.beyondWakes(host)) {
		return api.Errorf(api.CodeMemoryPressure, "the node keeps the memory that it has free for sleeping sandboxes that wake; pause or delete sandboxes, or use another node")
	}
	if disk := g.Disk.room(host.Disk); disk.Headroom < 0 {
		return g.Disk.pressure(disk)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := fits(g.capacity(host, *g.forWakes.Load()), vm, int64(count)); err != nil {
		return err
	}
	g.add(vm, int64(count))
	return nil
}

func fits(room api.Capacity, vm api.Size, n int64) error {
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
			return api.Errorf(api.CodeNoCapacity, "the node has no %s to spare: %s needed, %s admissible; pause or delete sandboxes, use another node, or raise admission.%[1]s_overcommit",
				r.name, r.format(r.needed), r.format(r.left))
		}
	}
	return nil
}

// CouldHold refuses VMs that would not fit even if no other ran.
func (g *Gate) CouldHold(vm api.Size, count int) error {
	host := g.recent()
	idle := Host{CPU: Usage{Total: host.CPU.Total}, Memory: Usage{Total: host.Memory.Total}, Disk: Usage{Total: host.Disk.Total}}
	empty := New(g.policy, func() Host { return idle })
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

// SpareDisk is how much a write of unknown size, such as a build's, may still take. It leaves
// some headroom to the guests that run.
func (g *Gate) SpareDisk() int64 {
	room := g.Disk.Room()
	return room.Headroom - room.Reserve/2
}

// AdmitWrite refuses to go on with such a write once there is none to spare.
func (g *Gate) AdmitWrite() error {
	if g.SpareDisk() < 0 {
		return g.Disk.pressure(g.Disk.Room())
	}
	return nil
}

// DiskIsLow reports that there is less headroom than the reserve.
func (g *Gate) DiskIsLow() bool {
	room := g.Disk.Room()
	return room.Headroom < room.Reserve
}
