package sysinit

import (
	"errors"
	"os"
	"strconv"
	"strings"

	"github.com/kilnvm/kiln/internal/guest/cgroup"
)

// MemoryInfo is the kernel's account of its memory, in bytes.
type MemoryInfo struct{ Total, Available, Cached int64 }

// Memory reads /proc/meminfo.
func Memory() (MemoryInfo, error) {
	var info MemoryInfo
	text, err := os.ReadFile("/proc/meminfo")
	wanted := map[string]*int64{"MemTotal:": &info.Total, "MemAvailable:": &info.Available, "Cached:": &info.Cached}
	for line := range strings.Lines(string(text)) {
		if fields := strings.Fields(line); len(fields) > 1 && wanted[fields[0]] != nil {
			kib, _ := strconv.ParseInt(fields[1], 10, 64)
			*wanted[fields[0]] = kib << 10
		}
	}
	return info, err
}

// Reclaim drops the clean caches and compacts what is left. The kernel reports only free
// pieces of some megabytes to the VMM.
func (s *System) Reclaim() error {
	return errors.Join(sysctl("vm/drop_caches", "3"), sysctl("vm/compact_memory", "1"))
}

// A plan divides the guest's memory, so that the workload runs out before the
// agent does. The kernel never kills PID 1, and without swap it cannot evict
// the agent's code, which lies in the initramfs.
type plan struct {
	outputLogs int64
	workload   cgroup.Limits
	// No kill frees a tmpfs, so when all are full some memory must be left.
	shm, run int64
}

// bootMemory is Memory before any workload has run.
func bootMemory() (MemoryInfo, error) {
	memory, err := Memory()
	if err != nil {
		return memory, err
	}
	zones, err := os.ReadFile("/proc/zoneinfo")
	memory.Available += freeOnCPUs(string(zones))
	return memory, err
}

// freeOnCPUs adds up the CPUs' own lists of free pages, which MemAvailable leaves out.
// At boot they hold megabytes, such as the modules' files that have just been deleted.
func freeOnCPUs(zoneinfo string) (bytes int64) {
	for line := range strings.Lines(zoneinfo) {
		if fields := strings.Fields(line); len(fields) == 2 && fields[0] == "count:" {
			pages, _ := strconv.ParseInt(fields[1], 10, 64)
			bytes += pages * int64(os.Getpagesize())
		}
	}
	return bytes
}

func planFor(memory MemoryInfo) plan {
	const mib, agentHeap = 1 << 20, 12 << 20
	outputLogs := min(max(memory.Total/32, 5*mib), 64*mib)
	// The collector needs half as much again as is live.
	return planAround(outputLogs, max(memory.Available-outputLogs*3/2-agentHeap, memory.Available/2))
}

// with gives the workload added memory, less the kernel's records of its pages and a margin for their use.
func (p plan) with(added int64) plan {
	return planAround(p.outputLogs, p.workload.Memory+added-added/40)
}

func planAround(outputLogs, workload int64) plan {
	const bytesPerPID = 256 << 10
	return plan{
		outputLogs: outputLogs,
		workload:   cgroup.Limits{Memory: workload, Tasks: int(min(max(workload/bytesPerPID, 128), 1<<15))},
		shm:        workload / 2,
		run:        workload / 8,
	}
}
