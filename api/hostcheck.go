package api

import "time"

// HostCheckRequest says how a host is to be checked. The zero value is the whole check.
type HostCheckRequest struct {
	Only        []string `json:"only,omitempty" maxItems:"16" doc:"The names of some checks."`
	Template    string   `json:"template,omitempty" maxLength:"200" doc:"It needs /bin/sh and dd. The default is base."`
	Samples     int      `json:"samples,omitempty" minimum:"0" maximum:"10000" doc:"As for kiln bench."`
	Creates     int      `json:"creates,omitempty" minimum:"0" maximum:"1000000" doc:"Of the burst. The default is 10,000."`
	MemoryBytes int64    `json:"memory_bytes,omitempty" minimum:"0" doc:"Of the large guest. The default is 64 GiB, or half of what the host has free."`
}

// HostCheck is the report of a check.
type HostCheck struct {
	Started      time.Time `json:"started"`
	Version      string    `json:"version"`
	Platform     Platform  `json:"platform"`
	Acceleration string    `json:"acceleration"`
	Checks       []Check   `json:"checks" doc:"Those that have ended."`
	Running      string    `json:"running,omitempty" doc:"The check that is under way. Absent once the report is whole."`
}

// Check is one part of that.
type Check struct {
	Name    string  `json:"name"`
	Verdict Verdict `json:"verdict" enum:"pass,warn,fail"`
	Summary string  `json:"summary"`
	Detail  string  `json:"detail,omitempty"`
	Seconds float64 `json:"seconds"`
}

// A Verdict is the outcome of a check.
type Verdict string

// The verdicts.
const (
	VerdictPass Verdict = "pass"
	VerdictWarn Verdict = "warn" // the host works, and could do better
	VerdictFail Verdict = "fail" // also of a check that could not be run
)
