package api

// Ingress says who may reach a sandbox's ports.
type Ingress struct{}
