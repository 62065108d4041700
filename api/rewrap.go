package api

// Rewrapped says that one version of a tenant's key in its KMS opens all its data.
type Rewrapped struct {
	KeyVersion int `json:"key_version" doc:"The latest version of the key. Older ones are no longer needed. For AWS it is always 1, and for Azure the Unix time at which the version was made."`
	DataKeys   int `json:"data_keys" doc:"How many data keys it wraps."`
}
