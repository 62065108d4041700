package admission

import (
	"cmp"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/cgroup"
)

// Meter measures the real machine.
type Meter struct {
	// CPUs and Memory cap the totals. Zero means no cap.
	CPUs   int
	Memory int64
	// DataDir is on the disk that counts.
	DataDir string
	// Cgroups bound the node's memory, as in a container.
	Cgroups []cgroup.Group
	// VMs is the cgroup of all VMs, or empty.
	VMs cgroup.Group

	mu sync.Mutex
	// stall is for the time before sampled, when the kernel had counted stalled.
	stall   float64
	stalled time.Duration
	sampled time.Time
}

// Measure reads the machine's present state.
func (m *Meter) Measure() Host {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info)
	memory := m.memory()
	return Host{
		CPU:    Usage{Total: int64(cmp.Or(m.CPUs, runtime.NumCPU())), Used: int64(info.Loads[0]+1<<15) >> 16},
		Memory: Usage{Total: memory.Total, Used: memory.Used},
		Disk:   m.MeasureDisk(),
		Mapped: memory.Mapped,
		Stall:  m.recentStall(),
	}
}

// MeasureDisk is the cheap part of Measure.
func (m *Meter) MeasureDisk() Usage {
	var fs unix.Statfs_t
	_ = unix.Statfs(m.DataDir, &fs)
	return Usage{Total: int64(fs.Blocks) * fs.Bsize, Used: int64(fs.Blocks-fs.Bavail) * fs.Bsize}
}

// memory takes the smallest total and the least free of all that bounds the node.
func (m *Meter) memory() cgroup.Memory {
	bounds := []cgroup.Memory{cgroup.HostMemory()}
	for _, group := range m.Cgroups {
		if limited, ok := group.Memory(); ok {
			bounds = append(bounds, limited)
		}
	}
	total := cmp.Or(m.Memory, bounds[0].Total)
	for _, b := range bounds {
		total = min(total, b.Total)
	}
	// The VMs' cgroup is outside the node's own, so a cap must count it apart.
	if m.VMs != "" {
		bounds = append(bounds, m.VMs.MemoryOf(total))
	}
	free, unmapped := total, total
	for _, b := range bounds {
		free, unmapped = min(free, b.Free()), min(unmapped, b.Free()-b.Mapped)
	}
	return cgroup.Memory{Total: total, Used: total - free, Mapped: free - unmapped}
}

// stallWindow is long enough that one slow fault is no pressure. The kernel's own averages
// would still show a shortage half a minute after its end.
const stallWindow = 2 * time.Second

func (m *Meter) recentStall() float64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	if passed := time.Since(m.sampled); passed >= stallWindow {
		stalled := m.VMs.MemoryStall()
		m.stall, m.stalled, m.sampled = float64(stalled-m.stalled)/float64(passed), stalled, time.Now()
	}
	return m.stall
}
