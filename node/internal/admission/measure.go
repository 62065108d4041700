package admission

import (
	"cmp"
	"runtime"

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
}

// Measure reads the machine's present state.
func (m Meter) Measure() Host {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info)
	var fs unix.Statfs_t
	_ = unix.Statfs(m.DataDir, &fs)
	return Host{
		CPU:    Usage{Total: int64(cmp.Or(m.CPUs, runtime.NumCPU())), Used: int64(info.Loads[0]+1<<15) >> 16},
		Memory: m.memory(),
		Disk:   Usage{Total: int64(fs.Blocks) * fs.Bsize, Used: int64(fs.Blocks-fs.Bavail) * fs.Bsize},
	}
}

// memory takes the smallest total and the least free of all that bounds the node.
func (m Meter) memory() Usage {
	host := cgroup.HostMemory()
	total, free := host.Total, host.Free()
	for _, group := range m.Cgroups {
		if limited, ok := group.Memory(); ok {
			total, free = min(total, limited.Total), min(free, limited.Free())
		}
	}
	if m.Memory != 0 {
		total = min(total, m.Memory)
	}
	// The VMs' cgroup is outside the node's own, so a cap must count it apart.
	if m.VMs != "" {
		free = min(free, total-m.VMs.UsedMemory())
	}
	return Usage{Total: total, Used: total - min(max(free, 0), total)}
}
