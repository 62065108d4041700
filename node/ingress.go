package node

// IngressConfig says how sandboxes' ports are reached.
type IngressConfig struct{}
