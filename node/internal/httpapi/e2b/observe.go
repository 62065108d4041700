package e2b

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm"
)

// metrics has at most one sample, taken now: sampling unasked would keep every idle
// guest awake. It stands for the five seconds round it.
func metrics(c *call) (any, error) {
	start, startErr := c.number("start", 0)
	end, endErr := c.number("end", math.MaxInt64)
	sandbox, err := c.v1.GetSandbox(c.ctx, c.id())
	if err := cmp.Or(startErr, endErr, err); err != nil {
		return nil, err
	}
	if now := time.Now().Unix(); sandbox.State != api.StateRunning || now+5 < start || now-5 > end {
		return []object{}, nil
	}
	load, err := c.v1.Load(c.ctx, c.id())
	if err != nil {
		return nil, err
	}
	return []object{{
		"timestamp": load.Time, "timestampUnix": load.Time.Unix(), "cpuCount": load.CPUs, "cpuUsedPct": load.CPUPercent,
		"memUsed": load.MemoryUsed, "memCache": load.MemoryCache, "memTotal": load.MemoryTotal, "diskUsed": load.DiskUsed, "diskTotal": load.DiskTotal,
	}}, nil
}

// logs gives the console, which has no times of its own, and the commands that the
// guest remembers.
func logs(c *call) (any, error) {
	start, startErr := c.number("start", 0)
	sandbox, err := c.v1.GetSandbox(c.ctx, c.id())
	if err := cmp.Or(startErr, err); err != nil {
		return nil, err
	}
	lines, entries := []object{}, []object{}
	add := func(at time.Time, logger, message string) {
		if at.UnixMilli() < start {
			return
		}
		message = vmm.Printable(message)
		line, _ := json.Marshal(object{"level": "info", "logger": logger, "message": message})
		lines = append(lines, object{"timestamp": at, "line": string(line)})
		entries = append(entries, object{"timestamp": at, "level": "info", "message": message, "fields": object{"logger": logger}})
	}
	add(sandbox.CreatedAt, "node", "created from the template "+sandbox.Template)
	if sandbox.State != api.StatePaused {
		console, err := c.v1.Console(c.ctx, c.id())
		if err != nil {
			return nil, err
		}
		for line := range strings.Lines(console) {
			add(sandbox.CreatedAt, "console", strings.TrimSpace(line))
		}
	}
	if sandbox.State == api.StateRunning {
		processes, err := c.v1.ListProcesses(c.ctx, c.id())
		if err != nil {
			return nil, err
		}
		for _, p := range processes {
			add(p.StartedAt, "process", fmt.Sprintf("started %d: %.1000s", p.PID, strings.Join(p.Command, " ")))
		}
	}
	return object{"logs": lines, "logEntries": entries}, nil
}
