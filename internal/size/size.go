// Package size reads and writes amounts of memory and disk.
package size

import (
	"fmt"
	"strings"

	"github.com/docker/go-units"
)

// Parse reads a size as people type it: 512MiB, 512m, 2G, "1.5 GB". As in Docker,
// every unit is a power of 1024, and a bare number is bytes.
func Parse(text string) (int64, error) {
	spelled := strings.TrimSpace(text)
	if strings.HasSuffix(spelled, "i") { // 512Mi, as Kubernetes has it
		spelled += "B"
	}
	bytes, err := units.RAMInBytes(spelled)
	if err != nil || bytes < 0 || bytes > 1<<60 {
		return 0, fmt.Errorf("%q is not a size; write one like 512MiB or 2G", text)
	}
	return bytes, nil
}

// Format writes a size to four significant digits.
func Format(bytes int64) string { return units.BytesSize(float64(bytes)) }
