package api

// Limits keep one sandbox from starving the rest. Zero means the node's default.
type Limits struct {
	NetworkBytesPerSecond int64 `json:"network_bytes_per_second,omitempty" minimum:"0" doc:"In each direction."`
	Connections           int   `json:"connections,omitempty" minimum:"0" doc:"Open at once, in each direction."`
	DiskBytesPerSecond    int64 `json:"disk_bytes_per_second,omitempty" minimum:"0"`
	DiskOpsPerSecond      int64 `json:"disk_ops_per_second,omitempty" minimum:"0"`
}
