package admission

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kilnvm/kiln/api"
)

const gib = 1 << 30

var small = api.Size{CPUs: 1, MemoryBytes: gib, DiskBytes: 10 * gib}

func newGate(host *Host) *Gate {
	*host = Host{CPU: Usage{Total: 4}, Memory: Usage{Total: 9 * gib}, Disk: Usage{Total: 102 * gib}}
	return New(Policy{CPURatio: 8, MemoryRatio: 1.5, DiskRatio: 10, DiskReserve: 2 * gib}, func() Host { return *host })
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
	if admitted.Load() != 12 {
		t.Errorf("admitted %d, want 12", admitted.Load())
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
	host.Memory.Used, host.Disk.Used = 0, 99*gib
	if !g.DiskIsLow() || g.AdmitWrite() != nil {
		t.Error("3 GiB free should be low, and not yet pressure")
	}
	host.Disk.Used = 100*gib + 1
	if err := g.Admit(small, 1); api.CodeOf(err) != api.CodeDiskPressure || api.CodeOf(g.AdmitWrite()) != api.CodeDiskPressure {
		t.Errorf("under disk pressure: %v", err)
	}
}

func TestAdmissionGoesByTheLastMeasureOnlyWhileThatShowsRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		host, measures := Host{CPU: Usage{Total: 1000}, Memory: Usage{Total: 1000 * gib}, Disk: Usage{Total: 100_000 * gib}}, 0
		g := New(Policy{CPURatio: 1, MemoryRatio: 1, DiskRatio: 1}, func() Host {
			measures++
			return host
		})
		g.Disk.Measure = func() Usage { return host.Disk }
		want := func(when string, code api.Code, cost int) {
			t.Helper()
			before := measures
			for range 10 {
				if err := g.Admit(small, 1); api.CodeOf(err) != code {
					t.Errorf("%s: %v", when, err)
				}
			}
			if measures-before != cost {
				t.Errorf("%s, ten admissions took %d measures, want %d", when, measures-before, cost)
			}
		}
		want("at first", api.CodeOf(nil), 1)
		host.Memory.Used = host.Memory.Total
		time.Sleep(2 * sampleLasts)
		want("with the memory full", api.CodeMemoryPressure, 10)
		host.Memory.Used = 0
		want("straight after it is freed", api.CodeOf(nil), 1)
		host.Disk.Used = host.Disk.Total
		want("straight after the disk has filled", api.CodeDiskPressure, 0)
	})
}

func TestReservesGrowWithTheHost(t *testing.T) {
	for _, c := range []struct{ total, memory, disk int64 }{{gib, gib / 4, gib / 10}, {24 * gib, gib, 2 * gib}, {1536 * gib, 48 * gib, 48 * gib}} {
		memory, disk := New(Policy{}, func() Host { return Host{Memory: Usage{Total: c.total}, Disk: Usage{Total: c.total}} }).Rooms()
		if memory.Reserve != c.memory || disk.Reserve != c.disk {
			t.Errorf("of %d, the reserves are %d and %d, want %d and %d", c.total, memory.Reserve, disk.Reserve, c.memory, c.disk)
		}
	}
}

func TestNoMoreIsAdmittedThanCouldBeSaved(t *testing.T) {
	var host Host
	g := newGate(&host)
	host.Disk.Used = 98 * gib
	// The memory holds 8 GiB, and the disk 2 above its reserve.
	if err := g.Admit(small, 11); api.CodeOf(err) != api.CodeNoCapacity {
		t.Errorf("more than memory and disk hold: %v", err)
	}
	if err := g.Admit(small, 10); err != nil {
		t.Error(err)
	}
	g.Release(small, 10)
	g.Disk.Owe(2*gib + 1)
	if err := g.Admit(small, 1); api.CodeOf(err) != api.CodeDiskPressure || g.Capacity().Disk.Admissible != 0 {
		t.Errorf("with the rest of the disk kept for pauses: %v", err)
	}
}

func TestStallsArePressureOnlyWhereMemoryIsShort(t *testing.T) {
	var host Host
	g := newGate(&host)
	host.Stall = 0.5
	if err := g.Admit(small, 1); err != nil {
		t.Errorf("a guest stalls on an empty host: %v", err)
	}
	host.Mapped = 8 * gib
	g.Rooms() // as a node does several times a second
	if err := g.Admit(small, 1); api.CodeOf(err) != api.CodeMemoryPressure {
		t.Errorf("guests stall on a host that is full of mapped pages: %v", err)
	}
}

func TestAClaimCountsWhatIsStillToBeWritten(t *testing.T) {
	var host Host
	d := newGate(&host).Disk
	d.Owe(10 * gib)
	for _, forPause := range []bool{false, true} {
		host.Disk.Used = 0
		claim := d.Claim(Write{Bytes: 10 * gib, ForPause: forPause, Written: func() int64 { return host.Disk.Used }})
		before := d.Room().Headroom
		host.Disk.Used = 7 * gib
		if want := map[bool]int64{false: 80 * gib, true: 90 * gib}[forPause]; before != want || d.Room().Headroom != want {
			t.Errorf("for a pause %v: the headroom goes from %d to %d, want %d throughout", forPause, before, d.Room().Headroom, want)
		}
		claim.Release()
	}
}
