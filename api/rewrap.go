package api

// Rewrapped says that one version of a tenant's transit key opens all its data.
type Rewrapped struct {
	KeyVersion int `json:"key_version" doc:"The latest version of the transit key. Older ones are no longer needed."`
	DataKeys   int `json:"data_keys" doc:"How many data keys it wraps."`
}
