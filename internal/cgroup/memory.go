package cgroup

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// Memory is an amount of memory and how much of it is taken, in bytes. Used
// leaves out the page cache, which the kernel can take back.
type Memory struct {
	Total, Used int64
	// Mapped is the part of that cache which processes have mapped, and would miss at once.
	Mapped int64
}

// Free is what is left.
func (m Memory) Free() int64 { return max(m.Total-m.Used, 0) }

// Memory reads the group's limit and use. It reports false if there is no limit.
func (g Group) Memory() (Memory, bool) {
	limit, err := strconv.ParseInt(strings.TrimSpace(g.read("memory.max")+g.read("memory.limit_in_bytes")), 10, 64)
	if err != nil || limit >= 1<<62 { // v2 says "max"; v1 gives a huge number
		return Memory{}, false
	}
	return g.MemoryOf(limit), true
}

// MemoryOf reads what the group's members use of a total.
func (g Group) MemoryOf(total int64) Memory {
	stat := g.read("memory.stat")
	v2 := field(stat, "anon") + field(stat, "shmem") + field(stat, "kernel") - field(stat, "slab_reclaimable")
	v1 := field(stat, "total_rss") + field(stat, "total_shmem")
	return Memory{Total: total, Used: max(v1, v2), Mapped: max(field(stat, "total_mapped_file"), field(stat, "file_mapped"))}
}

// MemoryStall is for how long some of the group's members have waited for memory, by the
// kernel's pressure stall information. The empty group stands for the host.
func (g Group) MemoryStall() time.Duration {
	pressure := g.read("memory.pressure")
	if g == "" {
		pressure = Group("/proc/pressure").read("memory")
	}
	var average float64
	var microseconds int64
	_, _ = fmt.Sscanf(pressure, "some avg10=%f avg60=%f avg300=%f total=%d", &average, &average, &average, &microseconds)
	return time.Duration(microseconds) * time.Microsecond
}

// MemoryLimited lists the groups, of either version, that limit this process's
// memory: its own and those above it.
func MemoryLimited() []Group {
	membership, _ := os.ReadFile("/proc/self/cgroup")
	var limited []Group
	for line := range strings.Lines(string(membership)) {
		parts := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(parts) != 3 || parts[1] != "" && parts[1] != "memory" {
			continue
		}
		// In a container the group's own folder may be the mount point.
		for path := filepath.Join("/", parts[2]); ; path = filepath.Dir(path) {
			group := Group(filepath.Join(mountPoint, parts[1], path))
			if _, ok := group.Memory(); ok {
				limited = append(limited, group)
			}
			if path == "/" {
				break
			}
		}
	}
	return limited
}

// HostMemory reads the whole machine's memory.
func HostMemory() Memory {
	content, _ := os.ReadFile("/proc/meminfo")
	total, available := field(string(content), "MemTotal:")<<10, field(string(content), "MemAvailable:")<<10
	return Memory{Total: total, Used: total - available, Mapped: field(string(content), "Mapped:") << 10}
}
