package hostinfo

import (
	"fmt"
	"os"
	"runtime"
)

// Saturated reports that at this instant more threads want a CPU than there are.
func Saturated() bool {
	load, _ := os.ReadFile("/proc/loadavg")
	var average float64
	var runnable int
	_, _ = fmt.Sscanf(string(load), "%f %f %f %d/", &average, &average, &average, &runnable)
	return runnable > runtime.NumCPU()
}
