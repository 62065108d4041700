package vmm

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/spawn"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// sleeper takes a slot, and starts a process in it.
func sleeper(t *testing.T, slots *Slots) *Slot {
	t.Helper()
	slot, err := slots.Take()
	check(t, err)
	t.Cleanup(func() { check(t, slot.Release()) })
	check(t, slot.Spawn(spawn.Command{Path: "/bin/sleep", Args: []string{"9999"}}))
	return slot
}

func TestAVMIsKeptOnTheEmptiestNUMANode(t *testing.T) {
	var all unix.CPUSet
	check(t, unix.SchedGetaffinity(0, &all))
	var cpus []int
	for cpu := 0; len(cpus) < all.Count(); cpu++ {
		if all.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	if len(cpus) < 2 {
		t.Skip("two nodes need two CPUs")
	}
	// The third node has memory alone.
	sysfs := t.TempDir()
	for node, gib := range []int{8, 4, 64} {
		dir := filepath.Join(sysfs, fmt.Sprint("node", node))
		check(t, os.MkdirAll(filepath.Join(dir, "cpulist"), 0o700))
		check(t, os.WriteFile(filepath.Join(dir, "meminfo"), fmt.Appendf(nil, "Node %d MemTotal:       %d kB\n", node, gib<<20), 0o600))
		if node < 2 {
			check(t, os.Mkdir(filepath.Join(dir, fmt.Sprint("cpu", cpus[node])), 0o700))
		}
	}
	slots, err := OpenSlots(SlotsConfig{Dir: t.TempDir()})
	check(t, err)
	t.Cleanup(slots.Close)
	slots.numa = readNUMA(sysfs)

	const anywhere = -1
	place := func(shape Shape, want int) *Slot {
		t.Helper()
		slot := sleeper(t, slots)
		slot.Place(shape)
		var got unix.CPUSet
		check(t, unix.SchedGetaffinity(slot.Process.PID(), &got))
		if want == anywhere && got != all || want != anywhere && (got.Count() != 1 || !got.IsSet(cpus[want])) {
			t.Errorf("%+v may run on %d CPUs, and not on those of node %d", shape, got.Count(), want)
		}
		return slot
	}
	one := Shape{CPUs: 1, Memory: 1 << 30}
	place(one, 0)
	second := place(one, 1)
	place(one, 0)
	place(Shape{CPUs: 2, Memory: 1 << 30}, anywhere)
	place(Shape{CPUs: 1, Memory: 9 << 30}, anywhere)
	place(Shape{CPUs: 1, Memory: 5 << 30}, 0)
	check(t, second.Release())
	last := place(one, 1)

	slots.numa = readNUMA(sysfs) // as the next node finds it
	if last.CountPlace(one); slots.numa.nodes[1].promised != one.Memory {
		t.Errorf("an adopted VM counts for %d on its node", slots.numa.nodes[1].promised)
	}
}
