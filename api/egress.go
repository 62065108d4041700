package api

// EgressPolicy says what a sandbox may reach.
type EgressPolicy struct{}
