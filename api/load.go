package api

import (
	"context"
	"net/http"
	"time"
)

// Load is what a guest says that it uses. Sizes are in bytes.
type Load struct {
	Time        time.Time `json:"time"`
	CPUs        int       `json:"cpus"`
	CPUPercent  float64   `json:"cpu_percent" doc:"Of all CPUs, since the last time that it was asked."`
	MemoryUsed  int64     `json:"memory_used"`
	MemoryCache int64     `json:"memory_cache"`
	MemoryTotal int64     `json:"memory_total"`
	DiskUsed    int64     `json:"disk_used"`
	DiskTotal   int64     `json:"disk_total"`
}

// Load asks a sandbox's guest, which counts as a use of it.
func (c *Client) Load(ctx context.Context, id string) (*Load, error) {
	return call[Load](ctx, c, request{method: http.MethodGet, path: sandboxPath(id, "load")})
}
