package api

import "time"

// Hardware is the health of a host's disks and memory, as its kernel tells it.
type Hardware struct {
	Arrays       []Array       `json:"arrays,omitempty"`
	Drives       []Drive       `json:"drives,omitempty" doc:"Of NVMe."`
	MemoryErrors *MemoryErrors `json:"memory_errors,omitempty" doc:"Absent if no driver counts them."`
	LastPanic    *Panic        `json:"last_panic,omitempty"`
}

// Array is a set of disks that are striped or mirrored.
type Array struct {
	Name    string   `json:"name" doc:"As in md0, or system for an appliance's two system disks."`
	Level   string   `json:"level" doc:"As in raid1."`
	Members int      `json:"members" doc:"How many it should have."`
	Working int      `json:"working" doc:"How many are there and up to date."`
	Failed  []string `json:"failed,omitempty" doc:"Those that have failed and are still there."`
	Rebuilt float64  `json:"rebuilt,omitempty" doc:"How far a rebuild has come, from 0 to 1."`
	Problem string   `json:"problem,omitempty" doc:"Why it cannot be mended."`
}

// Drive is what an NVMe drive says of itself.
type Drive struct {
	Name        string `json:"name"`
	Model       string `json:"model"`
	Serial      string `json:"serial"`
	PercentUsed int    `json:"percent_used" doc:"Of the writes that it is rated for. It can pass 100."`
	MediaErrors int64  `json:"media_errors"`
	Critical    string `json:"critical,omitempty" doc:"What it warns of."`
}

// MemoryErrors are counted from the boot.
type MemoryErrors struct {
	Corrected   int64 `json:"corrected"`
	Uncorrected int64 `json:"uncorrected"`
}

// Panic is a crash of the host's kernel.
type Panic struct {
	FoundAt time.Time `json:"found_at" doc:"At the boot that followed it."`
	Reason  string    `json:"reason"`
	Log     string    `json:"log" doc:"The kernel's last lines."`
}
