package hardware

import (
	"fmt"
	"strings"

	"github.com/kilnvm/kiln/api"
)

const (
	// wornPercent leaves time to order a drive.
	wornPercent = 90
	// manyCorrected is beyond the odd flipped bit that any large memory has.
	manyCorrected = 100
)

// Warnings say what should be replaced.
func Warnings(h api.Hardware) (warnings []string) {
	for _, a := range h.Arrays {
		if a.Working < a.Members {
			warnings = append(warnings, "the array "+a.Name+" has "+DescribeArray(a))
		}
	}
	for _, d := range h.Drives {
		name := fmt.Sprintf("the drive %s (%s %s)", d.Name, d.Model, d.Serial)
		if d.Critical != "" {
			warnings = append(warnings, name+" says that "+d.Critical)
		} else if d.PercentUsed >= wornPercent {
			warnings = append(warnings, fmt.Sprintf("%s has had %d%% of the writes that it is rated for; replace it", name, d.PercentUsed))
		}
	}
	if m := h.MemoryErrors; m != nil && (m.Uncorrected > 0 || m.Corrected >= manyCorrected) {
		warnings = append(warnings, fmt.Sprintf("the memory has had %d corrected and %d uncorrected errors since the boot; the journal names the module to replace", m.Corrected, m.Uncorrected))
	}
	return warnings
}

// DescribeArray is as in "1 of 2 members working; failed: sdb1".
func DescribeArray(a api.Array) string {
	text := fmt.Sprintf("%d of %d members working", a.Working, a.Members)
	if a.Failed != nil {
		text += "; failed: " + strings.Join(a.Failed, ", ")
	}
	if a.Rebuilt > 0 {
		text += fmt.Sprintf("; %.0f%% rebuilt", 100*a.Rebuilt)
	}
	if a.Problem != "" {
		text += "; " + a.Problem
	}
	return text
}
