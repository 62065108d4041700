package api

import "time"

// Amounts is what was used over some time.
type Amounts struct {
	CPUSeconds        float64 `json:"cpu_seconds" doc:"vCPUs of running sandboxes and builds, busy or not, but not while they sleep."`
	MemoryByteSeconds float64 `json:"memory_byte_seconds" doc:"Memory of running sandboxes and builds, touched or not, but not while they sleep."`
	StoredByteSeconds float64 `json:"stored_byte_seconds"`
	EgressBytes       int64   `json:"egress_bytes" doc:"Sent by guests."`

	AsleepSeconds           float64 `json:"asleep_seconds,omitempty" doc:"Time that running sandboxes have slept."`
	AsleepMemoryByteSeconds float64 `json:"asleep_memory_byte_seconds,omitempty" doc:"Their memory meanwhile, which the host keeps on its disk."`
}

// UsageOptions selects usage. Its fields are the query parameters from, to,
// sandbox, by=sandbox, label and all.
type UsageOptions struct {
	From       time.Time // zero means the start of the month, in UTC, that the range ends in
	To         time.Time // not included; zero means now
	Sandbox    string    // only this one
	BySandbox  bool      // a line for each sandbox, template and volume, not for each tenant
	ByLabel    string    // a line for each value of this label
	AllTenants bool      // for operators; deleted tenants are included
}

// Usage sums a range of time.
type Usage struct {
	From  time.Time   `json:"from"`
	To    time.Time   `json:"to"`
	Total Amounts     `json:"total"`
	Lines []UsageLine `json:"lines"`
}

// UsageLine is the share of a tenant, or of one of its sandboxes, templates or volumes.
type UsageLine struct {
	Tenant   string `json:"tenant"`
	Sandbox  string `json:"sandbox,omitempty"`
	Template string `json:"template,omitempty"`
	Volume   string `json:"volume,omitempty"`
	Label    string `json:"label,omitempty" doc:"The value of the label that was asked for. What lacked it has a line with none."`
	Amounts
}
