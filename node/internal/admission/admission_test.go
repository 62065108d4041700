package admission

import (
	"sync"
	"sync/atomic"
	"testing"

	"github.com/kilnvm/kiln/api"
)

const gib = 1 << 30

var small = api.Size{CPUs: 1, MemoryBytes: gib, DiskBytes: 10 * gib}

func newGate(host *Host) *Gate {
	*host = Host{CPU: Usage{Total: 4}, Memory: Usage{Total: 9 * gib}, Disk: Usage{Total: 102 * gib}}
	return New(Policy{CPURatio: 8, MemoryRatio: 1.5, DiskRatio: 10}, func() Host { return *host })
}

func TestConcurrentAdmissionsStopAtTheLimit(t *testing.T) {
	g := newGate(&Host{})
	var admitted atomic.Int64
	var all sync.WaitGroup
	for range 50 {
		all.Go(func() {
			if g.Admit(small, 1) == nil {
				admitted.Add(1)
			}
		})
	}
	all.Wait()
	// 9 GiB less the reserve of 1, times 1.5.
	if admitted.Load() != 12 || g.Refused()[api.CodeNoCapacity] != 38 {
		t.Errorf("admitted %d and refused %v, want 12 and 38", admitted.Load(), g.Refused())
	}
	g.Release(small, 2)
	if err := g.Admit(small, 3); api.CodeOf(err) != api.CodeNoCapacity {
		t.Errorf("three in the room of two: %v", err)
	}
	want := api.Capacity{
		CPU:    api.Resource{Total: 4, Reserved: 10, Admissible: 22},
		Memory: api.Resource{Total: 9 * gib, Reserved: 10 * gib, Admissible: 2 * gib},
		Disk:   api.Resource{Total: 102 * gib, Reserved: 100 * gib, Admissible: 900 * gib},
	}
	if got := g.Capacity(); got != want {
		t.Errorf("the capacity is %+v, want %+v", got, want)
	}
}

func TestRealPressureOverridesPromises(t *testing.T) {
	var host Host
	g := newGate(&host)
	host.Memory.Used = 8*gib + 1
	if err := g.Admit(small, 1); api.CodeOf(err) != api.CodeMemoryPressure || g.Capacity().Memory.Admissible != 0 || g.AdmitWrite() != nil {
		t.Errorf("under memory pressure: %v, %+v", err, g.Capacity())
	}
	starved := g.Starved()
	if host.Memory.Used += gib / 2; starved || !g.Starved() {
		t.Error("the node should starve at half of its reserve, and not before")
	}
	host.Memory.Used, host.Disk.Used = 0, 99*gib
	if !g.DiskIsLow() || g.AdmitWrite() != nil {
		t.Error("3 GiB free should be low, and not yet pressure")
	}
	host.Disk.Used = 100*gib + 1
	if err := g.Admit(small, 1); api.CodeOf(err) != api.CodeDiskPressure || api.CodeOf(g.AdmitWrite()) != api.CodeDiskPressure {
		t.Errorf("under disk pressure: %v", err)
	}
}
