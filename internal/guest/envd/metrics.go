package envd

import (
	"math"
	"net/http"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/sysinit"
)

// A meter samples only when asked, so that an idle guest stays idle. CPU use is
// therefore the average since the previous request, or since boot.
type meter struct {
	mu          sync.Mutex
	busy, total int64 // clock ticks
}

func (m *meter) cpuPercent() (float64, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	stat, err := os.ReadFile("/proc/stat")
	if err != nil {
		return 0, err
	}
	// The line is: cpu user nice system idle iowait irq softirq steal, and then
	// guest times that user and nice include.
	line, _, _ := strings.Cut(string(stat), "\n")
	var busy, total int64
	for i, field := range strings.Fields(line) {
		if ticks, err := strconv.ParseInt(field, 10, 64); err == nil && i <= 8 {
			total += ticks
			if i != 4 && i != 5 {
				busy += ticks
			}
		}
	}
	percent := 100 * float64(busy-m.busy) / float64(max(total-m.total, 1))
	m.busy, m.total = busy, total
	return math.Round(min(max(percent, 0), 100)*100) / 100, nil
}

func (m *meter) serve(w http.ResponseWriter, _ *http.Request) error {
	cpu, err := m.cpuPercent()
	if err != nil {
		return err
	}
	memory, err := sysinit.Memory()
	if err != nil {
		return err
	}
	var disk unix.Statfs_t
	if err := unix.Statfs("/", &disk); err != nil {
		return os.NewSyscallError("statfs", err)
	}
	used := memory.Total - memory.Available
	writeJSON(w, http.StatusOK, map[string]any{
		"ts": time.Now().Unix(), "cpu_count": runtime.NumCPU(), "cpu_used_pct": cpu,
		"mem_total": memory.Total, "mem_used": used, "mem_cache": memory.Cached,
		"mem_total_mib": memory.Total >> 20, "mem_used_mib": used >> 20,
		"disk_total": disk.Blocks * uint64(disk.Bsize), "disk_used": (disk.Blocks - disk.Bfree) * uint64(disk.Bsize),
	})
	return nil
}
