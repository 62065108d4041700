package api

// Limits keep one sandbox from starving the rest. A sandbox that has none of its own
// gets the node's, which are also the most that it may ask for. In a request, zero
// leaves a limit as it is.
type Limits struct {
	NetworkBytesPerSecond int64 `json:"network_bytes_per_second,omitempty" minimum:"0" doc:"In each direction."`
	Connections           int   `json:"connections,omitempty" minimum:"0" doc:"Open at once, in each direction."`
	DiskBytesPerSecond    int64 `json:"disk_bytes_per_second,omitempty" minimum:"0" doc:"Reads and writes together, on each of the image and the private disk."`
	DiskOpsPerSecond      int64 `json:"disk_ops_per_second,omitempty" minimum:"0" doc:"Reads and writes together, on each of the image and the private disk."`
}
